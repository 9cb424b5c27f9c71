"""Plant faults that move a result by a tenth of FP8's rounding noise."""

import ast
import inspect
import linecache
import re
import textwrap
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
import triton.language as tl

# Rounding to e4m3 moves a value by 2.65% in rms.
SIZE = 0.00265
_TRIAL = 0.25  # a factor large enough that its effect shows above the kernel's rounding
_ARITHMETIC = re.compile(r"tl\.(dot|sum|exp|exp2|sigmoid|sqrt|math)|rsqrt|tanh| [*/] ")


def _scaled(x, where):
    """Also for FP8 and for tensors that autograd follows."""
    factors = torch.ones(x.shape)
    factors[where] += SIZE
    return (x.float() * factors).to(x.dtype)


def wrapped(kernel):
    """The kernel with its first float output too large: everywhere, in one row or in one column."""
    places = {"all": ..., "one row": (..., -1, slice(None)), "one column": (..., 0)}
    for name, where in places.items():

        def faulty(*inputs, where=where):
            result = kernel(*inputs)
            if result is None:
                inputs[0].copy_(_scaled(inputs[0], where))
                return None
            parts = list(result) if isinstance(result, tuple) else [result]
            at = next(i for i, x in enumerate(parts) if x.is_floating_point())
            parts[at] = _scaled(parts[at], where if parts[at].ndim > 1 else ...)
            return tuple(parts) if isinstance(result, tuple) else parts[0]

        yield f"output: {name}", faulty


def launched(run):
    """The jitted functions that `run()` launches, and those that they call."""
    found, launch = {}, triton.JITFunction.run

    def recording(kernel, *args, **kwargs):
        names = [kernel.fn.__globals__.get(name) for name in kernel.fn.__code__.co_names]
        found.update(
            dict.fromkeys(x for x in (kernel, *names) if isinstance(x, triton.JITFunction))
        )
        return launch(kernel, *args, **kwargs)

    with patch.object(triton.JITFunction, "run", recording):
        run()
    return list(found)


def _tree(kernel):
    tree = ast.parse(textwrap.dedent(inspect.getsource(kernel.fn)))
    tree.body[0].decorator_list = []
    return tree


def _assignments(tree):
    return [x for x in ast.walk(tree) if isinstance(x, ast.Assign | ast.AugAssign)]


def arithmetic_lines(kernel):
    """The numbers of its assignments that compute something, with their text."""
    found = enumerate(map(ast.unparse, _assignments(_tree(kernel))))
    return [(number, text) for number, text in found if _ARITHMETIC.search(text)]


@triton.jit
def _off(x, PLANTED: tl.constexpr):
    """It calls plain Python, so it runs in the simulator alone."""
    if PLANTED.applies_to(x):
        x = (x.to(tl.float32) * PLANTED.factor).to(x.dtype)
    return x


@contextmanager
def patched(kernel, number, error):
    """Multiply the value of one assignment by `1 + error`. Yields a list that is not empty once
    that line has given floats."""
    reached = []

    def applies_to(x):
        if not (isinstance(x, tl.tensor) and x.dtype.is_floating()):
            return False
        reached.append(True)
        return True

    tree = _tree(kernel)
    line = _assignments(tree)[number]
    line.value = ast.Call(ast.Name("planted_off"), [line.value, ast.Name("planted_fault")], [])
    source, name = ast.unparse(tree) + "\n", f"<{kernel.fn.__name__}, patched {number}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    planted = SimpleNamespace(factor=1 + error, applies_to=applies_to)
    scope = kernel.fn.__globals__ | {"planted_off": _off, "planted_fault": planted}
    exec(compile(source, name, "exec"), scope)
    with patch.object(kernel, "fn", scope[kernel.fn.__name__]):
        yield reached


def error_for(kernel, number, results):
    """The error on this line that moves the results by SIZE, or None if they hardly depend on it,
    as on a row's maximum or on a scale that is divided out again. `results()` runs the kernel, with
    its real roundings, and gives float tensors."""
    sound, effects = results(), []
    for trial in (_TRIAL, -_TRIAL):
        with patched(kernel, number, trial) as reached:
            moved = results()
        if not reached:
            return None
        effects.append(
            max(float((a - b).norm() / b.norm()) for a, b in zip(moved, sound, strict=True))
        )
    if not all(0.1 < effect < 10 for effect in effects):
        return None
    return _TRIAL * SIZE / (sum(effects) / 2)
