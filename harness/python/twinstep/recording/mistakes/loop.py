"""Gathers a step's warnings, with those about its tensors and the order of its calls."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice

import torch

from ...capture.shares import Share
from ...capture.step import Step
from ...replay.loss import Objective
from ...support import models
from ...trace.findings import Mistake
from .placeholders import placeholder_targets
from .repeats import Repeats


class StepWarnings:
    def __init__(self, model: torch.nn.Module, trained: Mapping[str, torch.Tensor]) -> None:
        self.left_out: list[str] = []  # of every optimizer, in the last step
        self._model, self._trained = model, trained
        self._steps, self._repeats = 0, Repeats()
        self._was_training = False

    def of(self, step: Step, shares: Sequence[Share], objective: Objective) -> list[dict[str, str]]:
        uses = [use for share in shares for backward in share.backwards for use in backward.uses]
        is_known = any(each.known is not None for each in uses) and not objective.as_written
        found = [
            # A known loss on what a model has sampled imitates it, at any temperature.
            *(
                each
                for each in step.mistakes
                if not (is_known and each.cause.startswith("sampler"))
            ),
            *self._about_tensors(step),
            *objective.warnings,
            *self._about_the_loop(step, shares),
            *self._repeats.of(shares, is_known),
            *placeholder_targets(self._model, uses),
        ]
        self._steps += 1
        return [each._asdict() for each in dict.fromkeys(found)]

    def _about_tensors(self, step: Step) -> Iterator[Mistake]:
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
                    yield Mistake("not-trained", "it gets a gradient, and is in no optimizer", name)
            if each in step.stepped_twice:
                yield Mistake("wrong-setting", "it is in two optimizers, or twice in one", name)
            if each is getattr(head, "weight", None) and each is not getattr(table, "weight", each):
                message = "the config ties it to the embeddings, and the model does not"
                yield Mistake("wrong-setting", message, name)

    def _about_the_loop(self, step: Step, shares: Sequence[Share]) -> Iterator[Mistake]:
        if step.discarded and self._steps > 0:  # the first step may follow a warm-up pass
            yield Mistake(
                "micro-batch-lost",
                "zero_grad discards backward passes before the optimizer has used them",
            )
        idle = [each for each in step.idle_clippings if math.isfinite(each.get("max_norm", 0))]
        if any(not each["parameters"] for each in idle):
            yield Mistake(
                "idle-clipping",
                "clipping was given no parameter, as by a generator that is used up",
            )
        elif idle and not step.clippings:
            yield Mistake(
                "idle-clipping",
                "the gradient is clipped before backward or after the step, which does nothing",
            )
        apart = (pair for pair in combinations(shares, 2) if pair[1].rank in pair[0].peers)
        for first, other in islice(apart, 1):
            ranks = f"ranks {first.rank} and {other.rank}"
            message = f"{ranks} compute each pass together, yet they get different inputs"
            yield Mistake("replicas-differ", message)
        modes = [use.modes[0] for each in shares for one in each.backwards for use in one.uses]
        if self._was_training and modes and not any(modes):
            yield Mistake(
                "eval-mode",
                "the model trains in eval mode after it was in train mode; call model.train()",
            )
        self._was_training |= any(modes)
