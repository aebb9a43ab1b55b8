"""Turns the steps that were seen into a trace, with an oracle's runs where the judge needs them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from ..capture.changes import Change
from ..capture.options import Options
from ..capture.shares import Share
from ..capture.step import Step
from ..replay.architectures import Architecture
from ..replay.base import handover
from ..replay.base.buffers import keep_buffers, keep_first_buffers, state_before_passes
from ..replay.base.kept_state import KeptState
from ..replay.loss import Hints, Objective, objective_of
from ..replay.modules.evidence import findings_of
from ..support import models, quantized
from ..support.call_sites import definition_of
from ..support.causes import cause_of
from ..support.formats import uses_tf32
from ..support.ranks import alone
from ..trace.findings import Law
from ..trace.measures import as_evidence
from ..trace.writer import TraceWriter
from .laws.causality import leaks
from .mistakes.loop import StepWarnings
from .sampled_oracle import RankSample, sampled_findings, sum_evidence
from .step_material import save_step
from .step_oracle import StepOracle, weights_as_before
from .tested import description_of


def changes_as_evidence(step: Step, names: Mapping[torch.Tensor, str]) -> list[dict[str, object]]:
    """One entry for all the tensors that have the same change in the same turn."""
    groups: dict[tuple[int, Change, bool], list[str]] = {}
    for tensor, changes in step.changes.items():
        for number, (change, is_late) in enumerate(changes if tensor in names else ()):
            groups.setdefault((number, change, is_late), []).append(names[tensor])
    return [
        change._asdict() | {"after_clipping": is_late, "parameters": parameters}
        for (_, change, is_late), parameters in groups.items()
    ]


class StepWriter:
    def __init__(
        self, model: torch.nn.Module, trained: Mapping[str, torch.Tensor], options: Options
    ) -> None:
        self.trace: TraceWriter | None = None
        self._model, self._trained, self._options = model, trained, options
        self._names = {parameter: name for name, parameter in trained.items()}
        self._frozen = {
            name: each
            for name, each in model.named_parameters()
            if each not in self._names and each.is_floating_point()
        }
        self._oracle: StepOracle | None = None
        self._updates: dict[str, int] = {}
        self._stepped: set[str] = set()
        self._with_hidden_moments: set[str] = set()
        self._last_notices: list[str] = []
        self._has_a_loss = False  # that a logged one can be compared with
        self._warnings = StepWarnings(model, trained)
        self._kept_state = KeptState()
        self._working = torch.float32
        self._steps = 0
        self._for_case: tuple[Step, Sequence[Share]] | None = None

    @property
    def refusal(self) -> str:
        return "" if self._oracle is None else self._oracle.refusal

    def write(self, step: Step, shares: Sequence[Share], samples: Sequence[RankSample]) -> None:
        against = self._options.against
        objective = Objective("") if against else self._objective_of(step, shares)
        self._note_precision(step, shares)
        if not against:
            self._withdraw_guesses(step)
        updated = {name: step.updated.get(each, each) for name, each in self._trained.items()}
        weights = {
            name: step.updates[each].weights if each in step.updates else updated[name]
            for name, each in self._trained.items()
        }
        micro_batches = max(each.micro_batches for each in shares)
        pieces = objective.pieces or objective.declared
        observed: dict[str, Any] = {
            "notices": [
                *objective.notices,
            ],
            "warnings": self._warnings.of(step, shares, objective),
            "stale": step.stale,
            "clipped_midway": step.clipped_midway,
            "packed": objective.is_packed,
            "backward_site": step.backwards[-1].line if step.backwards else "",
            "update_site": step.update_line,
            "update_undecided": step.update_obstacle or None,
            "update_factors": sorted(step.update_factors),
            "unstepped": [name for name, each in self._trained.items() if each not in step.updates],
        }
        if step.layout:
            observed["layout"] = step.layout
        fields: dict[str, Any] = {
            "lr": next(iter(step.updates.values())).settings["lr"],
            "documents": [each.document() for each in pieces],
            "ranks": len(shares),
            "micro_batches": micro_batches or None,
            "skipped": step.skipped,
            "loss_scale": step.loss_scale,
            "observed": observed,
        }
        tensors: dict[str, dict[str, torch.Tensor]] = {}
        if losses := [each.loss for each in shares if each.loss is not None]:
            fields["loss"] = sum(losses) / len(shares)
        if self.trace is None:
            architecture = Architecture()
            if not against and step.sample is None:
                self._oracle = StepOracle(self._model, self._trained, self._options, objective)
                architecture = self._oracle.architecture
            self.trace = self._start_trace(step, objective, architecture)
            first = state_before_passes(shares[0]) if against == "base" else {}
            if self._options.handover is not None:
                keep_first_buffers(self._model, first, self._options.handover)
            if architecture.config or against:
                weights |= {name: first.get(name, each) for name, each in self._frozen.items()}
        if self._steps == 0 or not against:
            new = {
                each: one
                for each, one in step.updates.items()
                if self._names[each] not in self._stepped
            }
            self._add_slots(
                tensors, "_before", {each: one.slots_before for each, one in new.items()}
            )
            self._stepped |= {self._names[each] for each in new}
        fields["groups"] = self._groups(step)
        if not step.skipped:
            fields["gradient"] = self._add_gradients(step, tensors, observed)
        if against:
            observed |= handover.evidence_of(step, shares, self._trained)
            if against == "resume":
                observed["state"] = self._kept_state.after_step(self._trained)
            elif self._options.handover is not None:
                keep_buffers(self._model, self._options.handover, self._steps)
        elif step.sample is not None and not step.skipped:
            evidence, sketches = sum_evidence(
                step, shares, samples, objective, self._trained, self._options
            )
            observed |= evidence
            tensors |= sketches
        elif self._oracle is not None and not step.skipped:
            evidence, fields["plain_runs"] = self._oracle.evidence(
                step, shares, objective, self._working
            )
            observed |= evidence | {"notices": observed["notices"] + evidence["notices"]}
        if not step.skipped and step.heard is not None:
            self._add_taps(step, samples, objective, tensors, observed)
            observed["laws"] = list(map(asdict, self._laws_of(step, shares, observed["notices"])))
        self._add_slots(tensors, "", {each: one.slots_after for each, one in step.updates.items()})
        self._add_slots(tensors, "", {each: one.replays for each, one in step.updates.items()})
        tensors["working"] = {self._names[each]: one for each, one in step.working.items()}
        self._last_notices = observed["notices"]
        self._steps += 1
        self._for_case = None if self._options.material is None else (step, shares)
        self.trace.add_step(weights=weights, updated=updated, tensors=tensors, **fields)

    def _laws_of(self, step: Step, shares: Sequence[Share], notices: list[str]) -> list[Law]:
        assert step.heard is not None
        backwards = [backward for each in shares for backward in each.backwards]
        laws = [*(law for each in backwards for law in each.laws), *step.heard.laws]
        uses, sampled = [use for each in backwards for use in each.uses], step.sample is not None
        if laws or step.obstacle or (sampled and "FSDP2" in step.layout.get("ways", ())):
            return laws
        try:
            with ExitStack() if sampled else weights_as_before(step):
                return leaks(self._model, uses, self._steps, sampled)
        except Exception as error:  # the user's code may raise anything
            notices.append(f"no leak of later tokens could be looked for ({cause_of(error)})")
            return []

    def _add_taps(
        self,
        step: Step,
        samples: Sequence[RankSample],
        objective: Objective,
        tensors: dict[str, dict[str, torch.Tensor]],
        observed: dict[str, Any],
    ) -> None:
        options, working = self._options, self._working
        if step.sample is not None:
            findings = sampled_findings(step, samples, objective, working)
        elif self._oracle is not None:
            findings = self._oracle.findings(step, working)
            if findings.undecided and not observed.get("undecided"):
                observed["undecided"] = findings.undecided
        else:
            assert step.heard is not None
            with alone():
                findings = findings_of(step.heard, None, working, by_base=True)
            if options.handover is not None:
                handover.keep_taps(step, working, options.handover, self._steps)
        modules = {models.plain_name(path): each for path, each in self._model.named_modules()}
        for each in (one for one in findings.measures if one.error and one.module in modules):
            each.site = each.site or definition_of(modules[each.module or ""])
        observed["modules"], tensors["tokens"] = as_evidence(findings.measures)
        observed["notices"] += dict.fromkeys(findings.notices)

    def store_run(self, number: int) -> None:
        """That plain run of the last step, which the judge has asked for."""
        assert self.trace is not None and self._oracle is not None and self._oracle.further_run
        self.trace.add_plain_run(number, self._oracle.further_run(number))

    def save_material(self, folder: Path, copies: Mapping[Optimizer, Optimizer | None]) -> None:
        """`copies` are of optimizers, from before the last step's update."""
        if self._for_case is not None:
            reference = self._options.reference
            save_step(folder, *self._for_case, self._model, self._names, copies, reference)

    def forget_step(self) -> None:
        self._for_case = None
        if self._oracle is not None:
            self._oracle.further_run = None

    def add_notice(self, notice: str) -> None:
        assert self.trace is not None
        self.trace.amend_last_step(observed={"notices": [*self._last_notices, notice]})

    def add_log(self, logs: Mapping[str, Any]) -> None:
        """What a Trainer logged of the last step."""
        assert self.trace is not None
        if (loss := logs.get("loss")) is not None and (self._has_a_loss or self._options.against):
            rounding = 5e-5 if round(loss, 4) == loss else 0  # as transformers 4 logs it
            self.trace.amend_last_step(observed={"loss": loss, "loss_rounding": rounding})
        if (norm := logs.get("grad_norm")) is not None and not self._warnings.left_out:
            self.trace.amend_last_step(grad_norm=float(norm))

    def _objective_of(self, step: Step, shares: Sequence[Share]) -> Objective:
        options = self._options
        hints = Hints(
            self._model,
            options.weighting,
            names_variables=bool(options.loss_variables),
            given=[piece for each in shares for piece in each.given],
            targets=[targets for each in shares for targets in each.targets],
            has_loss=options.loss is not None,
            has_logits=options.logits is not None,
            accept=options.accept,
        )
        objective = objective_of([each.backwards for each in shares], step.loss_scale, hints)
        self._has_a_loss = objective.loss is not None or (
            options.loss is not None and bool(objective.pieces)
        )
        return objective

    def _note_precision(self, step: Step, shares: Sequence[Share]) -> None:
        backwards = [backward for each in shares for backward in each.backwards]
        dtypes = [each.product_dtype for each in backwards]
        dtypes += [use.autocast for each in backwards for use in each.uses]
        dtypes += [each.dtype for each in self._model.parameters() if each.dim() > 1]
        dtypes += [step.compute_format, step.reduce_format]
        layers = quantized.operands_by_path(self._model).values()
        dtypes += [torch.bfloat16 if each.in_8_bits else each.forward for each in layers]
        self._working = next((each for each in dtypes if each in models.NARROW), self._working)

    def _start_trace(
        self, step: Step, objective: Objective, architecture: Architecture
    ) -> TraceWriter:
        options, config, confirmed = self._options, architecture.config, architecture.confirmed
        self._updates = {
            self._names[each]: found.updates_before for each, found in step.updates.items()
        }
        known = [
            each.settings for each in step.updates.values() if each.settings["name"] != "other"
        ]
        header_keys = ("name", "variant", "lr", "betas", "eps", "weight_decay", "clip_norm")
        precision = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(
            self._working, "tf32" if uses_tf32(self._model) else "fp32"
        )
        stepped = (
            " and ".join(dict.fromkeys(type(each).__name__ for each in step.begun))
            or "updates by hand"
        )
        ways = (f"{way} ({size})" for way, size in step.layout.get("ways", {}).items())
        setup = [f"{type(self._model).__name__} {precision}", objective.name, stepped, *ways]
        observed: dict[str, Any] = {
            "setup": ", ".join(filter(None, setup)),
            "operators": True,
            "inferred": options.unattended,
            "require": list(options.require),
            "accept": list(options.accept),
            "strict": options.strict,
            "tested": description_of(
                self._model, self._trained, objective.pieces or objective.declared
            ),
        }
        if options.against:
            observed |= handover.header_of(self._model, options)
        return TraceWriter(
            options.folder,
            model=config if confirmed else None,
            maybe_model=None if confirmed else config,
            optimizer={key: known[0][key] for key in header_keys if key in known[0]}
            if known
            else None,
            precision=precision,
            weighting=objective.weighting,
            label_smoothing=objective.form.smoothing,
            z_loss=max(objective.form.z_loss, 0),
            frozen=list(self._frozen) if config is not None or options.against else [],
            first_step=max(options.skip, *self._updates.values()) + 1,
            producer=f"{type(self._model).__name__} with {stepped}, PyTorch {torch.__version__}",
            dataset=options.dataset,
            schedule=options.schedule,
            replace=options.replace,
            observed=observed,
        )

    def _withdraw_guesses(self, step: Step) -> None:
        """Adam's formula cannot go on from earlier moments that a class does not show."""
        for parameter, found in step.updates.items():
            name = self._names[parameter]
            lacks_moments = found.updates_before > 0 and found.slots_before.keys() != {"m", "v"}
            if name not in self._stepped and found.settings.get("guessed") and lacks_moments:
                self._with_hidden_moments.add(name)
            if name in self._with_hidden_moments:
                found.settings = {"name": "other", "lr": found.settings["lr"]}
                found.slots_before, found.slots_after = {}, {}

    def _add_slots(
        self,
        tensors: dict[str, dict[str, torch.Tensor]],
        suffix: str,
        slots: Mapping[torch.Tensor, Mapping[str, torch.Tensor]],
    ) -> None:
        for parameter, own in slots.items():
            for slot, tensor in own.items():
                tensors.setdefault(slot + suffix, {})[self._names[parameter]] = tensor

    def _groups(self, step: Step) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = []
        for parameter, found in step.updates.items():
            name = self._names[parameter]
            # PyTorch's optimizers pass over a tensor without a gradient.
            if found.applied is None and found.settings["name"] != "other":
                continue
            earlier = self._updates.get(name, found.updates_before)
            self._updates[name] = earlier + (not step.skipped)
            settings = found.settings | {"update": earlier + 1}
            if not groups or groups[-1] != settings | {"parameters": groups[-1]["parameters"]}:
                groups.append(settings | {"parameters": []})
            groups[-1]["parameters"].append(name)
        # With no group at all, the judge would expect every tensor to move.
        return groups or [
            {"name": "sgd", "lr": 0, "weight_decay": 0, "parameters": list(self._trained)}
        ]

    def _add_gradients(
        self, step: Step, tensors: dict[str, dict[str, torch.Tensor]], observed: dict[str, Any]
    ) -> dict[str, torch.Tensor]:
        gradient, raw, applied = {}, {}, {}
        for name, each in self._trained.items():
            kept = step.gradient_of(each)
            gradient[name] = step.copies.elements(each, kept)
            raw[name] = step.copies.elements(each, step.raw.get(each, kept))
            found = step.updates.get(each)
            applied[name] = (
                gradient[name] if found is None or found.applied is None else found.applied
            )
        for kind, other in (("raw_grad", raw), ("applied_grad", applied)):
            if not all(each.equal(gradient[name]) for name, each in other.items()):
                tensors[kind] = other
        if step.shards and (tensors.keys() & {"raw_grad", "applied_grad"} or step.clippings):
            tensors["shard"] = {self._names[each]: one for each, one in step.shards.items()}
        observed["changes"] = changes_as_evidence(step, self._names)
        observed["edits"] = max(step.edits - (step.loss_scale != 1), 0)
        observed["clippings"] = [
            {key: value for key, value in each.items() if key != "complete"}
            | {
                "parameters": [
                    self._names[one] for one in each["parameters"] if one in step.updates
                ]
            }
            for each in step.clippings
        ]
        observed["without_gradient"] = [
            self._names[each] for each, found in step.updates.items() if found.applied is None
        ]
        return gradient
