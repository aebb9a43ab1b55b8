"""A kernel that goes from the hidden states to a known loss, and never gives the logits."""

import math

import torch

from ...support import models
from ...support.formats import roundoff
from ...trace.measures import Measure
from ..cross_entropy import Known
from .layers import Expected, Parameters, times_weight, wide_format, with_weight
from .selection import Selection
from .sketches import LEFT, RIGHT, project

_LOGITS = 1 << 22  # at a time


class FusedHead:
    def __init__(
        self, head: torch.nn.Linear, hidden: torch.Tensor, dtype: torch.dtype | None
    ) -> None:
        """`dtype` is autocast's."""
        self.head, self._dtype = head, dtype or hidden.dtype
        self._hidden = hidden.detach().flatten(0, 1).clone()

    def on_rows(
        self,
        weights: Parameters,
        known: Known,
        rows: Selection,
        gradient: torch.Tensor,
        by_token: bool,
    ) -> tuple[torch.Tensor, list[Measure]]:
        """Their logits, and the measures. `gradient` is the subject's, of those hidden states.
        With `by_token` the losses of `known` are the subject's own, and not only their sum."""
        index, weight = rows.index, weights["weight"]
        losses, gradients = [], []
        for dtype in (wide_format(self._dtype), self._dtype):
            logits = with_weight(
                self._hidden[index.to(weight.device)], weight, weights.get("bias"), dtype
            )
            own, slopes = _derived(logits, known, index)
            losses.append(own.cpu()[:, None])
            gradients.append(times_weight(slopes, weight, dtype).cpu())
        measures = [
            Measure("", "backward", "gradient for the head", roundoff=roundoff(self._dtype))
        ]
        measures[0].set_distances(gradient.flatten(0, 1), gradients[0], gradients[1:], rows.tokens)
        if by_token:
            measures.append(
                Measure("", "forward", "targets' losses", roundoff=roundoff(self._dtype))
            )
            measures[1].set_distances(
                known.losses.flatten()[index, None], losses[0], losses[1:], None
            )
            measures[1].noise = max(measures[1].noise, _loss_noise(logits, self._dtype))
        return logits.cpu()[None], measures

    def on_all(self, weights: Parameters, known: Known) -> tuple[Measure, dict[str, Expected]]:
        """The sum of the losses, and the parameters' gradients. The logits are computed in the
        subject's format, and their rounding counts as noise."""
        weight, bias, dtype = weights["weight"], weights.get("bias"), self._dtype
        lefts, spreads, noises, bias_gradient, total = [], [], [], 0, 0.0
        chosen = known.chosen.flatten().nonzero().flatten()
        narrow = weight.to(dtype)
        for index in chosen.split(max(_LOGITS // len(weight), 64)):
            logits = with_weight(self._hidden[index.to(weight.device)], narrow, bias, dtype)
            losses, slopes = _derived(logits, known, index)
            swayed = (logits.softmax(-1, dtype=slopes.dtype) * logits).norm(dim=1)
            shares = known.weights.flatten()[index].to(swayed)
            spreads.append(slopes.norm(dim=1).hypot(shares * swayed).double())
            lefts.append(project(slopes, LEFT))
            noises.append(_loss_noise(logits, dtype))
            bias_gradient = bias_gradient + slopes.sum(0).double()
            total += float(losses.double().sum())
        error = abs(float(known.losses.sum()) - total)
        value = Measure("", "forward", "loss", error=error, noise=math.hypot(*noises), size=total)
        value.roundoff = roundoff(dtype)

        hidden, spread = self._hidden[chosen.to(weight.device)], torch.cat(spreads)
        # Such kernels add up about as many chunks as the head has classes for each of its inputs.
        chunks = weight.shape[0] / weight.shape[1] * (dtype in models.NARROW)
        narrow_sum = roundoff(dtype) / 2 * math.sqrt(chunks / 2)
        sketch = (torch.cat(lefts).T @ project(hidden, RIGHT)).flatten()
        with_hidden = float((spread * hidden.double().norm(dim=1)).norm())
        return value, {
            "weight": Expected(sketch, len(chosen), with_hidden, narrow_sum),
            "bias": Expected(bias_gradient, len(chosen), float(spread.norm()), narrow_sum),
        }


def _derived(
    logits: torch.Tensor, known: Known, index: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The losses of those tokens, and the gradient at their logits."""
    targets, weights, chosen = (
        each.flatten()[index].to(logits.device)
        for each in (known.targets, known.weights, known.chosen)
    )
    with torch.enable_grad():
        wide = logits.to(
            torch.promote_types(logits.dtype, torch.float32), copy=True
        ).requires_grad_()
        losses = known.form.losses(wide, targets) * chosen
        (slopes,) = torch.autograd.grad(losses, wide, weights.to(losses.dtype))
    return losses.detach(), slopes


def _loss_noise(logits: torch.Tensor, dtype: torch.dtype) -> float:
    """A loss is the difference of the target's logit and one near the largest, each rounded."""
    return roundoff(dtype) * float(logits.amax(1).double().norm())
