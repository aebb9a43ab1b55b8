"""A small training loop with parts to replace, checked as an unedited script is."""

import torch
from subjects import VOCABULARY, make_model
from unattended import check_function, describe


def own_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss


def outside(formula):
    """`formula` takes logits [targets, vocabulary] and the targets."""
    return lambda model, ids: formula(
        model(input_ids=ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()
    )


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def check_loop(
    loss=own_loss,
    build=make_model,
    optimizer=adamw,
    parts=2,
    divisor=None,
    before=None,
    after=None,
    given=None,
):
    """`before` and `after` get the model, around the optimizer's step."""

    def train():
        torch.manual_seed(0)
        model = build()
        stepper = optimizer(model.parameters())
        for _ in range(3):
            for ids in torch.randint(3, VOCABULARY, (parts, 3, 10)):
                (loss(model, ids) / (divisor or parts)).backward()
            with torch.no_grad():
                before and before(model)
                stepper.step()
                after and after(model)
            stepper.zero_grad()

    return check_function(train, **(given or {}))


def expect(result, verdict, words=""):
    assert result["verdict"] == verdict, describe(result)
    assert words in describe(result), describe(result)
    return result


def shifted(model, ids):
    output = model(ids[:, :-1], ids[:, 1:])
    return output if torch.is_tensor(output) else output[1]
