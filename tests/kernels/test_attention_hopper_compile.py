"""Which calls the Hopper kernels take, and what they compile to. No GPU is needed."""

import re
import subprocess
from dataclasses import replace
from itertools import product

import pytest
import torch
import triton

from fp8lab import kernels
from fp8lab.kernels.attn import chunks
from fp8lab.kernels.attn.api import checked_call
from fp8lab.kernels.attn.launch import in_place
from fp8lab.kernels.attn.plan import Plan
from fp8lab.kernels.hopper import support
from fp8lab.reference import CUDNN, FP8LAB, Rounding

from .offline import compiling_for, idle_barriers, matrix_instructions

X = torch.zeros(1, 256, 2, 128, dtype=torch.bfloat16)
CODES = X.to(torch.float8_e4m3fn)
FEATURES = {"softcap": 3, "dropout_p": 0.1, "alibi_slopes": torch.ones(2), "return_amax": True}
PACKED = {"cu_seqlens_q": [0, 9, 256], "cu_seqlens_k": [0, 9, 256]}


def plan_for(x, k=None, dout=None, **options):
    given = {"q": x, "k": x if k is None else k, "v": x} | ({} if dout is None else {"dout": dout})
    call, tensors = checked_call(given, **options)
    return Plan(call, torch.device("cpu"), retile=True), tensors


@pytest.mark.parametrize(
    "recipe",
    [
        *("fp8lab", "fp8lab_128", "fp8lab_fast", "fp8lab_train", "rocm", "cudnn", "fa3", "mxfp8"),
        *("cudnn_mxfp8", pytest.param(CUDNN.with_formats(gradients="e5m2"), id="e5m2")),
    ],
)
def test_they_take_these_recipes_with_every_feature(recipe):
    assert plan_for(X, recipe=recipe, **FEATURES)[0].hopper_obstacle() is None
    assert plan_for(CODES[0, ..., :40], recipe=recipe, **PACKED)[0].hopper_obstacle() is None


@pytest.mark.parametrize(
    ("x", "recipe", "reason"),
    [
        (X[..., :32], FP8LAB, "head dims"),
        (X.to(torch.float8_e4m3fnuz), FP8LAB, "in the GPU's formats"),
        (X, replace(FP8LAB, p_forward=Rounding(block=(1, 64))), "tiles of recipe 'fp8lab'"),
    ],
)
def test_they_say_why_they_cannot_take_a_call(x, recipe, reason):
    assert reason in plan_for(x, recipe=recipe)[0].hopper_obstacle()


def test_only_codes_that_tma_can_follow_are_read_in_place():
    wider = CODES.repeat(1, 1, 1, 2)
    assert "k" in in_place(*plan_for(CODES, wider[..., 16:144]), "qk")
    for k in (X, wider[..., 1:129], wider[..., ::2], CODES[:, :1].expand_as(CODES)):
        assert list(in_place(*plan_for(CODES, k), "qk")) == ["q"]


def test_the_backward_reads_all_four_in_place_or_none():
    uses = ["q", "k", "v", "dout"]
    assert list(in_place(*plan_for(CODES, dout=CODES), uses)) == uses
    assert not in_place(*plan_for(CODES, dout=X), uses)
    assert not in_place(*plan_for(CODES[0], dout=CODES[0], **PACKED), uses)


@pytest.mark.parametrize(
    ("batch", "length", "group", "count"),
    [(8, 2048, 1, 1), (2, 8192, 1, 2), (1, 32768, 1, 16), (9, 8192, 4, 12), (1, 32768, 2, 0)],
)
def test_chunks_of_stored_ds_cover_each_head_once_in_a_gibibyte(
    batch, length, group, count, monkeypatch
):
    monkeypatch.setattr(chunks, "processor_count", lambda device: 132)
    q, k = (X[:, :1, :1].expand(batch, length, heads, -1) for heads in (16, 16 // group))
    call, _ = checked_call({"q": q, "k": k, "v": k}, recipe="fp8lab_fast")
    found = chunks.chunks_for(Plan(call, q.device))
    assert len(found) == count
    covered = [
        (chunk.first_head + head, chunk.first_sequence + sequence)
        for chunk in found
        for head, sequence in product(range(chunk.heads), range(chunk.sequences))
    ]
    assert sorted(covered) == list(product(range(16 // group), range(batch * bool(count))))
    assert all(chunk.heads * chunk.sequences * group * length**2 <= 2**30 for chunk in found)


def machine_code(kernel, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.nvdisasm.path, "-c", folder / "kernel.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def slow(*case, marks=()):
    return pytest.param(*case, marks=[pytest.mark.long, *marks])


SPILLS_MORE = [pytest.mark.xfail(support.RELEASE == "3.9", reason="dK/dV spills 40 to 44 words")]


@pytest.mark.skipif(support.RELEASE not in support.RELEASES["attention"], reason="not used")
@pytest.mark.parametrize(
    ("recipe", "dim", "options", "names"),
    [
        ("fp8lab", 128, {"out_dtype": torch.float32}, "forward dq dkdv"),  # the most shared memory
        ("fp8lab_train", 128, {}, "forward delta dkdv stored_dq"),
        ("cudnn", 64, {}, "forward amax stats dkdv stored_dq"),
        slow("mxfp8", 128, {}, "forward dq dkdv", marks=SPILLS_MORE),
        slow("fp8lab_128", 128, {}, "forward dq dkdv", marks=SPILLS_MORE),
        slow("cudnn", 128, {}, "forward amax stats dkdv stored_dq"),
        slow("rocm", 64, FEATURES, "forward stats dkdv stored_dq"),
    ],
)
def test_their_matmuls_overlap_and_their_sums_stay_in_registers(
    recipe, dim, options, names, tmp_path
):
    x = X[:, :128, :, :dim].clone().requires_grad_()
    with compiling_for("sm_90", hopper_processors=132) as compiled:
        out, *_ = kernels.attention(x, x, x, causal=True, recipe=recipe, return_lse=True, **options)
        out.backward(torch.zeros_like(out))
    compiled = [kernel for kernel in compiled if kernel.name.startswith("hopper_")]
    assert [kernel.name for kernel in compiled] == [f"hopper_{name}" for name in names.split()]
    operands = "bf16.bf16" if recipe == "mxfp8" else "e4m3.e4m3"
    for kernel in compiled:
        instructions, code = matrix_instructions(kernel), machine_code(kernel, tmp_path)
        assert bool(instructions) == (kernel.name != "hopper_stats")
        assert all(i.startswith("wgmma") and i.endswith(operands) for i in instructions)
        assert 2 * code.count("WARPGROUP.DEPBAR") <= code.count("GMMA"), "it waits for each one"
        # A few addresses are spilled once for each job. An accumulator would be 64 words.
        assert len(set(re.findall(r"STL\S* \[(.*?)\]", code))) < 40, kernel.name
        assert not re.search(r"(STG|LDG)\.E\.U16", code), "its rows move two bytes at a time"
        assert kernel.metadata.shared <= 227 * 1024
        assert not idle_barriers(kernel)
