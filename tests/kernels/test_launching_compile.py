"""A replay gives the driver the bytes that Triton's own launch would, under each release."""

import gc
import shutil
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_leaves

from fp8lab import kernels
from fp8lab.kernels.launching import forget_plans, launch, planned
from fp8lab.kernels.linear_layer import passes
from fp8lab.kernels.matmul.api import _grouped_matmul, _scaled_matmul
from fp8lab.kernels.matmul.launch import _multiply
from fp8lab.kernels.quantization.api import _quantize
from fp8lab.kernels.replay import Replay
from fp8lab.reference import LINEAR_RECIPES, Quantized

from ..matmuls import operands
from .stub_driver import build, stub_gpu

OPTIONS = {"num_warps": 1, "enable_fp_fusion": False}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if torch.cuda.is_available() or not shutil.which("gcc"):
        pytest.skip("needs gcc, and a process that has not loaded the real driver")
    return build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def gpu(library):
    with stub_gpu(library) as gpu:
        yield gpu


@triton.jit
def _kernel(x, pair, count, factor, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    tl.store(pair[0] + lanes, tl.load(x + lanes * pair[1], lanes < count) * factor)


def step(x, out):
    launch(_kernel, (2, 3), x, (out, x.stride(0)), len(x), factor=0.5, BLOCK=32, **OPTIONS)


def tensors_in(x):
    pairs = ([y.codes, y.descale] if isinstance(y, Quantized) else [y] for y in tree_leaves(x))
    return [y for pair in pairs for y in pair if isinstance(y, torch.Tensor)]


def observed(gpu, function, *arguments):
    """A call's launches and the forms of its results. An address in an argument or a result is
    given by that tensor's number, and any other by the order in which it first appears."""
    gpu.launches.clear()
    results = function(*arguments)
    tensors, others = tensors_in((arguments, results)), {}

    def named(word):
        for number, x in enumerate(tensors):
            storage = x.untyped_storage()
            if storage.data_ptr() <= word < storage.data_ptr() + storage.nbytes():
                return number, word - storage.data_ptr()
        is_address = 1 << 32 < word < 1 << 47 or 1 << 21 < word < 1 << 29
        return ("other", others.setdefault(word, len(others))) if is_address else word

    launches = [x._replace(words=[named(word) for word in x.words]) for x in gpu.launches]
    return launches, [(x.shape, x.stride(), x.dtype, named(x.data_ptr())) for x in tensors]


def assert_replayed(gpu, function, planner, make):
    """`make` gives new arguments of the same kind. `planner` is the planned function inside."""
    for _ in range(2):
        function(*make())
    assert all(isinstance(plan, Replay) for plan in planner.plans.values()), planner.plans.values()
    arguments, gpu.stream = make(), gpu.stream + 1
    replayed = observed(gpu, function, *arguments)
    forget_plans()
    function(*arguments)  # the next call is recorded, so it frees no address to use it again
    assert replayed[0]
    assert replayed == observed(gpu, function, *arguments)


def test_addresses_and_streams_that_come_again_get_their_own_launch(gpu):
    replayed, (x, y, out) = planned(step), torch.ones(3, 32)
    for _ in range(2):
        replayed(x, out)
    for source, gpu.stream in [(x, 1), (y, 1), (x, 2)] * 2:
        assert observed(gpu, replayed, source, out) == observed(gpu, step, source, out)


def test_the_matmul_with_its_descriptors(gpu, rng):
    def make():
        return *operands(rng, (256, 256), (512, 256), "row", "cpu"), torch.ones(512)

    def fused(a, b, bias):
        options = {"activation": "gelu", "out_format": "e4m3", "out_scale": 2.0}
        return kernels.scaled_matmul(a, b, bias=bias, return_amax=True, **options)

    assert_replayed(gpu, fused, _scaled_matmul, make)


def test_sizes_on_the_host_are_checked_at_every_call(gpu, rng):
    a, b = operands(rng, (256, 256), (2, 512, 256), "row", "cpu")
    sizes = torch.tensor([100, 156])
    for _ in range(4):
        kernels.grouped_matmul(a, b, group_sizes=sizes, accumulator="fast")
    assert not any(isinstance(plan, Replay) for plan in _grouped_matmul.plans.values())
    assert [type(plan) for plan in _multiply.plans.values()] == [Replay]
    with pytest.raises(ValueError, match="group_sizes must add up"):
        kernels.grouped_matmul(a, b, group_sizes=sizes.add_(1), accumulator="fast")


@pytest.mark.parametrize("block", [32, None], ids=["one pass", "two passes"])
def test_quantize(block, gpu):
    function = partial(kernels.quantize, format="e4m3", block=block, transposed=True)
    assert_replayed(gpu, function, _quantize, lambda: [torch.ones(64, 128)[:, 32:]])
    for _ in range(3):
        _, swapped = function(torch.ones(64, 128))
    assert replace(swapped).block == (None if block is None else (32, 1))  # which checks its fields


@pytest.mark.long
def test_a_quantize_with_a_seed_and_a_descale_for_the_tensor(gpu):
    def function(x, seed):
        options = {"block": 16, "rule": "nvfp4", "rounding": "stochastic"}
        made = kernels.quantize(x, "e2m1", seed=seed, **options)
        return made, made.tensor_descale

    assert_replayed(gpu, function, _quantize, lambda: [torch.ones(64, 128), torch.tensor(3)])


@pytest.mark.long
@pytest.mark.parametrize("name", ["rowwise", "tensorwise", "blockwise"])
def test_each_pass_of_a_linear_is_one_replay(name, gpu, monkeypatch):
    # A plain call frees x's amaxes before it casts w, and their addresses would come up again.
    held, zeros_like = [], torch.zeros_like
    monkeypatch.setattr(
        torch, "zeros_like", lambda *a, **k: held.append(zeros_like(*a, **k)) or held[-1]
    )
    text, x = LINEAR_RECIPES[name].text, partial(torch.ones, 256, 256, dtype=torch.bfloat16)
    forward, backward = planned(passes._forward), planned(passes._backward)
    options = (text, torch.bfloat16, True, True)
    assert_replayed(gpu, forward, forward, lambda: [x(), x(), x()[0], *options])
    kept = forward(x(), x(), None, *options)[1:]
    options = (text, torch.bfloat16, torch.float32, True, True)
    assert_replayed(gpu, backward, backward, lambda: [x(), kept, None, *options])


def test_views_workspaces_and_results_of_any_form(gpu):
    @planned
    def function(named):
        scratch, cleared, out = torch.empty(40), torch.zeros(33), torch.full((2, 32), 3.0)
        step(named["x"][4:], scratch)
        step(scratch[8:], cleared)
        step(cleared, out[1])
        return {"row": out[1], "bits": out.view(torch.int32)[1:], "given": [named["x"][1:], None]}

    assert_replayed(gpu, function, function, lambda: [{"x": torch.ones(100)[8:]}])
    results = [function({"x": torch.ones(100)[8:]}) for _ in range(3)]
    assert (results[2]["row"] == 3).all()
    (plan,) = function.plans.values()
    assert [x.fill for x in plan.allocations] == [3.0, None, 0]


def test_what_triton_specialises_on_gets_a_plan_of_its_own(gpu):
    function, x, out = planned(step), torch.ones(128), torch.ones(32)
    kinds = [(x[:32], out), (x[1:33], out), (x[:64:2], out), (x[:31], out), (x[:32].half(), out)]
    kinds += [(out, out), (x[:32], x[32:64])]
    wanted = [observed(gpu, step, *arguments) for arguments in kinds]
    for _ in range(3):
        assert [observed(gpu, function, *arguments) for arguments in kinds] == wanted


def test_a_recording_does_not_confuse_arguments_that_share_memory(gpu):
    function, x = planned(step), torch.ones(64)
    assert_replayed(
        gpu, function, function, iter([x.chunk(2), x.chunk(2), [x[:32], x[:32] + 1]]).__next__
    )


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda x: step(x + 1, x), "aten.add"),
        (lambda x: step(x.zero_(), x), "aten.zero_"),
        (lambda x: step(x.view(4, 8).T.reshape(32), x), "aten.clone"),
        (lambda x: step(x, x) if x[0].item() else None, "aten._local_scalar_dense"),
        (partial(step, out=torch.ones(32)), "was not given"),
        (lambda x: _kernel[1,](x, (x, 1), 32, 0.5, 32, **OPTIONS) and None, "without `launch`"),
    ],
)
def test_what_cannot_be_replayed_is_run_every_time(body, reason, gpu):
    function = planned(body)
    for _ in range(4):
        function(torch.ones(32))
    assert len(gpu.launches) == 4
    (plan,) = function.plans.values()
    assert reason in plan


def test_a_plan_keeps_no_tensor_alive(gpu, rng):
    gc.disable()
    try:
        for _ in range(3):
            x = torch.ones(64, 128)
            codes = kernels.quantize(x, "e4m3", block=32).codes
            held = [weakref.ref(y.untyped_storage()) for y in (x, codes)]
            del x, codes
            assert not any(storage() for storage in held)
    finally:
        gc.enable()
