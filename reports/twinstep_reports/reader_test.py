import json
import math
import sys

import pytest

from .errors import InputError
from .reader import read_result, read_results
from .testing.samples import comparison, failing, passing, result, save, speed, step


@pytest.mark.parametrize(
    ("error", "allowed", "ratio"),
    [
        (1, 4, 0.25),
        (0, 0, 0),
        (1e-30, 0, math.inf),
        (sys.float_info.max, 10, math.inf),
        (1e300, 1e-300, math.inf),
        ("nan", 1, math.inf),
        (None, 1, math.inf),
    ],
)
def test_error_over_allowance(read, error, allowed, ratio):
    [found] = read(result(passing(steps=[step(1, comparison("loss", None, error, allowed))])))
    assert found.scenarios[0].closest.ratio == ratio


def test_flops_stay_exact_beyond_a_double(read):
    [found] = read(result(passing(flops={"needed": str(2**70 + 1)})))
    assert found.scenarios[0].needed_flops == 2**70 + 1


def test_an_interval_without_an_end_overlaps_everything_on_that_side(read):
    [found] = read(result(passing("a", speed=speed(2, 1, None)), passing(speed=speed(9, 8, 10))))
    open_ended, far_above = (each.speed.speedup for each in found.scenarios)
    assert not open_ended.bounded
    assert open_ended.overlaps(far_above)


def test_a_command_that_stopped_early_is_known_by_its_command_line(read):
    stopped = {"name": "a", "verdict": "error", "command": "./twinstep bench run"}
    [found] = read(result(stopped, passing(), passing(finished=False), failing(bug={"note": ""})))
    assert [each.kind for each in found.scenarios] == ["bench", "run", "train", "repro"]


def test_unprintable_characters_are_spelled_out(read):
    [found] = read(result(passing("a\x1b[0m\ud800\u202e é模")))
    assert found.scenarios[0].name == r"a\x1b[0m\ud800\u202e é模"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_fine(tmp_path, encoding):
    path = tmp_path / "result.json"
    path.write_text(json.dumps(result(passing("é")), ensure_ascii=False), encoding=encoding)
    assert read_result(path).scenarios[0].name == "é"


def test_a_file_named_twice_is_read_once(tmp_path):
    assert len(read_results(2 * save(tmp_path, [result(passing())]))) == 1


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"rows": 3, "fill": 0.9}, "not a twinstep-result/1; give what --json writes"),
        ([1], "not a twinstep-result/1"),
        (result(format="twinstep-result/2"), "is a twinstep-result/2, .*; upgrade"),
        (result(scenarios=None), "scenarios is null, and should be a list"),
        (result(verdict="fine"), 'verdict is "fine", and should be one of fail, error, '),
        (result(time="Tuesday"), 'time is "Tuesday"'),
        (result({"verdict": "pass"}), r"scenarios\[0\].name is missing"),
        (
            result(passing(steps=[step(1), step(2, loss="5,4")])),
            r'scenarios\[0\].steps\[1\].loss is "5,4", and should be a number',
        ),
    ],
)
def test_what_is_wrong_is_named(read, document, message):
    with pytest.raises(InputError, match=f"result1.json: {message}"):
        read(document)
