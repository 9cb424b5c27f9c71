"""Rewrite a kernel's source, so that each construct in it calls the method of `Language` that
gives it the meaning that it has in Triton's compiler."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import cache
from types import CodeType, ModuleType
from typing import Any

_LANGUAGE = "__language__"
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift",
    ast.RShift: "rshift", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
    ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Not: "not",
}  # fmt: skip


def as_python(function: Any, language: Any) -> Callable[..., Any]:
    """`function`, rewritten, in a copy of its globals: the user's module is left untouched."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
    scope[_LANGUAGE] = language
    made: dict[str, Any] = {}
    code = function.__code__
    modules = frozenset(x for x in code.co_names if type(scope.get(x)) is ModuleType)
    exec(_compile(function, modules - {*code.co_varnames, *code.co_cellvars}), scope, made)
    (rewritten,) = made.values()
    rewritten.__defaults__ = function.__defaults__
    rewritten.__kwdefaults__ = function.__kwdefaults__
    return rewritten


@cache
def _compile(function: Any, modules: frozenset[str]) -> CodeType:
    """Code that defines the rewritten function at its own lines."""
    lines, first = inspect.getsourcelines(function)
    tree = _Rewriter(modules).visit(ast.parse(textwrap.dedent("".join(lines))))
    tree = ast.increment_lineno(ast.fix_missing_locations(tree), first - 1)
    return compile(tree, inspect.getfile(function), "exec")


def _call(method: str, at: ast.AST, *args: ast.expr | str | bool) -> ast.Call:
    function = ast.Attribute(ast.Name(_LANGUAGE, ast.Load()), method, ast.Load())
    call = ast.Call(function, [x if isinstance(x, ast.expr) else ast.Constant(x) for x in args], [])
    # Python would give a method call the line on which `at` ends.
    ast.copy_location(function, at)
    function.end_lineno, function.end_col_offset = function.lineno, function.col_offset
    return ast.copy_location(call, at)


def _later(value: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), value)


class _Rewriter(ast.NodeTransformer):
    """Each method gets a node whose children are rewritten already."""

    def __init__(self, modules: frozenset[str]) -> None:
        self._modules = modules  # the names of those that the function uses

    def visit(self, node: ast.AST) -> Any:
        rewrite = getattr(self, f"_{type(node).__name__}", None)
        self.generic_visit(node)
        return rewrite(node) if rewrite else node

    def _FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list, node.returns, node.args.defaults = [], None, []
        node.args.kw_defaults = [None] * len(node.args.kwonlyargs)
        return node

    def _arg(self, node: ast.arg) -> ast.AST:
        node.annotation = None
        return node

    def _Assign(self, node: ast.Assign) -> ast.AST:
        node.value = _call("assigned", node, node.value)
        return node

    def _AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if node.value and "constexpr" not in ast.unparse(node.annotation):
            node.value = _call("assigned", node, node.value)
        return node

    def _AugAssign(self, node: ast.AugAssign) -> ast.AST:
        old = ast.Name(ast.unparse(node.target), ast.Load())
        new = self._BinOp(ast.copy_location(ast.BinOp(old, node.op, node.value), node))
        return self._Assign(ast.copy_location(ast.Assign([node.target], new), node))

    def _Return(self, node: ast.Return) -> ast.AST:
        node.value = node.value and _call("returned", node, node.value)
        return node

    def _Assert(self, node: ast.Assert) -> ast.AST:
        return ast.copy_location(ast.Expr(_call("asserted", node, node.test, node.msg or "")), node)

    def _If(self, node: ast.If | ast.While) -> ast.AST:
        node.test = _call("holds", node, node.test)
        return node

    _While = _If

    def _IfExp(self, node: ast.IfExp) -> ast.AST:
        return _call("chosen", node, node.test, _later(node.body), _later(node.orelse))

    def _BoolOp(self, node: ast.BoolOp) -> ast.AST:
        return _call("logical", node, isinstance(node.op, ast.And), *map(_later, node.values))

    def _UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return _call("unary", node, f"__{_OPERATORS[type(node.op)]}__", node.operand)

    def _BinOp(self, node: ast.BinOp) -> ast.Call:
        return _call("binary", node, f"__{_OPERATORS[type(node.op)]}__", node.left, node.right)

    def _Compare(self, node: ast.Compare) -> ast.AST:
        pairs: list[ast.expr] = []
        for left, op, right in zip(
            [node.left, *node.comparators], node.ops, node.comparators, strict=False
        ):
            if type(op) in _OPERATORS:
                pairs.append(_call("binary", node, f"__{_OPERATORS[type(op)]}__", left, right))
            else:  # `is` and `in`
                left, right = (_call("unwrap", node, x) for x in (left, right))
                pairs.append(ast.Compare(left, [op], [right]))
        return pairs[0] if len(pairs) == 1 else _call("logical", node, True, *map(_later, pairs))

    def _Call(self, node: ast.Call) -> ast.AST:
        call = _call("call", node, node.func, *node.args)
        call.keywords = node.keywords
        return call

    def _Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.ctx, ast.Store) or getattr(node.value, "id", "") in self._modules:
            return node
        return _call("attribute", node, node.value, node.attr)

    def _Subscript(self, node: ast.Subscript) -> ast.AST:
        read = isinstance(node.ctx, ast.Load)
        return _call("item", node, node.value, node.slice) if read else node

    def _Slice(self, node: ast.Slice) -> ast.AST:
        bounds = (x or ast.Constant(None) for x in (node.lower, node.upper, node.step))
        return _call("slice", node, *bounds)

    def _List(self, node: ast.List) -> ast.AST:
        return ast.copy_location(ast.Tuple(node.elts, node.ctx), node)
