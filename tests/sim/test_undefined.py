"""What is undefined on a GPU warns with its line, and what Triton rejects is an error."""

import inspect
import warnings

import pytest
import torch
import triton
import triton.language as tl

from fp8lab import simulate
from fp8lab.sim import SimulationError, SimulationWarning


@triton.jit
def kernel(p, n, CASE: tl.constexpr):
    at = tl.arange(0, 4)
    x = tl.load(p + at)
    if CASE == "out of range to int32":
        x = (x * 1e10 * n).to(tl.int32)
    elif CASE == "divided by zero":
        x = at % (1 - n)
    elif CASE == "a shift of int32":
        x = at << 32 * n
    elif CASE == "indices outside":
        x = tl.gather(x, at + n, 0)
    elif CASE == "tl.assume is false":
        tl.assume(n == 0)
    elif CASE == "step is -1":
        for _ in range(3, 0, 1 - 2 * n):
            x += 1
    elif CASE == "fails .too large":
        tl.device_assert(at + n < 4, "too large")
    elif CASE == "an assertion fails":
        assert n == 0
    elif CASE == "turns Inf and NaN into numbers":
        x = tl.full([4], 0x7B + n, tl.uint8).to(tl.float8e5, bitcast=True).to(tl.bfloat16)
    elif CASE == "six decimals":
        x = x.to(tl.bfloat16) * 1e-8
    elif CASE == "does not accept this use of exp":
        x = tl.exp(x.to(tl.bfloat16))
    elif CASE == "must be a scalar":
        x = x if x > 0 else -x
    elif CASE == "static assertion fails. four":
        tl.static_assert(x.numel == 8, "four")
    elif CASE == "not all multiples of its 4 bytes":
        x = tl.load((p.to(tl.pointer_type(tl.int8)) + 2).to(p.dtype))
    elif CASE == "overflow":
        x = (at + n) * 2**30
    tl.store(p + at, x)


def run(case, n=1, **options):
    x = torch.arange(4.0)
    with simulate():
        kernel[1,](x, n, case, **options)
    return x


def line_of(case):
    lines, first = inspect.getsourcelines(kernel.fn)
    return first + 1 + next(i for i, line in enumerate(lines) if f'== "{case}"' in line)


@pytest.mark.parametrize(
    "case",
    [
        "out of range to int32", "divided by zero", "a shift of int32", "indices outside",
        "tl.assume is false", "step is -1", "fails .too large", "an assertion fails",
        "turns Inf and NaN into numbers",
    ],
)  # fmt: skip
def test_it_warns_at_the_line_and_only_for_such_values(case):
    with pytest.warns(SimulationWarning, match=case) as caught:
        run(case)
    assert [(x.filename, x.lineno) for x in caught] == [(__file__, line_of(case))]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run(case, n=0)


def test_a_small_bf16_constant_is_lost_as_in_the_compiled_kernel():
    with pytest.warns(SimulationWarning, match="1e-08 becomes 0"):
        assert not run("six decimals").any()


@pytest.mark.parametrize("case", ["fails .too large", "an assertion fails", "overflow"])
def test_assertions_are_errors_when_debugging(case):
    with pytest.raises(SimulationError, match=f":{line_of(case)}, program .*{case}"):
        run(case, debug=True)


@pytest.mark.parametrize(
    "case",
    [
        "does not accept this use of exp", "must be a scalar", "static assertion fails. four",
        "not all multiples of its 4 bytes",
    ],
)  # fmt: skip
def test_errors_name_the_line(case):
    with pytest.raises(SimulationError, match=case) as caught:
        run(case)
    assert f"{__file__}:{line_of(case)}" in str(caught.value)
