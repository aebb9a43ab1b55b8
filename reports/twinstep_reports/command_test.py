"""The command line: exit codes, messages, and the files that it leaves."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from .__main__ import main
from .testing.samples import result, save

PNG = b"\x89PNG"


def with_one_figure(name):
    return result({"name": name, "verdict": "fail", "memory": {"state_bytes_per_rank": [8]}})


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, [with_one_figure("a"), with_one_figure("../../b"), result()])


def visible(folder):
    return sorted(each.name for each in Path(folder).glob("[!.]*"))


def test_a_page_of_failures_is_a_success(capsys):
    assert main(["result1.json", "--out", "page.html"]) == 0
    assert capsys.readouterr() == ("page.html\n", "")
    assert Path("page-figures/memory-a.png").read_bytes().startswith(PNG)
    assert not list(Path().rglob("*.partial*"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("no.json --out p.html", "no.json: cannot read (No such file or directory); give what"),
        ("notes.txt --out p.html", "notes.txt: not JSON (Expecting value: line 1 column 1"),
        ("result1.json --out ./result1.json", "result1.json: is one of the results; "),
        ("result1.json --out no/p.html", "no/p.html: there is no folder no; create it"),
        ("result1.json --out .", ".: is a folder; "),
        ("result1.json --out p.html --figures notes.txt", "notes.txt: is a file; "),
        ("result1.json --out p.html --format gif", "report: argument --format: invalid choice"),
        ("result1.json", "report: the following arguments are required: --out"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(capsys, words, message):
    Path("notes.txt").write_text("notes")
    before = {each: each.read_bytes() for each in Path().iterdir()}
    assert main(words.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith(f"twinstep: {message}")
    assert {each: each.read_bytes() for each in Path().iterdir()} == before


def test_a_failure_to_write_leaves_the_earlier_page(capsys):
    Path("page.html").write_text("earlier")
    assert main(["result1.json", "--out", "page.html", "--figures", "result2.json/in"]) == 4
    assert capsys.readouterr().err.startswith("twinstep: result2.json/in: cannot write (Not a dir")
    assert Path("page.html").read_text() == "earlier"


def test_missing_libraries_are_named():
    # -S leaves the installed packages out.
    words = [sys.executable, "-BS", "-m", __package__, "result1.json", "--out", "page.html"]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(words, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (4, 1)
    assert done.stderr.endswith("pip install matplotlib jinja2\n")


def test_stale_figures_go_and_other_files_stay():
    main(["result1.json", "--out", "page.html", "--figures", "in"])
    Path("in/kept.png").write_bytes(Path("in/memory-a.png").read_bytes())
    Path("in/memory-b.svg").write_text("mine")

    for _ in range(2):
        main(["result2.json", "--out", "page.html", "--figures", "in", "--format", "svg"])
        assert visible("in") == ["kept.png", "memory-b.2.svg", "memory-b.svg"]
    main(["result3.json", "--out", "page.html", "--figures", "in"])
    assert visible("in") == ["kept.png", "memory-b.svg"]
    assert Path("in/memory-b.svg").read_text() == "mine"


def test_an_edited_figure_is_no_longer_the_reports():
    main(["result1.json", "--out", "page.html"])
    edited = Path("page-figures/memory-a.png")
    edited.write_bytes(edited.read_bytes() + b"an arrow")
    main(["result1.json", "--out", "page.html"])
    assert visible("page-figures") == ["memory-a.2.png", "memory-a.png"]
    assert edited.read_bytes().endswith(b"an arrow")


def test_the_same_results_give_the_same_page():
    for page in ("one.html", "two.html"):
        main(["result1.json", "--out", page, "--format", "svg"])
    assert Path("one.html").read_bytes() == Path("two.html").read_bytes()
