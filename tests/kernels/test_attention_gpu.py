"""What only a GPU can show."""

import pytest
import torch

from fp8lab import compare, kernels, reference

from ..problems import gaussian
from .running import assert_same, on, run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("causal", [False, True])
def test_long_unequal_lengths_and_the_same_bits_every_run(causal):
    tensors = on("cuda", gaussian(2753, 1528, heads=2, dim=128)[0])
    first = run(*tensors, causal=causal)
    compare(first, reference.attention(*tensors, causal=causal, recipe="fp8lab")).check()
    for _ in range(5):
        assert_same(run(*tensors, causal=causal), first)


@pytest.mark.parametrize("offsets", ["none", "host", "seen", "unchecked"])
def test_the_host_never_waits(offsets):
    arrays, options = gaussian(200, 200) if offsets == "none" else gaussian([90, 40], [90, 40])
    tensors = on("cuda", arrays)
    if offsets in ("seen", "unchecked"):
        options = {name: torch.tensor(x, device="cuda") for name, x in options.items()}
    wanted = run(*tensors, **options)
    if offsets == "unchecked":
        options = {name: x.clone() for name, x in options.items()} | {"check_seqlens": False}
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = run(*tensors, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(got, wanted)


def test_offsets_on_the_gpu_are_checked_again_when_they_change():
    q = on("cuda", gaussian([9], [9])[0])[0]
    offsets = torch.tensor([0, 9], device="cuda")
    kernels.attention(q, q, q, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    offsets[1] = 8
    with pytest.raises(ValueError, match="cu_seqlens_q must end at the token count 9, got 8"):
        kernels.attention(q, q, q, cu_seqlens_q=offsets, cu_seqlens_k=offsets)


def test_tensors_of_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 45 * 2**30:
        pytest.skip("needs 45 GiB of GPU memory")
    x = torch.randn(1030, 128, 128, 128, device="cuda", dtype=torch.bfloat16)
    assert x.numel() > 2**31
    last = {name: result[-1:].clone() for name, result in run(x, x, x, x).items()}
    assert_same(last, run(*[x[-1:]] * 4))
    torch.cuda.empty_cache()
