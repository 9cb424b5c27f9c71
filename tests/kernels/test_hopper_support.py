"""A call that cannot have the fast kernel says why, once; an untried Triton gets it checked."""

import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fp8lab import compare, kernels, reference
from fp8lab.kernels.attn import splits
from fp8lab.kernels.hopper import support
from fp8lab.kernels.launching import forget_plans
from fp8lab.kernels.matmul import launch

from ..matmuls import operands

CPU = torch.device("cpu")
WANTED = torch.tensor([1.0, -2.0, torch.nan, torch.inf])


@pytest.fixture(autouse=True)
def _untried_triton(monkeypatch):
    monkeypatch.setattr(support, "RUN_ON_A_GPU", ())
    monkeypatch.setattr(support, "_passed", {})
    support.warn_of_fallback.cache_clear()
    forget_plans()
    yield
    forget_plans()


def warned(run, times=3):
    """The results of each call, and the messages of all."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [run() for _ in range(times)]
    return results, [str(w.message) for w in caught if w.category is kernels.FallbackWarning]


@pytest.mark.parametrize(
    ("major", "release", "obstacle", "words"),
    [
        (9, "3.6", None, None),
        (8, "3.6", None, "need an H100 or H200, and this is a test GPU"),
        (9, "4.0", None, "need Triton 3.6"),
        (9, "3.6", "the head is too wide", "matmul takes a slower path: the head is too wide"),
    ],
)
def test_a_fallback_warns_once_with_its_reason(major, release, obstacle, words, monkeypatch):
    gpu = SimpleNamespace(major=major, name="a test GPU")
    monkeypatch.setattr(support, "properties", lambda _: gpu)
    monkeypatch.setattr(support, "RELEASE", release)
    results, messages = warned(lambda: support.is_supported("matmul", CPU, obstacle))
    assert results == [words is None] * 3
    assert [words in message for message in messages] == [True] * (words is not None)


@pytest.mark.parametrize(
    ("fast", "tolerance", "words"),
    [
        (lambda: WANTED.clone(), 0, None),
        (lambda: WANTED * 1.001, 0.01, None),
        (lambda: WANTED * 1.001, 0, "out differs"),
        (lambda: WANTED * 1.1, 0.01, "out differs"),
        (lambda: WANTED.nan_to_num(0, torch.inf), 0.01, "out differs"),
        (lambda: WANTED.nan_to_num(torch.nan, 0), 0.01, "out differs"),
        (lambda: torch.no_such_function(), 0, "does not build (AttributeError)"),
    ],
)
def test_the_first_use_decides(fast, tolerance, words):
    calls = []

    def run(name, values):
        calls.append(name)
        return {"out": values()}

    kinds = partial(run, "hopper", fast), partial(run, "portable", lambda: WANTED)
    results, messages = warned(
        lambda: support.checked_at_first_use("matmul", CPU, "variant", *kinds, tolerance)
    )
    assert all((x["out"] is WANTED) == (words is not None) for x in results)
    assert calls.count("hopper" if words else "portable") == 1
    assert [words in message for message in messages] == [True] * (words is not None)


def test_nothing_unchecked_enters_a_cuda_graph(monkeypatch):
    monkeypatch.setattr(support, "may_wait", lambda _: False)
    run = partial(support.checked_at_first_use, "matmul", CPU, 0, pytest.fail, dict)
    _, (message,) = warned(run)
    assert "before capturing" in message
    assert not support._passed


@pytest.mark.parametrize("broken", [False, True])
def test_attentions_decode_kernel_is_checked(broken, device, monkeypatch):
    torch.manual_seed(0)
    q = torch.randn(2, 1, 4, 32, device=device).bfloat16()
    k, v = torch.randn(2, 2, 600, 2, 32, device=device).to(torch.float8_e4m3fn)
    monkeypatch.setattr(support, "is_supported", lambda *_: False)
    monkeypatch.setattr(support, "is_simulated", lambda: False)
    if broken:
        monkeypatch.setattr(splits, "launch_splits", lambda _, results, *__: results[0].zero_())
    results, messages = warned(partial(kernels.attention, q, k, v), 2)
    assert len(messages) == broken
    assert list(support._passed.values()) == [not broken]
    for out in results:
        compare(out, reference.attention(q, k, v, recipe="fp8lab")["out"]).check()


@pytest.mark.gpu
@pytest.mark.parametrize("broken", [False, True])
def test_the_matmul_is_checked(broken, rng, monkeypatch):
    a, b = operands(rng, (2, 200, 256), (2, 128, 256), "row", "cuda")
    rows = torch.tensor([200, 70], device="cuda")
    run = partial(kernels.grouped_matmul, a, b, valid_rows=rows, return_amax=True)
    if broken:
        monkeypatch.setattr(launch, "_launch_hopper", lambda *_: None)
    results, messages = warned(run, 4)
    assert len(messages) == broken
    assert list(support._passed.values()) == [not broken]
    expected = reference.grouped_matmul(a, b, valid_rows=rows, return_amax=True)
    for result in results:
        compare(result, expected).check()
