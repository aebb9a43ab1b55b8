"""One run of base. It is given head's weights at each step, and head's gradient at each update."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from ..capture import optimizers
from ..capture.backward import PassReader
from ..capture.layouts.layout import Layout
from ..capture.layouts.parts import is_flat, is_on_mesh
from ..capture.options import CannotRecord
from ..capture.passes import Pass
from ..capture.phases import Phase
from ..capture.session import T
from ..capture.shares import Share, gather_shares
from ..capture.step import Step
from ..case.material import save_plain_model
from ..replay.base.buffers import compare_and_take
from ..replay.base.ddp import PlainDdp
from ..replay.base.draws import HeadDraws, SideStream
from ..replay.base.examples import examples_of, loss_of
from ..replay.base.head_trace import HeadTrace
from ..replay.base.matching import Map, Matching, Mismatch
from ..replay.base.modules import findings_by_base
from ..replay.base.other_state import take_other_state
from ..replay.base.precision import Precision
from ..replay.base.samples import SampleReplay
from ..replay.base.step_tensors import tensors_of
from ..replay.modules.differences import Findings
from ..support import models
from ..support.call_sites import is_initialising
from ..support.draws import Draw, watch_draws, works_for
from ..support.formats import roundoff
from ..support.ranks import from_rank, own_rank
from ..trace.measures import as_evidence
from ..trace.tensor_file import save_arrays
from .script_session import ScriptSession
from .step_writer import changes_as_evidence

_WORKING = {"fp32": torch.float32, "bf16": torch.bfloat16} | dict.fromkeys(
    ("fp16", "tf32"), torch.float16
)


class BaseSession(ScriptSession):
    """Writes each step into the folder base0, base1, ... of head's trace."""

    taps_modules = False

    def __init__(self, run: int, given_map: Map | None, own_draws: bool, *arguments: Any) -> None:
        """With `own_draws`, only its passes are given head's random numbers."""
        self._side_stream, self._thread = SideStream(), threading.get_ident()  # of its passes
        super().__init__(*arguments)
        assert self.options.handover is not None
        self._head = head = HeadTrace(Path(self.options.folder))
        self._folder, self._map = Path(self.options.folder, f"base{run}"), given_map
        self._precision = Precision(
            self.hooks,
            run,
            head,
            lambda: self._passes.inside,
            lambda text: self._report("operator", text),
        )
        ranks = head.observed.get("layout", {}).get("data_ranks", [0])
        self._samples = SampleReplay(self.hooks, self.guard, self.options.handover, ranks)
        self._draws, self._own_draws = HeadDraws(self.options.handover, ranks), own_draws
        self._draws.begin_step(0)
        watch_draws(self.hooks, self._give_draw)
        self._model: torch.nn.Module | None = None
        self._matching: Matching | None = None
        self._mismatch = ""  # why its model could not be matched, when it was last tried
        self._given: dict[torch.Tensor, torch.Tensor] = {}  # the weights that were last put in
        # and those that an optimizer started from
        self._before: dict[torch.Tensor, torch.Tensor] = {}
        self._stepping: Optimizer | None = None
        self._update_excuse = ""
        self._measures_modules, self._steps_measured, self._findings = run == 1, 0, Findings()
        self._last: tuple[Path, dict[str, Any]] | None = None
        self._is_last_step = False
        self._moved_early = False  # the first step's weights, between its passes and its update
        self._ddp = PlainDdp(self.hooks, lambda: self._model is not None)

    def guard(self, function: Callable[..., T], *arguments: object) -> T | None:
        with self._precision.mode.standing_aside():
            return super().guard(function, *arguments)

    def on_inside(self, inside: bool) -> None:
        self._side_stream.follow(inside)
        super().on_inside(inside)

    def on_pass_begun(self, current: Pass) -> None:
        current.watching.close()
        self._draws.begin_pass(current)

    def on_pass_ended(self, current: Pass) -> None:
        self._draws.end_pass()

    def on_inference_begun(self, current: Pass) -> None:
        if self.recording:
            self._draws.begin_pass(current)

    def on_inference_ended(self, current: Pass) -> None:
        self._draws.end_pass()

    def _give_draw(self, draw: Draw) -> torch.Tensor | None:
        if self._passes.inside:
            is_the_scripts = self.phase is not Phase.WRITING and works_for(self._thread)
            return self._draws.within_pass(draw) if is_the_scripts else None
        return None if self._own_draws else self._draws.in_the_loop(draw)

    def on_optimizer(self) -> None:
        self._samples.attach()

    def on_call(self, module: torch.nn.Module) -> None:
        super().on_call(module)
        self._thread = threading.get_ident()
        self._samples.attach()
        self._samples.after_pass = True
        if self._model is None and self.recording and any(True for _ in module.parameters()):
            if (self.optimizers() or self.trained.leaves) and (
                trained := self.trained.parameters()
            ):
                self._take_over(module, trained)
                self._require_match()
            elif self._may_train(module):
                # It may update by hand, or still be building its model, as spectral_norm does.
                self._take_over(module, models.trainable_parameters())
        if self._model is not None:
            self._precision.prepare(module)

    def _may_train(self, module: torch.nn.Module) -> bool:
        has_gradient = torch.is_grad_enabled() and self.holds(module)
        return has_gradient and module.training and not is_initialising()

    def _take_over(self, module: torch.nn.Module, trained: Sequence[torch.Tensor]) -> None:
        if models.is_deepspeed_engine(module) or any(
            is_on_mesh(each) or is_flat(each) for each in trained
        ):
            raise CannotRecord("base is sharded; it must be plain, in one process or under DDP")
        inner = models.unwrapped(module)
        called = [inner] if set(trained) & set(inner.parameters()) else []
        model, head, chosen = models.find_model(called, trained), self._head, set(trained)
        try:
            matching = Matching(model, head.shapes, head.header["observed"]["tied"], self._map)
            named = {name: each for name, each in model.named_parameters() if each in chosen}
            matching.require(named, head.trained)
        except Mismatch as error:
            self._mismatch = str(error)
            return
        self._model, self._matching, self._mismatch = model, matching, ""
        assert self.options.handover is not None
        take_other_state(model, self._matching, head.tensors["weights"], self.options.handover)
        if self.options.material is not None and self._measures_modules and own_rank() == 0:
            save_plain_model(self.options.material, lambda: model)
        self._precision.begin(model, self.optimizers())
        self._put_weights(head.tensors["weights"])
        self._measure_modules()
        if self.options.skip:
            self._put_slots("_before")

    def _require_match(self) -> None:
        if self._mismatch:
            self._report("bad_input", self._mismatch)
            raise CannotRecord(self._mismatch)

    def _measure_modules(self) -> None:
        """For head's step that comes next. One run does it for all."""
        assert self._matching is not None and self.options.handover is not None
        if self._measures_modules and own_rank() == 0:
            file = self.options.handover / f"taps-{self._steps_measured}.pt"
            self._steps_measured += 1
            self._report("writing", "")
            with self.replaying():
                self._findings = findings_by_base(
                    self._model, self._matching, self._head.tensors["weights"], file
                )
            self._report("measured", "")

    def _put_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        assert self._matching is not None
        for each in self._matching.tensors:
            if (value := self._matching.to_base(each, weights)) is not None:
                self._precision.put_weights(each, value, nudged=True)
        self._given = {
            each: each.detach().clone() for each in self._matching.tensors if each.requires_grad
        }

    def _put_slots(self, suffix: str) -> None:
        """Base's optimizer keeps its own state, unless it has not had all of head's gradients."""
        assert self._matching is not None
        for state, tensor in (
            (one.state.get(each, {}), each)
            for one in self.optimizers()
            for each in self.trained.parameters([one])
        ):
            slots = {optimizers.slot_named(key): one for key, one in state.items() if key != "step"}
            values = {
                slot: self._matching.to_base(tensor, self._head.tensors.get(f"{slot}{suffix}", {}))
                for slot in slots
            }
            if any(each is None for each in values.values()):
                self._update_excuse = (
                    "base's optimizer could not be given the state of head's; record from the "
                    "first update to decide"
                )
            for slot, value in values.items():
                if value is not None and value.numel() == slots[slot].numel():
                    slots[slot].copy_(value.view(slots[slot].shape))

    def after_backward(self, reader: PassReader | None, inputs: object) -> None:
        self._require_match()
        if reader is not None:
            self._ddp.reduce()
        self._draws.after_backward()
        super().after_backward(reader, inputs)

    def before_update(self, optimizer: Optimizer, closure: Sequence[object] = ()) -> None:
        super().before_update(optimizer, closure)
        if not self.recording or optimizer not in self.step.begun:
            return
        if self._matching is None:
            raise CannotRecord("base called no torch.nn.Module, so its tensors have no names")
        if optimizer is self._stepping:  # its closure has run again, as in L-BFGS's search
            self._update_excuse = (
                "the optimizer computes more gradients within its step, and base cannot be given "
                "those of head"
            )
            return
        head, names, self._stepping = self._head, set(), optimizer
        applied = head.applied
        for each in self.trained.parameters([optimizer]):
            if (weights := self._matching.to_base(each, head.tensors["weights"])) is not None:
                self._precision.put_weights(each, weights, nudged=False)
            self._before[each] = each.detach().clone()
            names |= set(self._matching.sources_of(each))
            if head.observed.get("by_hand"):
                continue
            gradient = self._matching.to_base(each, applied)
            if gradient is not None:
                sparse = each.grad is not None and each.grad.is_sparse
                gradient = self._precision.stored(each, gradient)
                gradient = gradient.to_sparse(1) if sparse else gradient
            each.grad = gradient
        self._precision.begin_update(optimizer, names)

    def after_update(self, optimizer: Optimizer) -> None:
        self._precision.end_update()
        self._stepping = None
        self._samples.after_pass = False
        super().after_update(optimizer)

    def write(self, step: Step) -> bool:
        if self._model is None:
            raise CannotRecord("base called no torch.nn.Module, so its tensors have no names")
        head = self._head
        shares = gather_shares(step, Layout(self._model), {})
        assert self.options.handover is not None
        unit = roundoff(_WORKING[head.header["precision"]])
        laws = compare_and_take(self._model, self.options.handover, self.steps_seen, unit)
        if own_rank() == 0:
            self._folder.mkdir(exist_ok=True)
            assert self._matching is not None
            if step.by_hand:
                self._before = {each: update.weights for each, update in step.updates.items()}
            stored = torch.float64 if self._precision.wide else torch.float32
            tensors = {
                name: each.to(stored)
                for name, each in tensors_of(
                    step, self._matching, head.tensors, self._given, self._before, bool(self._map)
                )
            }
            self._before = {}
            modules, tokens = as_evidence(self._findings.measures)
            tensors |= {f"tokens/{key}": each for key, each in tokens.items()}
            save_arrays(tensors, self._folder / f"{head.stem}.safetensors")
            self._moved_early = self._last is None and any(
                key.startswith("weights/") for key in tensors
            )
            self._last = (
                self._folder / f"{head.stem}.json",
                self._account_of(step, shares)
                | {"modules": modules, "module_notices": self._findings.notices}
                | {"laws": list(map(asdict, laws))},
            )
            self.add_log({})
        from_rank(0, None)
        if head.step.get("skipped"):
            self._update_excuse = "head skipped a step, and base's schedule may have gone on"
        self._put_weights(head.tensors["updated"])
        if any(each.get("state_block") for each in head.step.get("groups") or ()):
            self._put_slots("")
        self._is_last_step = not head.advance()
        if not self._is_last_step:
            self._measure_modules()
            self._draws.begin_step(self.steps_seen + 1)
        return True

    def on_written(self) -> bool:
        return self._is_last_step

    def add_log(self, logs: Mapping[str, Any]) -> None:
        if self._last is not None:
            file, account = self._last
            file.with_suffix(".partial").write_text(
                json.dumps(account | {"loss": logs.get("loss")})
            )
            file.with_suffix(".partial").replace(file)

    def _account_of(self, step: Step, shares: Sequence[Share]) -> dict[str, Any]:
        assert self._matching is not None
        sources = {each: self._matching.sources_of(each) for each in step.updates}
        excuse = self._samples.excuse or self._draws.excuse
        if self._head.observed.get("hidden_draws"):
            excuse = (
                "a kernel of head draws random numbers that base cannot be given; turn that off"
            )
        if self._moved_early:
            excuse = "the script changes the weights before its first update, so base lacks them"
        update_excuse = self._update_excuse
        if step.by_hand or self._head.observed.get("by_hand"):
            # Each side updates with its own gradient, so the updates show any true difference.
            update_excuse = update_excuse or excuse
            excuse = excuse or (
                "the two differ, but an update by hand may do a part of the gradient's work; "
                "change `.grad` before the first weight to decide"
            )
        notices = self._matching.notices()
        notices += ["base was given head's samples in place of its own"] * self._samples.replayed
        return {
            "examples": examples_of(shares),
            "backward_loss": loss_of(shares, 1),
            "micro_batches": max(each.micro_batches for each in shares),
            "changes": changes_as_evidence(
                step, {each: names[0] for each, names in sources.items() if names}
            ),
            "clip_thresholds": [
                min(each.get("max_norm", each.get("max_value", 0)), 1e30) for each in step.clippings
            ],
            "settings": {
                name: found.settings
                for each, found in step.updates.items()
                for name in sources[each]
            },
            "frozen_in_head": [
                name
                for each, found in step.updates.items()
                if found.applied is not None and found.applied.any() and found.settings["lr"]
                for name in sources[each]
                if name not in self._head.trained
            ],
            "gradient_excuse": excuse,
            "update_excuse": update_excuse,
            "notices": notices,
            "warnings": self._samples.warnings,
        }
