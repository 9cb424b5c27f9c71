import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

from fp8lab import simulate
from fp8lab.reference.numerics import working
from fp8lab.sim import SimulationError

from .test_context import attributes


@triton.jit
def _on_hopper(x):
    tl.store(x, 1 if tl.target_info.cuda_capability_geq(9, 0) else -1)


def wrapper(x):
    assert x.is_cuda
    with torch.cuda.device(x.device):
        _on_hopper[(1,)](x)
    torch.cuda.synchronize(x.device)
    return (
        torch.cuda.get_device_capability(x.device),
        torch.cuda.get_device_properties(x.device).multi_processor_count,
        triton.runtime.driver.active.get_current_target().arch,
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU answers for itself")
def test_a_wrappers_questions_are_answered_only_inside_the_block():
    x, before = torch.zeros(1), torch.cuda.get_device_capability
    with simulate():
        assert wrapper(x) == ((9, 0), 132, 90)
        assert not torch.cuda.is_available()
    assert x.item() == 1
    assert not x.is_cuda
    assert torch.cuda.get_device_capability is before


def test_blocks_in_two_threads_may_end_in_any_order():
    before, entered, left = triton.JITFunction.run, threading.Event(), threading.Event()

    def other():
        with simulate():
            entered.set()
            left.wait()

    thread = threading.Thread(target=other)
    with simulate():
        thread.start()
        entered.wait()
    left.set()
    thread.join()
    assert triton.JITFunction.run is before


def test_launches_in_two_threads_overlap_each_with_its_own_model():
    both = threading.Barrier(2, timeout=60)

    @triton.constexpr_function
    def meet():
        return both.wait()

    @triton.jit
    def kernel(x):
        meet()
        tl.store(x, 1 if tl.target_info.cuda_capability_geq(9, 0) else -1)
        meet()

    def launch(model):
        x = torch.zeros(1)
        with simulate(model):
            kernel[(1,)](x)
        return x.item()

    before = attributes()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(launch, ["ada", "hopper"])) == [-1, 1]
    assert attributes() == before


def test_a_program_that_waits_for_another_is_an_error_and_does_not_hang():
    @triton.jit
    def waiting(flag):
        while tl.atomic_cas(flag, 1, 1) == 0:
            pass

    with simulate(), pytest.raises(SimulationError, match="waiting for another program"):
        waiting[(2,)](torch.zeros(1, dtype=torch.int32))


def test_a_long_launch_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(working, "_SECONDS_BETWEEN_PROGRESS", 0)
    with simulate():
        _on_hopper[(3,)](torch.zeros(1))
    assert "simulating _on_hopper: 2 of 3 programs" in capsys.readouterr().err


@triton.jit
def _values(x, out, CASE: tl.constexpr):
    at = tl.arange(0, 4)
    y = tl.load(x + at)
    if CASE == "not":
        y = tl.where(not (at >= 2), y, 0.0)
    elif CASE == "cumsum":
        y = tl.cumsum(y, 0, dtype=tl.bfloat16)
    elif CASE == "atomic":
        tl.atomic_add(x + at // 2, y)
        y = tl.load(x + at)
    elif CASE == "padding":
        y = tl.make_tensor_descriptor(x, [2], [1], [8], "nan").load([0]).reshape(4, 2).sum(1)
    else:
        y = (y.to(tl.float32) * 100).to(tl.int8)
    tl.store(out + at, y)


@pytest.mark.parametrize(
    ("case", "right"),
    [
        ("not", [1, -2, 0, 0]),
        ("cumsum", [1, -1, 2, -2]),
        ("atomic", [0, -3, 3, -4]),
        ("padding", [-1, *[torch.nan] * 3]),
    ],
)
def test_bf16_values(case, right):
    out = torch.zeros(4)
    with simulate():
        _values[(1,)](torch.tensor([1.0, -2, 3, -4]).bfloat16(), out, case)
    assert out.tolist() == pytest.approx(right, nan_ok=True)


def test_a_cast_to_int8_out_of_range_warns():
    with simulate(), pytest.warns(UserWarning, match="out of range to int8"):
        _values[(1,)](torch.tensor([1.0, -2, 3, -4]), torch.zeros(4), "int8")
