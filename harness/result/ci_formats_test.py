"""What the program writes for CI systems, read back by parsers that are not ours."""

import json
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
SMALL = "steps = 2\n[batch]\ndocuments = 8\nmicro_batch_tokens = 64\n"
HOSTILE = "<b>&\"'|`` [x](y) @team *a* ]]> \\| 名"


def run(folder, *words, report=False):
    files = {"junit": "j.xml", "markdown": "c.md", "json": "r.json", "benchmark-json": "b.json"}
    flags = [word for flag, name in files.items() for word in (f"--{flag}", name)]
    command = [ROOT / "build" / "cpu" / "twinstep", *words, *flags]
    command += ["--report", "page.html"] if report else []
    return subprocess.run(command, cwd=folder, capture_output=True, check=False).returncode


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder")
    (folder / "good\x01\udcff.toml").write_text(SMALL)
    (folder / f"{HOSTILE}.toml").write_text('fault = "missing-division"\n' + SMALL)
    (folder / "gpu.toml").write_text('device = "cuda"\n' + SMALL)
    assert run(folder, "run", ".", "--min-time", "0", report=True) == 1
    return folder


def test_junit_has_a_case_for_each_scenario(written):
    suite = ElementTree.parse(written / "j.xml").find("testsuite")
    counts = [suite.get(key) for key in ("tests", "failures", "errors", "skipped")]
    assert counts == ["3", "1", "0", "1"]
    cases = {case.get("name"): case for case in suite}
    assert set(cases) == {HOSTILE, "good \ufffd", "gpu"}
    assert cases[HOSTILE].find("failure").get("message").startswith("step 1, stage loss")
    assert "GPU" in cases["gpu"].find("skipped").get("message")


def test_names_are_only_ever_code_in_markdown(written):
    blocks = MarkdownIt("commonmark").enable("table").parse((written / "c.md").read_text())
    inline = [child for block in blocks for child in block.children or []]
    assert {token.type for token in inline} == {"text", "code_inline"}
    assert next(token.content for token in inline if token.type == "code_inline") == HOSTILE
    assert not any("@team" in token.content for token in inline if token.type == "text")
    assert sum(block.type == "tr_open" for block in blocks) == 4


def test_benchmark_json_holds_the_raw_samples(written):
    rows = json.loads((written / "b.json").read_text())["benchmarks"]
    samples = json.loads((written / "r.json").read_text())["scenarios"][1]["speed"]["samples"]
    for trainer in ("reference", "optimized"):
        own = [row for row in rows if row["name"].endswith(trainer) and row["time_unit"] == "ms"]
        seconds = [row["real_time"] / 1000 for row in own]
        assert seconds == pytest.approx(samples[f"{trainer}_seconds"])


def test_a_failing_run_still_gets_its_report(written):
    page = (written / "page.html").read_text()
    assert "stage loss" in page
    assert "<b>&" not in page


def test_bad_input_replaces_an_older_pass(tmp_path):
    (tmp_path / "small.toml").write_text(SMALL)
    assert run(tmp_path, "run", "small.toml", "--min-time", "0") == 0
    assert run(tmp_path, "run", "missing.toml") == 2
    assert "missing.toml" in ElementTree.parse(tmp_path / "j.xml").find(".//error").get("message")
    assert "1 could not finish" in (tmp_path / "c.md").read_text()


def test_a_gate_is_drawn_and_written(tmp_path):
    commands = ["--base-command", "true", "--head-command", "true", "--max-slowdown", "1000%"]
    assert run(tmp_path, "gate", *commands, report=True) == 0
    assert "Head against base" in (tmp_path / "page.html").read_text()
    names = {row["name"] for row in json.loads((tmp_path / "b.json").read_text())["benchmarks"]}
    assert names == {"commands/base", "commands/head"}
