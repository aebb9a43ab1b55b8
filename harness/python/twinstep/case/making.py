"""Chooses the case that shows a failure best, and writes it. It runs in a process of its own."""

import inspect
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from ..capture.optimizer_copies import parameters_of
from ..support import models
from . import programs
from .failure import Draft, Failure, allowance, distance
from .modules import module_cases
from .pickling import pickled
from .programs import Case
from .shrinking import Inputs, shrunk

_STEPS = {torch.float64: 2**-12, torch.float32: 2**-8}  # relative, of a finite difference
_SHOWS_IT = "error "  # begins the last line of a case that has run to its end


def _by_differences(failure: Failure, function: object, case: Case, inputs: Inputs) -> Case | None:
    case = Case(**vars(case) | {"inputs": inputs})
    expected, actual = programs.against_differences(function, case)
    finer, _ = programs.against_differences(function, Case(**vars(case) | {"step": case.step / 2}))
    case.allowed = allowance(failure, expected, distance(finer, expected))
    return case if distance(actual, expected) > 2 * case.allowed else None


def _function_cases(failure: Failure, folder: Path) -> Iterator[Draft]:
    for file in (
        sorted(folder.glob("function-*.pt"))
        if failure.direction == "backward" or failure.cause == "wrong-derivative"
        else ()
    ):
        for dtype, step in _STEPS.items():
            with suppress(Exception):  # the user's code may raise anything
                saved = torch.load(file, weights_only=False)
                function, _ = programs.load(saved.code)
                placed = partial(_placed, saved.device, dtype)
                inputs = tree_map_only(torch.Tensor, placed, saved.inputs)
                for argument in saved.tracked:
                    fail = partial(
                        _by_differences, failure, function, Case(argument=argument, step=step)
                    )
                    if (case := shrunk(inputs, fail)) is not None:
                        yield Draft(programs.against_differences, saved.code, case)
                break


def _placed(device: torch.device, dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(device, dtype if tensor.is_floating_point() else None)


def _update_cases(failure: Failure, folder: Path) -> Iterator[Draft]:
    """With that tensor alone, or else with all. The optimizer must do what it did in the run."""
    shown = failure.excerpt
    if shown is None or shown.stage != "update":
        return
    for file, is_alone in (
        (e, alone) for e in folder.glob("optimizer-*.pt") for alone in (True, False)
    ):
        with suppress(Exception):  # the user's code may raise anything
            saved = torch.load(file, weights_only=False)
            optimizer, _ = programs.load(saved.code)
            index = saved.names.index(shown.tensor)
            case = Case(gradients=saved.gradients, tensor=index, elements=shown.elements)
            if is_alone:
                _keep_only(optimizer, parameters_of(optimizer)[index])
                case.gradients, case.tensor = [saved.gradients[index]], 0
            code = pickled(optimizer, [], like=saved.code)
            error = distance(shown.actual, shown.expected)
            case.expected, case.allowed = shown.expected, error / 8
            _, actual = programs.against_update(optimizer, Case(**models.copied(vars(case))))
            if distance(actual.cpu(), shown.actual) < case.allowed:
                yield Draft(programs.against_update, code, case)


def _keep_only(optimizer: torch.optim.Optimizer, tensor: torch.Tensor) -> None:
    for group in optimizer.param_groups:
        group["params"] = [each for each in group["params"] if each is tensor]
    for each in set(optimizer.state) - {tensor}:
        del optimizer.state[each]


def _recorded_cases(failure: Failure) -> Iterator[Draft]:
    if (shown := failure.excerpt) is not None:
        allowed = min(failure.allowed / failure.error, 0.5) * distance(shown.actual, shown.expected)
        case = Case(expected=shown.expected, actual=shown.actual, allowed=allowed)
        yield Draft(programs.against_recorded, None, case)


def _text_of(failure: Failure, draft: Draft) -> str:
    calls_results = "results(" in inspect.getsource(draft.program)
    functions = [programs.load] * (draft.code is not None) + [programs.results] * calls_results
    sources = map(inspect.getsource, [*functions, draft.program, programs.verdict])
    loading = ["subject, patches = load(case.code)", "for each in patches:", "    setattr(*each)"]
    main = [
        'case = torch.load(Path(__file__).with_name("case.pt"), weights_only=False)',
        *(loading if draft.code is not None else ["subject = None"]),
        f"sys.exit(verdict(*{draft.program.__name__}(subject, case), case.allowed))",
    ]
    source = inspect.getsource(programs)
    head = source[source.index("import ast") : source.index("\n\n\ndef ")]
    lines = [*failure.description.splitlines(), "", "It exits 1 while that is so."]
    lines.append("case.pt holds data and weights of the run. It is a pickle, and so may run code.")
    comment = "".join(f"# {each}".rstrip() + "\n" for each in lines)
    text = "\n\n".join([f"{comment}\n{head}\n", *sources, "\n".join(main) + "\n"])
    return text.replace("  # type: ignore[attr-defined]", "")


def _shows_the_fault(failure: Failure, draft: Draft, folder: Path) -> bool:
    folder.mkdir(exist_ok=True)
    torch.save(Case(**vars(draft.case), code=draft.code), folder / "case.pt")
    (folder / "repro.py").write_text(_text_of(failure, draft))
    command = [sys.executable, "-B", str(folder / "repro.py")]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return done.returncode == 1 and done.stdout.strip().rpartition("\n")[2].startswith(_SHOWS_IT)


def main(material: str, scratch: str) -> None:
    """Leaves `note.txt` in `scratch`, and the folder `case` if there is one."""
    failure, folder, draft_folder = (
        Failure.read(Path(scratch, "failure.json")),
        Path(material),
        Path(scratch, "draft"),
    )
    drafts = chain(
        module_cases(failure, folder),
        _function_cases(failure, folder),
        _update_cases(failure, folder),
        _recorded_cases(failure),
    )
    draft = next((each for each in drafts if _shows_the_fault(failure, each, draft_folder)), None)
    if draft is None:
        note = "the failure lies in no module, loss or update that can be shown alone"
    else:
        draft_folder.rename(Path(scratch, "case"))
        note = (
            "shows the run's own numbers, since the faulty code cannot be run alone"
            if draft.code is None
            else "runs the faulty code alone; case.pt beside it holds your data and weights"
        )
    Path(scratch, "note.txt").write_text(note)
