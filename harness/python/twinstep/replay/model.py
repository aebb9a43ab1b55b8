"""Runs a module plainly on a step's inputs: in fp64 for the truth, and for samples of the noise."""

import inspect
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import resources

import torch
from torch.utils._pytree import tree_map

from ..capture.cross_entropy import Form
from ..capture.modules.choices import Choice, replay_near_ties
from ..capture.modules.taps import Taps
from ..capture.options import Logits, Loss
from ..support import models, quantized
from ..support.asserts import drop_dtype_guards
from ..support.borrowing import borrowed
from ..support.documents import IGNORED, Place
from ..support.draws import Draws, Giver, give_draws, whole_giver
from ..support.formats import roundoff
from ..support.operators import is_float
from ..trace.measures import Measure
from ..trace.writer import PlainRun
from .arithmetic import RealDouble
from .draws import Move, moving_giver
from .modules.comparison import measure_modules
from .narrow_kernels import narrow_where_needed

# The judge's own list; harness/replay/noise_runs.h explains it.
_NOISE_RUNS = json.loads((resources.files("twinstep") / "noise_runs.json").read_bytes())


class NotRepeatable(RuntimeError):
    """The same call of the same code gave other outputs."""


@dataclass(frozen=True)
class Replay:
    """One forward and backward pass: on `ids` alone, or else with the subject's own arguments."""

    ids: torch.Tensor | None = None
    path: str = ""
    args: tuple[object, ...] = ()
    kwargs: Mapping[str, object] = field(default_factory=dict)
    buffers: Mapping[str, torch.Tensor] = field(default_factory=dict)
    modes: Sequence[bool] = ()
    autocast: torch.dtype | None = None
    sizes: Mapping[str, float] = field(default_factory=dict)  # that its outputs must have
    choices: Sequence[Choice] = ()  # the subject's, for near ties
    draws: Draws | None = None
    place: Place | None = None  # of `ids` in the pass that drew those
    same_code: bool = True  # as the subject's
    dropped: Collection[str] = ()  # the parameters that are to get no gradient from it

    # Its loss: weighted targets, the routers' balancing term, and outputs times their cotangents.
    targets: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    form: Form = field(default_factory=Form)
    logits: torch.Tensor | None = None  # if given, the targets' loss is differentiated at these
    balance_weight: float = 0
    cotangents: Mapping[str, torch.Tensor] = field(default_factory=dict)
    variables: Mapping[str, object] | None = None  # or else the user's loss, which names some


@dataclass(frozen=True)
class Plan:
    replays: Sequence[Replay]
    trained: Sequence[str]
    working: torch.dtype  # the dtype that products read
    loss_scale: float = 1
    loss_offset: float = 0  # what the loss has beside the replays' terms
    together: int = 1  # documents in a micro-batch
    narrow_loss: bool = False  # the subject takes its loss in the working precision
    given: Sequence[Mapping[str, torch.Tensor]] = ()  # parts of the gradient that no pass makes


@dataclass(frozen=True)
class _Way:
    """How one run computes."""

    wide: bool = False
    round_to: torch.dtype | None = None  # what the matrices are rounded to first
    nudge: float = 0  # of each row's largest logit, relatively
    fused: bool = True
    scale: float = 1  # on the loss
    together: int = 1
    #: that the loss's gradient is taken in, if not fp32 or wider
    loss_dtype: torch.dtype | None = None


def default_logits(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    by_name = "input_ids" in inspect.signature(model.forward).parameters
    return _logits_in(dict(models.tensors_in(model(input_ids=ids) if by_name else model(ids))))


def _logits_in(outputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    key = models.logits_key(outputs)
    if key is None:
        raise ValueError("it returns no logits")
    return outputs[key]


@contextmanager
def _implementations(model: torch.nn.Module, way: _Way) -> Iterator[None]:
    """Chooses among transformers' kernels. Its grouped experts and flash attention have no fp64."""
    configs = {id(each.config): each.config for each in model.modules() if hasattr(each, "config")}
    with ExitStack() as stack:
        for config in configs.values():
            for key, plain in (
                ("_attn_implementation", ("eager", "sdpa")),
                ("_experts_implementation", ("eager",)),
            ):
                now = getattr(config, key, None)
                if now is not None and (not way.fused or (way.wide and now not in plain)):
                    stack.callback(setattr, config, key, now)
                    setattr(config, key, "eager")
        yield


def _batched(replays: Sequence[Replay], size: int) -> Iterator[Replay]:
    """A causal model never sees what pads its right."""
    for first in range(0, len(replays), size):
        some = replays[first : first + size]
        ids, targets, weights = (
            torch.nn.utils.rnn.pad_sequence([getattr(each, key)[0] for each in some], True, padding)
            for key, padding in (("ids", 0), ("targets", IGNORED), ("weights", 0))
        )
        logits = None
        if all(each.logits is not None for each in some):
            logits = torch.nn.utils.rnn.pad_sequence(
                [each.logits[0] for each in some if each.logits is not None], True
            )
        yield replace(some[0], ids=ids, targets=targets, weights=weights, logits=logits)


class PlainRunner:
    """Leaves the model as it is. With `weights`, by every name of each tensor, it uses those.

    The truth is computed in `wide`. Only code that names no 16-bit format may be given fp32.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        weights: Mapping[str, torch.Tensor] | None = None,
        logits: Logits | None = None,
        loss: Loss | None = None,
        wide: torch.dtype = torch.float64,
        operands: Mapping[str, quantized.Operands] | None = None,
    ) -> None:
        """`operands` has the subject's quantized layers by path, if those are not the model's."""
        self._operands = quantized.operands_by_path(model) if operands is None else operands
        if weights is None and self._operands:
            weights = quantized.plain_weights(model)
        self._model, self._weights, self._wide = model, weights, wide
        self._logits, self._loss = logits or default_logits, loss

    def run(self, plan: Plan, number: int) -> PlainRun:
        """The truth, or that sample of the noise."""
        if number == 0:
            return self._run(plan, _Way(wide=True))
        return self._finite_run(plan, self.noise_ways(plan)[number - 1])

    def noise_ways(self, plan: Plan) -> list[_Way]:
        by_document = all(each.ids is not None for each in plan.replays)
        # With the subject's own arguments a row may be masked whole, on which kernels differ.
        switches = by_document and models.is_from_transformers(self._model)
        ways = [
            _Way(wide=True, nudge=roundoff(plan.working) / 2)
            if run["nudged_logits"]
            else _Way(wide=True, round_to=plan.working)
            if run["wide_activations"]
            else _Way(
                fused=run["fused"] or not switches, scale=plan.loss_scale * run["loss_factor"]
            )
            for run in _NOISE_RUNS
            if not (run["wide_activations"] and plan.working == torch.float32)
        ]
        weights = self._model.parameters() if self._weights is None else self._weights.values()
        if (
            by_document
            and plan.together > 1
            and not any(each.draws for each in plan.replays)
            and any(each.dtype in models.NARROW for each in weights)
        ):
            # PyTorch sums some gradients token by token in the weights' dtype, over a whole batch.
            ways.append(_Way(scale=plan.loss_scale, together=plan.together))
        if plan.narrow_loss:
            # A sum of probabilities near 1 rounds by more than a learnt target lacks of it.
            ways.append(_Way(scale=plan.loss_scale, loss_dtype=plan.working))
        return list(dict.fromkeys(ways))

    def repeat(self, plan: Plan) -> None:
        """Raises NotRepeatable unless the first call gives the outputs that it gave the subject."""
        self._run(replace(plan, replays=plan.replays[:1]), _Way(scale=plan.loss_scale))

    def sway(self, plan: Plan) -> float:
        """How far a typical rounding of the logits moves the gradient, relatively."""
        ways = (_Way(scale=plan.loss_scale, nudge=each) for each in (0, roundoff(plan.working) / 2))
        plain, nudged = (self._finite_run(plan, way).gradient for way in ways)
        size = math.hypot(*(each.norm() for each in plain.values()))
        change = math.hypot(*((nudged[name] - each).norm() for name, each in plain.items()))
        return change / size if size else math.inf

    def _finite_run(self, plan: Plan, way: _Way) -> PlainRun:
        # One document's gradient may overflow where the step's did not.
        for halvings in range(32 if plan.working == torch.float16 else 1):
            run = self._run(plan, replace(way, scale=way.scale / 2**halvings))
            if all(each.isfinite().all() for each in run.gradient.values()):
                break
        return run

    def measure_modules(
        self, passes: Sequence[tuple[Replay, Taps]], working: torch.dtype
    ) -> list[Measure]:
        def lend(
            replay: Replay,
            taps: Taps,
            wide: bool,
            use: Callable[[torch.nn.Module, Callable[[], object]], None],
        ) -> None:
            way = _Way(wide=wide)
            trained = [models.plain_name(f"{replay.path}.{each}") for each in taps.parameters]
            with (
                self._borrowed(way, trained),
                self._prepared(replay, way, None) as (module, _, giver),
            ):
                use(module, lambda: self._call(module, replay, way, giver))

        return [
            replace(
                each,
                module=models.plain_name(f"{replay.path}.{each.module}"),
                tensor=each.tensor and models.plain_name(f"{replay.path}.{each.tensor}"),
            )
            for replay, taps in passes
            for each in measure_modules(partial(lend, replay, taps), taps, working)
        ]

    @contextmanager
    def _borrowed(self, way: _Way, trained: Sequence[str]) -> Iterator[dict[str, torch.Tensor]]:
        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if not way.wide or not tensor.is_floating_point():
                return tensor
            return (tensor.to(way.round_to) if way.round_to and tensor.dim() > 1 else tensor).to(
                self._wide
            )

        with ExitStack() as stack:
            leaves = stack.enter_context(borrowed(self._model, convert, self._weights))
            for path, operands in self._operands.items():
                layer = self._model.get_submodule(path)
                layer.forward = partial(
                    quantized.plain_linear, layer, None if way.wide else operands
                )
            stack.enter_context(_implementations(self._model, way))
            stack.enter_context(torch.enable_grad())
            for name in leaves.keys() & trained:
                leaves[name].requires_grad_()
            yield leaves

    def _run(self, plan: Plan, way: _Way) -> PlainRun:
        terms = [torch.tensor([plan.loss_offset] if plan.loss_offset else [], dtype=torch.float64)]
        with self._borrowed(way, plan.trained) as leaves:
            narrow = all(each.dtype == plan.working for each in leaves.values())
            autocast = None if way.wide or narrow or plan.working == torch.float32 else plan.working
            # First, as in autograd: in 16 bits, larger parts that cancel then round them away.
            for name, part in (each for given in plan.given for each in given.items()):
                part = (part * way.scale).to(leaves[name])
                leaves[name].grad = part if leaves[name].grad is None else part + leaves[name].grad
            for replay in (
                _batched(plan.replays, way.together) if way.together > 1 else plan.replays
            ):
                with ExitStack() as stack:
                    replay_near_ties(stack, replay.choices, roundoff(plan.working))
                    for name in replay.dropped:
                        stack.callback(leaves[name].requires_grad_)
                        leaves[name].requires_grad_(False)
                    terms += self._backward(replay, way, autocast)
        # The user's loss of variables gives its terms, whose mean over the step is meant.
        is_summed = any(each.variables is not None for each in plan.replays)
        count = sum(map(len, terms)) if is_summed else 1
        stored = torch.float64 if way == _Way(wide=True) else torch.float32
        gradient = {}
        for name in plan.trained:
            leaf = leaves[name]
            found = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()
            gradient[name] = found.to("cpu", stored) / (way.scale * count)
        return PlainRun(torch.cat(terms) / count, gradient)

    @contextmanager
    def _prepared(
        self, replay: Replay, way: _Way, autocast: torch.dtype | None
    ) -> Iterator[tuple[torch.nn.Module, torch.dtype | None, Giver]]:
        """Yields the module as the subject had it, autocast's dtype, and its draws' giver."""
        module = self._model.get_submodule(replay.path)
        device = next(self._model.parameters()).device
        for name, buffer in module.named_buffers(remove_duplicate=False):
            value = replay.buffers.get(name, buffer).to(device, copy=True)
            owner, _, key = name.rpartition(".")
            module.get_submodule(owner)._buffers[key] = (
                value.to(self._wide) if way.wide and value.is_floating_point() else value
            )
        for name, weight in module.named_parameters():
            if name in replay.buffers and not weight.requires_grad:
                weight.data = replay.buffers[name].to(weight, copy=True)
        submodules = list(module.modules())
        # Another implementation of the model has other modules, and takes the mode of the whole.
        modes = list(replay.modes)
        if len(modes) != len(submodules):
            modes = modes[:1] * len(submodules)
        for each, training in zip(submodules, modes, strict=False):
            each.training = training
        with ExitStack() as stack:
            giver = _giver_for(replay)
            give_draws(stack, giver, replay.draws.states if replay.draws else None)
            if way.wide:
                drop_dtype_guards(stack, set(map(type, submodules)))
            if way.wide and self._wide == torch.float64:
                stack.enter_context(RealDouble())
                narrow_where_needed(stack)
            yield module, None if way.wide else replay.autocast or autocast, giver

    def _backward(
        self, replay: Replay, way: _Way, autocast: torch.dtype | None
    ) -> list[torch.Tensor]:
        device = next(self._model.parameters()).device
        with self._prepared(replay, way, autocast) as (module, autocast, giver):
            output = self._call(module, replace(replay, autocast=autocast), way, giver)
            outputs = models.outputs_of(module, output)
            if not way.wide:
                _require_the_same(outputs, replay, autocast)
            if replay.variables is None:
                terms = self._terms(outputs, replay, device, way)
            else:
                terms = [self._loss_of_variables(output, replay.variables, way)]
            total = sum(each.sum() for each in terms)
            if torch.is_tensor(total) and total.requires_grad:
                (total * way.scale).backward()
        return [each.detach().flatten().cpu() for each in terms]

    def _loss_of_variables(
        self, output: object, variables: Mapping[str, object], way: _Way
    ) -> torch.Tensor:
        assert self._loss is not None
        dtype = torch.float64 if way.wide else torch.float32
        known = (
            dict(variables)
            | dict(models.tensors_in(output))
            | {"outputs": output, "model": self._model}
        )
        names = list(inspect.signature(self._loss).parameters)
        if missing := [name for name in names if name not in known]:
            raise NameError(f"the loss names `{missing[0]}`, and the script has no such variable")
        given = {name: known[name] for name in names}
        return self._loss(**tree_map(lambda x: x.to(dtype) if is_float(x) else x, given)).double()

    def _call(self, module: torch.nn.Module, replay: Replay, way: _Way, giver: Giver) -> object:
        output = self._forward(module, replay, way)
        giver.end_forward()
        return output

    def _forward(self, module: torch.nn.Module, replay: Replay, way: _Way) -> object:
        device = next(self._model.parameters()).device

        def placed(value: torch.Tensor) -> torch.Tensor:
            value = value.to(device) if value.is_cuda else value
            return value.to(self._wide) if way.wide and value.is_floating_point() else value

        autocast = None if way.wide else replay.autocast
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            if replay.ids is not None:
                ids = replay.ids.to(device)
                return {"logits": self._logits(module, ids).reshape(*ids.shape, -1)}
            args, kwargs = models.copied((replay.args, dict(replay.kwargs)), placed)
            return module(*args, **kwargs)

    def _terms(
        self, outputs: Mapping[str, torch.Tensor], replay: Replay, device: torch.device, way: _Way
    ) -> list[torch.Tensor]:
        terms = [
            (outputs[key].double() * each.to(device)).sum()
            for key, each in replay.cotangents.items()
        ]
        if replay.balance_weight:
            terms.append(outputs["aux_loss"].double() * replay.balance_weight)
        if replay.targets is None:
            return terms
        logits, targets = _logits_in(outputs), replay.targets.to(device)
        assert replay.weights is not None
        weights, chosen = replay.weights.to(device), ...
        if not targets.is_floating_point() and targets.shape == logits.shape[:-1]:
            chosen = targets != IGNORED
        logits, targets, weights = logits[chosen], targets[chosen], weights[chosen]
        logits = logits.to(
            torch.promote_types(logits.dtype, torch.float64 if way.wide else torch.float32)
        )
        if way.nudge:  # as in the judge's own run
            largest, index = logits.detach().max(-1, keepdim=True)
            change = way.nudge * largest * (1000 * largest).sin().sign()
            logits = logits.scatter_add(-1, index, change)

        def losses_of(logits: torch.Tensor) -> torch.Tensor:
            losses = (self._loss or replay.form.losses)(logits, targets)
            return losses.reshape(len(weights), -1).mean(1) if losses.numel() > 1 else losses

        losses = losses_of(logits)
        if replay.logits is not None:
            given = replay.logits.to(device)[chosen].to(logits.dtype)
            logits = given + (logits - logits.detach())
        if replay.logits is not None or way.loss_dtype is not None:
            # The value stays, and the gradient is this one's.
            other = losses_of(logits.to(way.loss_dtype or logits.dtype))
            losses = losses.detach() + (other - other.detach())
        return [*terms, losses.double() * weights]


def _giver_for(replay: Replay) -> Giver:
    draws = replay.draws or Draws()
    if replay.place is None or not draws.drawn:
        return whole_giver(draws, replay.same_code)
    assert replay.ids is not None
    length = replay.ids.shape[1]
    alone = Place(1, length, 0, torch.arange(length))
    return moving_giver([Move(draws, replay.place, alone)], replay.same_code)


def _require_the_same(
    outputs: Mapping[str, torch.Tensor], replay: Replay, autocast: torch.dtype | None
) -> None:
    for key, size in replay.sizes.items():
        found = (
            float(outputs[key].detach().double().nan_to_num(0, 0, 0).norm())
            if key in outputs
            else size
        )
        dtype = autocast or outputs.get(key, torch.zeros(())).dtype
        if not math.isclose(found, size, rel_tol=4 * roundoff(dtype)):
            raise NotRepeatable("a second call with the same arguments gives other outputs")
