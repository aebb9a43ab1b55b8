"""The fixtures that an installed package gives to pytest."""

from pathlib import Path

import pytest
import torch

from twinstep.pytest_plugin import twinstep_check, twinstep_record  # noqa: F401

SCRIPT = Path(__file__).parents[1] / "examples" / "train.py"


@pytest.mark.long
def test_a_script_is_checked(twinstep_check):  # noqa: F811
    assert twinstep_check(SCRIPT, steps=1)["counts"]["steps"] == 1
    with pytest.raises(AssertionError, match=r"4\.000 times too large"):
        twinstep_check([SCRIPT, "--broken"], steps=1, strict=False)


def test_a_loop_is_recorded(twinstep_record):  # noqa: F811
    def train(factor):
        torch.manual_seed(1)
        model = torch.nn.Sequential(torch.nn.Embedding(9, 8), torch.nn.Linear(8, 9))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        tokens = torch.randint(9, (4, 6))
        with twinstep_record(model, optimizer, steps=1):
            torch.nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
            model[1].weight.grad *= factor
            optimizer.step()

    train(1)
    with pytest.raises(AssertionError, match="disagrees"):
        train(2)
