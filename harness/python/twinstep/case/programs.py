"""The functions whose text goes into a case's repro.py. They may use only these imports."""

import ast
import contextlib
import io
import sys
import types
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

Case = types.SimpleNamespace


def load(code: Case) -> tuple[object, list[tuple[object, str, object]]]:
    """Runs the script's imports, definitions and constants, and none of its training."""
    sys.path += code.path
    script = sys.modules["checked_script"] = types.ModuleType("checked_script")
    variables = torch.load(io.BytesIO(code.variables), weights_only=False)
    tree = ast.parse(Path(code.script).read_bytes() if code.script else "")
    definitions = (ast.FunctionDef, ast.ClassDef)
    nested = [e for e in ast.walk(tree) if isinstance(e, definitions) and e.name in code.nested]
    for node in [*tree.body, *nested]:
        is_constant = isinstance(getattr(node, "value", None), ast.Constant)
        if is_constant or isinstance(node, (ast.Import, ast.ImportFrom, *definitions)):
            vars(script).update(variables)
            with contextlib.suppress(ImportError, NameError):
                exec(compile(ast.Module([node], []), code.script, "exec"), vars(script))
    vars(script).update(variables)
    subject, patches = torch.load(io.BytesIO(code.subject), weights_only=False)
    return subject, patches


def results(module: torch.nn.Module, case: Case) -> dict[str, torch.Tensor]:
    """Its outputs; and the gradients of its inputs and weights, for a fixed one of each output."""
    args, kwargs = tree_map_only(torch.Tensor, lambda each: each.detach().clone(), case.inputs)
    floats = [
        e for e in tree_leaves((args, kwargs)) if torch.is_tensor(e) and e.dtype.is_floating_point
    ]
    inputs = {
        f"gradient of input {i}": each for i, each in enumerate(floats) if i not in case.masks
    }
    inputs |= {f"gradient of {name}": e for name, e in module.named_parameters() if e.requires_grad}
    torch.manual_seed(0)
    with torch.autocast(case.device, case.autocast, enabled=case.autocast is not None):
        copies = {id(each): each.requires_grad_().clone() for each in inputs.values()}
        args, kwargs = tree_map_only(torch.Tensor, lambda e: copies.get(id(e), e), (args, kwargs))
        outputs = [e for e in tree_leaves(module(*args, **kwargs)) if getattr(e, "grad_fn", None)]
    given = [torch.arange(1, each.numel() + 1).sin().view_as(each).to(each) for each in outputs]
    gradients = torch.autograd.grad(outputs, [*inputs.values()], given, materialize_grads=True)
    found = {f"output {i}": each.detach() for i, each in enumerate(outputs)}
    return found | dict(zip(inputs, gradients, strict=True))


def against_plain(module: torch.nn.Module, case: Case) -> tuple[torch.Tensor, torch.Tensor]:
    """Expected: what the plain module gave for these inputs, in fp64."""
    return case.expected, results(module, case)[case.result]


def against_finite(module: torch.nn.Module, case: Case) -> tuple[torch.Tensor, torch.Tensor]:
    """The number of values that are not finite, where all inputs are."""
    return torch.zeros(1), (~results(module, case)[case.result].isfinite()).sum().view(1)


def against_causal(module: torch.nn.Module, case: Case) -> tuple[torch.Tensor, torch.Tensor]:
    """Expected: the first outputs as they are. Actual: those after a later token has changed."""

    def first_outputs(change: float) -> torch.Tensor:
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, case.inputs)
        x = next(each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each))
        x[:, case.position] = x[:, case.position] + change * x[:, case.position].roll(1, -1)
        torch.manual_seed(0)
        with torch.autocast(case.device, case.autocast, enabled=case.autocast is not None):
            return tree_leaves(module(*args, **kwargs))[0][:, : case.position].detach()

    return first_outputs(0), first_outputs(1)


def against_differences(function: object, case: Case) -> tuple[torch.Tensor, torch.Tensor]:
    """Slopes in a few directions. Expected: by differences of forward. Actual: by backward."""

    def total(x: torch.Tensor) -> torch.Tensor:
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, case.inputs)
        args[case.argument] = x.clone()
        torch.manual_seed(0)
        y = tree_leaves(function.apply(*args, **kwargs))[0]  # type: ignore[attr-defined]
        return (y.double() * torch.arange(1, y.numel() + 1).sin().view_as(y).to(y.device)).sum()

    x = case.inputs[0][case.argument].detach().requires_grad_()
    (gradient,) = torch.autograd.grad(total(x), x, materialize_grads=True)
    signs = torch.randn(8, *x.shape, generator=torch.Generator().manual_seed(0)).to(x)
    moves = case.step * signs * x.detach().abs().nan_to_num(0, 0, 0)
    expected = torch.stack([(total(x + move) - total(x - move)).detach() / 2 for move in moves])
    return expected / case.step, (gradient * moves).reshape(8, -1).sum(1) / case.step


def against_update(optimizer: torch.optim.Optimizer, case: Case) -> tuple[torch.Tensor, ...]:
    """What one step adds to some of the weights. Expected: by the formula, or the plain script."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for each, gradient in zip(parameters, case.gradients, strict=True):
        each.grad = gradient
    before = parameters[case.tensor].detach().double().clone()
    optimizer.step()
    return case.expected, (parameters[case.tensor].detach() - before).flatten()[case.elements]


def against_recorded(_: None, case: Case) -> tuple[torch.Tensor, torch.Tensor]:
    """Both come from the run. The code that made them cannot be run alone."""
    return case.expected, case.actual


def verdict(expected: torch.Tensor, actual: torch.Tensor, allowed: float) -> int:
    errors = (actual.double().cpu() - expected.cpu()).flatten()
    worst = errors.abs().argsort(descending=True)[:6]
    print("expected", expected.flatten()[worst].tolist())
    print("actual  ", actual.flatten()[worst].tolist())
    print(f"error {errors.norm():.3g}, allowed {allowed:.3g}")
    return 0 if errors.norm() <= allowed else 1
