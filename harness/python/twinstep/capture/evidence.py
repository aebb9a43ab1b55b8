"""What is kept of one backward pass. It can be sent to another rank."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from ..support.documents import IGNORED, layout_of
from ..support.draws import Draws
from ..trace.findings import Law
from .cross_entropy import Known
from .modules.choices import Choice
from .options import Weighting
from .terms import Term

#: Where a known loss met the targets: at the logits; at the targets' log-probabilities; in a kernel
#: that gives no logits; or inside a model that gave its loss alone.
HeadKind = Literal["logits", "log_probs", "fused", "inner"]


@dataclass(eq=False)
class Use:
    """A forward pass that the loss depended on."""

    module: Any  # its path in the model, once the step is over
    args: tuple[object, ...]
    kwargs: dict[str, object]
    named: dict[str, object]
    buffers: dict[str, torch.Tensor]
    modes: list[bool]
    autocast: torch.dtype | None
    compiled: bool
    draws: Draws
    site: str  # of its call
    #: The gradient that came to each output from outside. Left out where `known` says the same.
    cotangents: dict[str, torch.Tensor]
    sizes: dict[str, float]  # the outputs' norms, by which a second run is known to be the same
    derived: bool = False  # an argument needs a gradient, as an earlier pass's output does
    choices: list[Choice] = field(default_factory=list)  # that topk made
    variables: dict[str, object] = field(default_factory=dict)  # that the user's loss names
    #: The parameters that keep no gradient from it; their names once the step is over.
    dropped: set[Any] = field(default_factory=set)

    head: HeadKind | None = None
    known: Known | None = None
    logits: torch.Tensor | None = None  # kept where their rounding may drown the gradient
    likely_targets: torch.Tensor | None = None  # for a loss of the user's own
    balance: float = 0  # the routers' balancing loss,
    balance_weight: float = 0  # its weight in the loss,
    balance_gradient: float = 0  # that with which it was differentiated,
    balance_setting: float = 0  # that which the config gives it,
    balance_roundoff: float = 0  # and its format's


@dataclass(frozen=True)
class Preference:
    """A DPO loss."""

    beta: float
    reference: Literal["frozen", "the policy", "unseen"]


@dataclass(eq=False)
class Backward:
    uses: list[Use]
    value: float  # of the loss that it started from
    product_dtype: torch.dtype
    site: str = ""  # of its call
    line: str = ""  # the innermost of those, for the user
    laws: list[Law] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)
    factor: float = 1  # that the script put on the gradient before the next backward
    lost: int = 0  # passes from the same line that never reached the gradient
    # As in a Graph: by parameter, and by name once the step is over.
    direct: dict[Any, torch.Tensor] = field(default_factory=dict)
    hidden: set[Any] = field(default_factory=set)
    #: Of a sampled step, likewise: the sketch of what it gave each parameter, and then that's norm;
    arrivals: dict[Any, torch.Tensor] = field(default_factory=dict)
    held: dict[Any, float] = field(default_factory=dict)  # and the norm of `.grad` after it.
    narrow_softmax: bool = False
    narrow_loss: bool = False  # some arithmetic outside the passes ran in 16 bits
    narrow_norm: bool = False
    follows_inference: bool = False  # passes without gradients came before it

    #: Of a known loss: the targets or documents (pairs, for DPO) that it may be a sum over.
    weightings: dict[Weighting, Term] = field(default_factory=dict)
    preference: Preference | None = None

    def keep_to(self, trained: Sequence[torch.Tensor], inputs: Any) -> None:
        """Forgets the tensors that are not trained. `inputs` is that argument of `backward`."""
        wanted = set(trained)
        given = [inputs] if torch.is_tensor(inputs) else inputs or ()
        skipped = wanted - {each for each in given if torch.is_tensor(each)} if given else set()

        def counts(leaf: torch.Tensor) -> bool:
            return leaf in wanted or isinstance(leaf, torch.nn.Parameter)  # which may have a master

        self.direct = {
            leaf: each for leaf, each in self.direct.items() if counts(leaf) and leaf not in skipped
        }
        self.hidden = set(filter(counts, self.hidden))
        for use in self.uses:
            use.dropped = (use.dropped & wanted) | skipped

    @property
    def reaches_weights(self) -> bool:
        return bool(self.uses or self.direct or self.hidden)


def answers_of(use: Use, targets: torch.Tensor) -> list[torch.Tensor]:
    """For each document that has a target, a mask of those targets."""
    chosen, ids = targets != IGNORED, use.named.get("input_ids")
    if isinstance(ids, torch.Tensor) and ids.shape == chosen.shape:
        spans = layout_of(use.named).spans()
    else:
        spans = [(row, slice(None)) for row in range(len(chosen))] if chosen.dim() > 1 else []
    masks = []
    for row, positions in spans:
        mask = torch.zeros_like(chosen)
        mask[row, positions] = chosen[row, positions]
        masks.append(mask)
    return [mask for mask in masks if mask.any()]
