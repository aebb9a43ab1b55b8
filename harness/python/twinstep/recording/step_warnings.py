"""What only the recorder can see of a step that is legal, yet very likely a mistake."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import torch

from ..capture.shares import Share, same_inputs
from ..capture.step import Step
from ..replay.loss import Objective
from ..support import models


class StepWarnings:
    def __init__(self, model: torch.nn.Module, trained: Mapping[str, torch.Tensor]) -> None:
        self.left_out: list[str] = []  # of every optimizer, in the last step
        self._model, self._trained = model, trained
        self._steps = 0
        self._was_training = False

    def of(self, step: Step, shares: Sequence[Share], objective: Objective) -> list[dict[str, str]]:
        about_the_loop = [*objective.warnings, *self._about_the_loop(step, shares)]
        found = [*self._about_tensors(step), *(("", each) for each in about_the_loop)]
        self._steps += 1
        return [{"tensor": tensor, "message": message} for tensor, message in found]

    def _about_tensors(self, step: Step) -> Iterator[tuple[str, str]]:
        model, self.left_out = self._model, []
        tied = models.is_from_transformers(model) and getattr(
            model.config, "tie_word_embeddings", False
        )
        head, table = (
            getattr(model, f"get_{end}_embeddings")() if tied else None
            for end in ("output", "input")
        )
        # With master copies, the optimizer holds none of the model's own tensors.
        direct = any(each.requires_grad and each in step.raw for each in step.updates)
        for name, each in model.named_parameters():
            if name not in self._trained and each.requires_grad and each.grad is not None:
                self.left_out.append(name)
                if direct:
                    yield name, "it gets a gradient, and is in no optimizer"
            if each in step.stepped_twice:
                yield name, "it is in two optimizers, or twice in one"
            if each is getattr(head, "weight", None) and each is not getattr(table, "weight", each):
                yield name, "the config ties it to the embeddings, and the model does not"

    def _about_the_loop(self, step: Step, shares: Sequence[Share]) -> Iterator[str]:
        if step.discarded and self._steps > 0:  # the first step may follow a warm-up pass
            yield "zero_grad discards backward passes before the optimizer has used them"
        idle = [each for each in step.idle_clippings if math.isfinite(each.get("max_norm", 0))]
        if any(not each["parameters"] for each in idle):
            yield "clipping was given no parameter, as by a generator that is used up"
        elif idle and not step.clippings:
            yield "the gradient is clipped before backward or after the step, which does nothing"
        for first, other in combinations(shares, 2):
            ranks = f"ranks {first.rank} and {other.rank}"
            if other.rank in first.peers:
                yield f"{ranks} compute each pass together, yet they get different inputs"
            elif any(each.uses for each in first.backwards) and same_inputs(first, other):
                yield f"{ranks} are data-parallel, yet they get the same inputs"
            else:
                continue
            break
        modes = [use.modes[0] for each in shares for one in each.backwards for use in one.uses]
        if self._was_training and modes and not any(modes):
            yield "the model trains in eval mode after it was in train mode; call model.train()"
        self._was_training |= any(modes)
