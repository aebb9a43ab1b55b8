"""A head whose gradient is not kept. Every token is read at its target's class, and some whole."""

import random
from dataclasses import dataclass, replace

import torch

from ...support.documents import IGNORED
from ...support.formats import roundoff
from ..cross_entropy import Form, Reading, read_logits
from ..sampling.selection import rows_among
from ..sampling.sketches import row_chunks
from .heads import Head


@dataclass
class SampledHead(Head):
    """Its `gradient` has three numbers for each token: the least, the largest and the norm."""

    extremes: torch.Tensor | None = None  # [tokens, 2]: the classes of the first two
    rows: torch.Tensor | None = None
    row_gradients: torch.Tensor | None = None

    def keep(self, gradient: torch.Tensor) -> torch.Tensor:
        flat = gradient.detach().reshape(-1, gradient.shape[-1])
        least, largest = flat.min(1), flat.max(1)
        self.extremes = torch.stack([least.indices, largest.indices], 1).cpu()
        dtype = torch.float32 if flat.dtype == torch.float16 else None
        norms = torch.linalg.vector_norm(flat, dim=1, dtype=dtype)
        active = (norms != 0).cpu()
        self.rows = rows_among(active, active, [], random.Random(len(flat)))
        self.row_gradients = flat[self.rows.to(flat.device)]
        columns = [each.double() for each in (least.values, largest.values, norms)]
        return torch.stack(columns, 1).cpu().view(*self.value.shape[:-1], 3)

    def pulled(self) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.gradient is not None and self.extremes is not None
        least, largest = self.extremes.view(*self.gradient.shape[:-1], 2).unbind(-1)
        return least, least.where(-self.gradient[..., 0] >= self.gradient[..., 1], largest)

    def read(self, targets: torch.Tensor, form: Form, unit: float) -> Reading:
        assert self.gradient is not None and self.extremes is not None
        assert self.rows is not None and self.row_gradients is not None
        logits = self.value.reshape(-1, self.value.shape[-1])
        wanted, summary = targets.flatten(), self.gradient.view(-1, 3)
        chosen = wanted != IGNORED
        z, log_p, mean_log_p = _at_targets(logits, wanted.clamp_min(0), form)
        log_sum, p, smoothing = z - log_p, log_p.exp(), form.smoothing
        losses = -(1 - smoothing) * log_p - smoothing * mean_log_p + form.z_loss * log_sum.square()
        d = p * (1 + 2 * form.z_loss * log_sum) - (1 - smoothing) - smoothing / logits.shape[1]

        # Plain cross-entropy pulls hardest at the target. With other terms it may not.
        is_extreme = self.extremes == wanted[:, None]
        g = (summary[:, :2] * is_extreme).sum(1) / is_extreme.sum(1).clamp_min(1)
        is_read = chosen & (is_extreme.any(1) | (form == Form()))
        spread = p * (1 - log_p + z.abs() / 8) + 1
        slack = 4 * unit * spread + 4 * roundoff(self.row_gradients.dtype) * d.abs()
        sums = torch.stack([g * g, g * d, d * d, slack * slack]).where(is_read, 0)
        sums[0] = sums[0].where(chosen, summary[:, 2].square())

        rows = logits[self.rows.to(logits.device)]
        whole = read_logits(rows, self.row_gradients, wanted[self.rows], form, unit)
        sums[:, self.rows] = torch.stack([whole.gg, whole.gd, whole.dd, whole.slack])
        gg, gd, dd, slack = sums.view(4, *targets.shape)
        return replace(
            whole,
            targets=targets,
            losses=losses.where(chosen, 0).view(targets.shape),
            **{"gg": gg, "gd": gd, "dd": dd, "slack": slack},
            underflow=whole.underflow * (1 + len(wanted) / max(self.row_gradients.numel(), 1)),
        )


def _at_targets(logits: torch.Tensor, targets: torch.Tensor, form: Form) -> torch.Tensor:
    """[3, tokens] in fp64: the target's logit and log-probability, and the mean log-probability."""
    found, targets = [], targets.to(logits.device)[:, None]
    for rows, chunk in row_chunks(logits):
        log_p = chunk.log_softmax(-1, dtype=torch.promote_types(chunk.dtype, torch.float32))
        z, own = (each.gather(1, targets[rows]).flatten() for each in (chunk, log_p))
        mean = log_p.clamp_min(-1e4).mean(1) if form.smoothing else torch.zeros_like(own)
        found.append(torch.stack([z.double(), own.double(), mean.double()]))
    return torch.cat(found, 1).cpu()
