"""Lets code that insists on a dtype run in fp64."""

import ast
import dis
import gc
import linecache
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType

_LIBRARIES = (sys.prefix, sys.base_prefix, f"{Path(__file__).parents[1]}/")


class _WithoutGuards(ast.NodeTransformer):
    """Drops `assert x.dtype == ...`, and `if x.dtype != ...: raise ...`."""

    def __init__(self) -> None:
        self.lines: set[int] = set()

    def _drop(self, node: ast.Assert | ast.If) -> ast.AST:
        if not any(getattr(each, "attr", "") == "dtype" for each in ast.walk(node.test)):
            return self.generic_visit(node)
        self.lines.add(node.lineno)
        return ast.copy_location(ast.Pass(), node)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return self._drop(node)

    def visit_If(self, node: ast.If) -> ast.AST:
        only_raises = not node.orelse and isinstance(node.body[0], ast.Raise)
        return self._drop(node) if only_raises else self.generic_visit(node)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _codes_in(inner)


@cache
def _unguarded(file: str) -> tuple[set[int], dict[tuple[str, int], CodeType]]:
    """The lines of its guards, and its functions without them, by name and first line."""
    transformer = _WithoutGuards()
    tree = transformer.visit(ast.parse("".join(linecache.getlines(file))))
    codes = _codes_in(compile(tree, file, "exec")) if transformer.lines else ()
    return transformer.lines, {(each.co_name, each.co_firstlineno): each for each in codes}


def _may_have_guard(code: CodeType) -> bool:
    """Saves parsing most files. Every second byte of the code is an opcode."""
    return "dtype" in code.co_names and dis.opmap["RAISE_VARARGS"] in code.co_code[::2]


@cache
def _guarded_functions(files: frozenset[str]) -> list[tuple[FunctionType, CodeType]]:
    found = []
    for function in (each for each in gc.get_objects() if type(each) is FunctionType):
        code = function.__code__
        if code.co_filename in files and _may_have_guard(code):
            lines, codes = _unguarded(code.co_filename)
            other = codes.get((code.co_name, code.co_firstlineno))
            has_guard = any(line in lines for _, _, line in code.co_lines())
            if other is not None and has_guard and other.co_freevars == code.co_freevars:
                found.append((function, other))
    return found


def drop_dtype_guards(stack: ExitStack, classes: set[type]) -> None:
    """Until the stack is closed: in the files of those classes, and in all that no installed
    library brought. A function that is already running keeps them."""
    own = {
        getattr(getattr(kind, "forward", None), "__code__", drop_dtype_guards.__code__).co_filename
        for kind in classes
        if not kind.__module__.startswith(("torch.", "transformers."))
    }
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if module)
    own |= {file for file in files if file and not file.startswith(_LIBRARIES)}
    for function, code in _guarded_functions(frozenset(own)):
        stack.callback(setattr, function, "__code__", function.__code__)
        function.__code__ = code
