"""Make a kernel's source behave in Python as it does in Triton's compiler."""

from __future__ import annotations

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from functools import cache, partial, reduce
from types import CodeType, FunctionType
from typing import Any

import triton.language as tl


def as_python(function: Any, semantic: Any) -> Callable[..., Any]:
    """`function`, rewritten, in a copy of its globals: the user's module is left untouched."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
    code, names = _compile(function)
    for name in names & scope.keys():
        scope[name] = value = unwrap(scope[name])
        if isinstance(value, FunctionType | type) and value.__module__.startswith("triton."):
            # It was imported by name, so take the patched one from its module.
            scope[name] = getattr(sys.modules[value.__module__], value.__name__, value)
    scope.update(
        __assigned__=partial(_assigned, semantic),
        __counted__=partial(_counted, semantic),
        __logical__=_logical,
        __negated__=lambda x: x.__not__() if isinstance(x, tl.tensor) else not x,
        __value__=lambda x: getattr(x, "value", x),
    )
    scope.setdefault("min", partial(_extreme, min, "minimum"))
    scope.setdefault("max", partial(_extreme, max, "maximum"))
    made: dict[str, Any] = {}
    exec(code, scope, made)
    (rewritten,) = made.values()
    rewritten.__defaults__ = tuple(map(unwrap, function.__defaults__ or ()))
    rewritten.__kwdefaults__ = function.__kwdefaults__
    return rewritten


def unwrap(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


@cache
def _compile(function: Any) -> tuple[CodeType, frozenset[str]]:
    """Code that defines the rewritten function at its own lines, and the names that it uses."""
    lines, first = inspect.getsourcelines(function)
    tree = ast.parse(textwrap.dedent("".join(lines)))
    names = frozenset(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    tree = ast.fix_missing_locations(_Rewriter().visit(tree))
    return compile(ast.increment_lineno(tree, first - 1), inspect.getfile(function), "exec"), names


def _call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])


class _Rewriter(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list, node.returns, node.args.defaults = [], None, []
        node.args.kw_defaults = [None] * len(node.args.kwonlyargs)
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.annotation = None
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        node.value = _call("__assigned__", node.value)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        callee = ast.unparse(node.iter.func) if isinstance(node.iter, ast.Call) else ""
        if callee.rpartition(".")[2] == "range":
            node.iter = _call("__counted__", node.iter)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(nothing, value) for value in node.values]
        return _call("__logical__", ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("__negated__", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        read = node.attr == "value" and isinstance(node.ctx, ast.Load)
        return _call("__value__", node.value) if read else node  # constexprs arrive unwrapped


def _assigned(semantic: Any, value: Any) -> Any:
    """An assignment turns a number into a scalar tensor, which has a width and can overflow."""
    value = unwrap(value)
    if type(value) is tuple:
        return tuple(_assigned(semantic, item) for item in value)
    return semantic.to_tensor(value) if isinstance(value, bool | int | float) else value


def _counted(semantic: Any, steps: range) -> Iterator[Any]:
    """A loop's counter is a scalar tensor too."""
    wide = max(abs(steps.start), abs(steps.stop)) >= 2**31
    return (semantic.scalar_constant(i, tl.int64 if wide else tl.int32) for i in steps)


def _logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """`and` and `or` go element by element on tensors, and stop early only at a constant."""
    tensors = []
    for operand in operands:
        value = unwrap(operand())
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    combine = tl.tensor.logical_and if is_and else tl.tensor.logical_or
    return reduce(combine, tensors) if tensors else value


def _extreme(builtin: Callable[..., Any], name: str, *values: Any) -> Any:
    """Python's `min` or `max`, which goes element by element on tensors."""
    if not any(isinstance(value, tl.tensor) for value in values):
        return builtin(*values)
    return reduce(getattr(tl, name), values)
