"""Writes a trace from NumPy's, JAX's or PyTorch's arrays (docs/reference/traces.md)."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from .tensor_file import save_arrays

#: Arrays by name, or nested mappings and lists of them, whose keys are joined with dots.
Tree = Any
#: `input_ids`, and `labels` that are aligned with them; -100 is ignored.
Document = Mapping[str, Any]


@dataclass(frozen=True)
class Schedule:
    """What the learning rate should be: transformers' schedule of that name, with warm-up."""

    name: Literal["constant", "linear", "cosine"]
    lr: float
    steps: int
    warmup_steps: int = 0


@dataclass(frozen=True)
class PlainRun:
    """A step's loss and gradient, computed plainly. The loss is the sum of its terms."""

    loss_terms: Any
    gradient: Tree


class TraceWriter:
    """A trace in `folder`, which must be new or empty, or with `replace` hold an earlier trace.

    `model` is a config.json of a family that Twinstep knows; for any other, leave it out and give
    each step `plain_runs`. `optimizer` has a scenario's keys; without it no update is judged.
    `maybe_model` is a config.json that the judge uses in place of the plain runs if it knows it.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        model: Mapping[str, Any] | None = None,
        optimizer: Mapping[str, Any] | None = None,
        precision: str = "fp32",
        weighting: Literal["token", "sequence"] = "token",
        frozen: Sequence[str] = (),
        dataset: Iterable[Document] | None = None,
        schedule: Schedule | None = None,
        first_step: int = 1,
        producer: str = "twinstep.TraceWriter",
        replace: bool = False,
        maybe_model: Mapping[str, Any] | None = None,
        label_smoothing: float = 0,
        z_loss: float = 0,
        observed: Mapping[str, Any] | None = None,
    ) -> None:
        self.folder = Path(folder)
        self._next_step = first_step
        self._last_step: dict[str, Any] = {}
        terms = {"label_smoothing": label_smoothing, "z_loss": z_loss}
        header = {
            "format": "twinstep-trace/1",
            "producer": producer,
            "precision": precision,
            "model": dict(model or {"model_type": "other"}),
            "loss": {"weighting": weighting} | {key: each for key, each in terms.items() if each},
            "optimizer": (settings := dict(optimizer or {"name": "other"})),
            "frozen": list(frozen),
            "first_step": first_step,
        }
        if observed is not None:
            header["observed"] = dict(observed)
        if maybe_model is not None:
            header["maybe_model"] = dict(maybe_model)
        if schedule is not None:
            settings.update(
                lr=schedule.lr, schedule=schedule.name, warmup_steps=schedule.warmup_steps
            )
            header["schedule_steps"] = schedule.steps

        for file in replaceable_files(self.folder, replace):
            file.unlink()
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "trace.json").write_text(_to_json(header))
        if dataset is not None:
            with (self.folder / "dataset.jsonl").open("w") as lines:
                lines.writelines(_to_json(_document(each)) + "\n" for each in dataset)

    def add_step(
        self,
        *,
        lr: float,
        updated: Tree,
        weights: Tree = None,
        gradient: Tree = None,
        documents: Iterable[Document] = (),
        loss: float | None = None,
        grad_norm: float | None = None,
        m: Tree = None,
        v: Tree = None,
        m_before: Tree = None,
        v_before: Tree = None,
        plain_runs: Sequence[PlainRun] = (),
        tensors: Mapping[str, Tree] | None = None,
        **fields: Any,
    ) -> None:
        """One optimizer step, from `weights` to `updated`.

        `gradient` is averaged, unscaled and not yet clipped. `plain_runs` are one in fp64, then one
        or more at working precision. `tensors` are other kinds of tensors, such as `v_row`, and
        `fields` other fields of a step, such as `skipped`.
        """
        trees = {"weights": weights, "grad": gradient, "updated": updated, "m": m, "v": v}
        trees |= {"m_before": m_before, "v_before": v_before} | dict(tensors or {})
        arrays = {}
        for number, run in enumerate(plain_runs):
            trees[f"plain{number}_grad"] = run.gradient
            arrays[f"plain{number}_loss_terms"] = run.loss_terms
        for kind, tree in trees.items():
            arrays |= {f"{kind}/{'.'.join(path)}": array for path, array in _leaves(tree)}

        step = {"lr": lr, "loss": loss, "grad_norm": grad_norm, **fields}
        step["documents"] = [_document(each) for each in documents] or None
        stem = self.folder / f"step-{self._next_step:06}"
        # Under other names first, so that a trainer that is stopped leaves whole steps.
        save_arrays(arrays, self.folder / "tensors.partial")
        (self.folder / "step.partial").write_text(_to_json(step))
        (self.folder / "tensors.partial").replace(stem.with_suffix(".safetensors"))
        (self.folder / "step.partial").replace(stem.with_suffix(".json"))
        self._next_step += 1
        self._last_step = step

    def add_plain_run(self, number: int, run: PlainRun) -> None:
        """To the last step, which must have all earlier ones."""
        arrays = {
            f"plain{number}_grad/{'.'.join(path)}": each for path, each in _leaves(run.gradient)
        }
        arrays[f"plain{number}_loss_terms"] = run.loss_terms
        save_arrays(arrays, self.folder / "tensors.partial")
        name = f"step-{self._next_step - 1:06}.plain{number}.safetensors"
        (self.folder / "tensors.partial").replace(self.folder / name)

    def amend_last_step(self, **fields: Any) -> None:
        """For what a trainer reports after its step. A table is merged with the earlier one."""
        for key, value in fields.items():
            earlier = self._last_step.get(key)
            self._last_step[key] = earlier | value if isinstance(earlier, dict) else value
        (self.folder / "step.partial").write_text(_to_json(self._last_step))
        (self.folder / "step.partial").replace(self.folder / f"step-{self._next_step - 1:06}.json")


def replaceable_files(folder: Path, replace: bool) -> list[Path]:
    """The files of an earlier trace there. Raises FileExistsError if they, or others, must stay."""
    if not folder.exists() or not any(folder.iterdir()):
        return []
    if not (folder / "trace.json").exists():
        raise FileExistsError(f"{folder} holds files and no trace; name a new or empty folder")
    if not replace:
        raise FileExistsError(f"{folder} holds a trace; name another folder, or pass replace=True")
    number = "[0-9]" * 6
    patterns = [f"step-{number}*.json", f"step-{number}*.safetensors", "dataset.jsonl"]
    return [file for pattern in patterns for file in folder.glob(pattern)]


def _leaves(tree: Tree, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(tree, Mapping | list | tuple):
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _leaves(branch, (*path, str(key)))
    elif tree is not None:
        yield path, tree


def _document(record: Document) -> dict[str, Any]:
    if "input_ids" not in record:
        raise ValueError(f"a document needs input_ids, and this one has {', '.join(record)}")
    fields = {key: record[key] for key in ("input_ids", "labels") if key in record}
    if "attention_mask" in record:  # a data set may be stored padded
        kept = [bool(each) for each in record["attention_mask"]]
        for key, values in fields.items():
            fields[key] = [value for value, keep in zip(values, kept, strict=True) if keep]
    return fields


def _to_json(value: Any) -> str:
    return json.dumps(value, default=lambda array: array.tolist())
