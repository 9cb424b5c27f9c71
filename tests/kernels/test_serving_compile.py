"""What the split-KV kernel and the kernels with a mask compile to, and that their calls replay."""

import re
from functools import partial

import pytest
import torch

from fp8lab import kernels
from fp8lab.kernels.hopper import support
from fp8lab.kernels.replay import Replay
from fp8lab.reference import Quantized

from .offline import compiling_for, idle_barriers, matrix_instructions, ptxas_report
from .test_attention_hopper_compile import machine_code, slow
from .test_launching_compile import gpu, library, observed  # noqa: F401

_SHARED_BYTES = 227 * 1024
SPILLS = pytest.mark.xfail(reason="MLA on an FP8 cache spills 48 bytes")


def paged_inputs(tokens, heads, kv_heads, dim, block):
    """Of 8 requests. `block` is that of an FP8 cache, or "float"."""
    cache = torch.zeros(4, 16, kv_heads, dim, dtype=torch.bfloat16)
    if block != "float":
        descale = torch.ones((4, 16, kv_heads, 1) if block else ())
        cache = Quantized(cache.to(torch.float8_e4m3fn), descale, "e4m3", block)
    q, table = torch.zeros(8, tokens, heads, dim).bfloat16(), torch.zeros(8, 512, dtype=torch.int32)
    return q, cache, None, table, torch.ones(8, dtype=torch.int32)


def compile_paged(target, *sizes, **options):
    q, k, _, *tables = paged_inputs(*sizes)
    v = None if "v_dim" in options else paged_inputs(*sizes)[1]
    with compiling_for(target, hopper_processors=132) as compiled:
        kernels.paged_attention(q, k, v, *tables, **options)
    return compiled


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1, 32, 8, 128, None), {}),
        slow((1, 32, 8, 128, "float"), {"window": (4095, 0)}),
        slow((1, 64, 8, 64, -1), {"softcap": 30, "sinks": torch.ones(64)}),
        slow((8, 32, 8, 128, None), {"causal": True}),
        slow((300, 32, 8, 128, -1), {"causal": True}),
        slow((1, 8, 4, 256, None), {}),
        slow((300, 8, 4, 256, None), {}),
        slow((1, 128, 1, 576, None), {"v_dim": 512}, marks=[SPILLS]),
        slow((1, 16, 1, 576, "float"), {"v_dim": 512}),
    ],
)
def test_the_cache_is_read_by_wide_asynchronous_copies_with_no_spill(sizes, options, tmp_path):
    kernel, *_ = compile_paged("sm_90", *sizes, **options)
    code = machine_code(kernel, tmp_path)
    assert matrix_instructions(kernel)
    assert " 0 bytes spill stores" in ptxas_report(kernel, tmp_path)
    assert "LDGSTS.E.BYPASS.128" in code
    assert not re.search(r"LDG\.E\.U(8|16)", code)
    loop = kernel.asm["ttgir"].partition("scf.for")[2].partition("scf.yield")[0]
    assert not re.search(r"tt\.load .*: tensor<\d+x\d+x", loop), "a tile's load is not pipelined"
    programs = 8 // kernel.metadata.num_warps  # that `splits` counts on for each processor
    assert programs * (kernel.metadata.shared + 1024) <= _SHARED_BYTES


def test_attention_compiles_the_decode_kernel_with_its_recipes_casts():
    q, cache = (
        torch.zeros(2, 1, 8, 64).bfloat16(),
        torch.zeros(2, 256, 2, 64).to(torch.float8_e4m3fn),
    )
    with compiling_for("sm_90", hopper_processors=132) as compiled:
        kernels.attention(q, cache, cache)
    assert [kernel.name for kernel in compiled] == ["split_kernel"]
    assert "cvt.rn.satfinite.e4m3x2" in compiled[0].asm["ptx"]


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_100", "gfx950"])
def test_they_compile_for_other_gpus(target):
    x = torch.zeros(1, 128, 2, 64, dtype=torch.bfloat16, requires_grad=True)
    with compiling_for(target) as compiled:
        kernels.attention(x, x, x, bias=x[0, :, 0, 0], sinks=x[0, 0, :, 0]).backward(x)
    compiled += compile_paged(target, 1, 32, 8, 128, None)
    assert {"portable_dbias", "split_kernel", "merge_kernel"} < {x.name for x in compiled}
    assert all(kernel.kernel for kernel in compiled)


MASK, SINKS = torch.ones(2, 1, 256, 256, dtype=bool), torch.ones(2, requires_grad=True)
BIAS = torch.ones(2, 256, 256, requires_grad=True)


@pytest.mark.long
@pytest.mark.skipif(support.RELEASE not in support.RELEASES["attention"], reason="not used")
@pytest.mark.parametrize(
    ("options", "family", "names"),
    [
        ({"mask": MASK}, "hopper", "forward dq dkdv"),
        (
            {"sinks": SINKS, "recipe": "fp8lab_train"},
            "hopper",
            "forward delta stats dkdv stored_dq",
        ),
        ({"recipe": "bf16"}, "hopper", "forward dq dkdv"),
        ({"bias": BIAS}, "portable", "forward dq dkdv dbias"),
        ({"bias": BIAS, "recipe": "bf16"}, "portable", "forward dq dkdv dbias"),
    ],
)
def test_which_family_takes_a_feature(options, family, names, tmp_path):
    x = torch.zeros(2, 256, 2, 128, dtype=torch.bfloat16, requires_grad=True)
    with compiling_for("sm_90", hopper_processors=132) as compiled:
        out, lse = kernels.attention(x, x, x, return_lse=True, differentiable_lse=True, **options)
        torch.autograd.backward([out, lse], [x, lse.detach()])
    compiled = [kernel for kernel in compiled if kernel.name.startswith(family)]
    assert [kernel.name for kernel in compiled] == [f"{family}_{name}" for name in names.split()]
    for kernel in compiled:
        assert all(i.startswith("wgmma") for i in matrix_instructions(kernel))
        assert "serialized" not in ptxas_report(kernel, tmp_path)
        assert kernel.metadata.shared <= _SHARED_BYTES
        assert family == "portable" or not idle_barriers(kernel)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::fp8lab.kernels.FallbackWarning")
def test_their_calls_are_replayed(gpu, monkeypatch):  # noqa: F811
    replays, run = [], Replay.run
    monkeypatch.setattr(Replay, "run", lambda *x: replays.append(1) or run(*x))
    q, cache, *others = paged_inputs(1, 4, 1, 64, None)
    x = torch.zeros(2, 256, 2, 64, dtype=torch.bfloat16)
    codes = x.to(torch.float8_e4m3fn)
    backward = partial(kernels.attention_backward, x, x, x, x, out=x, lse=torch.zeros(2, 2, 256))
    for call in (
        partial(kernels.paged_attention, q, cache, *others, v_dim=64),
        partial(kernels.attention, x[:, :1], codes, codes),
        partial(kernels.attention, x, x, x, mask=MASK, sinks=SINKS.detach()),
        partial(backward, bias=BIAS.detach(), sinks=SINKS.detach()),
    ):
        replays.clear()
        counts = [len(observed(gpu, call)[0]) for _ in range(3)]
        assert replays == [1]
        assert counts[0] == counts[2] > 0
