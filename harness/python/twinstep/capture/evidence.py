"""What is kept of one backward pass. It can be sent to another rank."""

from dataclasses import dataclass, field
from typing import Any, Literal

from .formulas.cross_entropy import Fit


@dataclass(eq=False)
class Use:
    """A forward pass that the loss depended on."""

    module: Any  # its path in the model, once the step is over
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]
    buffers: dict[str, Any]
    modes: list[bool]
    autocast: Any
    compiled: bool
    drew_random_numbers: bool
    #: The gradient that came to each output from outside. Left out where `fit` says the same.
    cotangents: dict[str, Any]
    sizes: dict[str, float]  # the outputs' norms, by which a second run is known to be the same
    derived: bool = False  # an argument is the output of an earlier pass
    choices: list[Any] = field(default_factory=list)  # that topk made

    #: Where the loss met the targets: at the logits; at the targets' log-probabilities; or inside
    #: the model, which gave its loss alone.
    head: Literal["logits", "log_probs", "fused", "inner"] | None = None
    fit: Fit | None = None
    logits: Any = None  # kept where their rounding may drown the gradient
    likely_targets: Any = None  # for a loss of the user's own
    balance: float = 0  # the routers' balancing loss,
    balance_weight: float = 0  # its weight in the loss,
    balance_setting: float = 0  # and that which the config gives it


@dataclass(frozen=True)
class Preference:
    """A DPO loss: `weight` times the sum over `pairs` of -log sigmoid(beta * margin)."""

    weight: float
    pairs: int
    beta: float
    reference: Literal["frozen", "the policy", "unseen"]


@dataclass
class Backward:
    uses: list[Use]
    value: float  # of the loss that it started from
    product_dtype: Any
    leaked: set[Any] = field(default_factory=set)  # parameters; their names once the step is over
    narrow_softmax: bool = False
    narrow_loss: bool = False  # some arithmetic outside the passes ran in 16 bits
    rounded_weights: bool = False  # the loss's code may round the targets' weights to 16 bits
    follows_inference: bool = False  # passes without gradients came before it
    kind: Literal["cross-entropy", "dpo", "unknown"] = "unknown"
    preference: Preference | None = None

    @property
    def fits(self) -> list[Fit]:
        return [use.fit for use in self.uses if use.fit is not None]
