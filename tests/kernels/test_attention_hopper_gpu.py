"""The Hopper kernels against the portable ones, which round alike. The reference judges both in
the other files; this one has the sizes at which programs take many jobs."""

from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from unittest import mock

import pytest
import torch

from fp8lab import kernels
from fp8lab.kernels.attn import passes
from fp8lab.kernels.hopper import support
from fp8lab.reference import FP8LAB_128, Quantized

from .running import assert_same, run

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
RECIPES = pytest.mark.parametrize("recipe", ["fp8lab", FP8LAB_128], ids=["fp8lab", "fp8lab_128"])

MIXED = [1500, 0, 1, 191, 192, 193, 64, 2100, 257, 5]
CASES = {
    "many jobs": (1000, 1100, {}),
    "causal": (2049, 2049, {"causal": True}),
    "blind rows": (900, 300, {"causal": True}),
    "top left": (300, 900, {"causal": True, "causal_align": "top_left"}),
    "window": (1300, 1500, {"window": (200, 70)}),
    "narrow window": (1300, 700, {"window": (3, 0), "causal_align": "top_left"}),
    "no scale": (200, 200, {"causal": True, "softmax_scale": 0.0}),
    "packed": (MIXED, MIXED[::-1], {}),
    "packed causal": (MIXED, MIXED, {"causal": True}),
}


@contextmanager
def portable():
    with mock.patch.object(support, "is_supported", return_value=False):
        yield


def problem(name, dim):
    """q, k, v and dout with 16 and 4 heads of unequal size, and the options."""
    queries, keys, options = CASES[name]
    if isinstance(queries, list):
        options = options | {
            "cu_seqlens_q": [0, *accumulate(queries)],
            "cu_seqlens_k": [0, *accumulate(keys)],
        }
    torch.manual_seed(0)
    tensors = []
    for tokens, heads in ((queries, 16), (keys, 4), (keys, 4), (queries, 16)):
        shape = [sum(tokens)] if isinstance(tokens, list) else [3, tokens]
        x = torch.randn(*shape, heads, dim, device=DEVICE)
        tensors.append((x * torch.linspace(0.3, 2, heads, device=DEVICE)[:, None]).bfloat16())
    return tensors, options


def assert_alike(got, wanted):
    """Float32 sums in another order flip a few roundings, and no more."""
    for name, x in wanted.items():
        y, finite = got[name], x.isfinite()
        assert torch.equal(y[~finite], x[~finite]), name
        assert (y - x)[finite].double().norm() <= 2e-3 * x[finite].double().norm(), name
        assert torch.isclose(y, x, rtol=1e-4, atol=1e-5).float().mean() > 0.98, name


@RECIPES
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("name", CASES)
def test_training_gives_the_portable_results_and_the_same_bits_every_run(name, dim, recipe):
    tensors, options = problem(name, dim)
    options = options | {"recipe": recipe}
    got = run(*tensors, **options)
    with portable():
        assert_alike(got, run(*tensors, **options))
    for _ in range(3):
        assert_same(run(*tensors, **options), got)


def from_codes(tensors, descales, **options):
    *qkv, dout = (
        Quantized(x, torch.tensor(descale, device=DEVICE), "e4m3")
        for x, descale in zip(tensors, descales, strict=True)
    )
    out, lse = kernels.attention(*qkv, return_lse=True, **options)
    grads = kernels.attention_backward(*qkv, dout, out=out, lse=lse, **options)
    return dict(zip(("out", "lse", "dq", "dk", "dv"), (out, lse, *grads), strict=True))


@RECIPES
@pytest.mark.parametrize("sign", [1, -1, 0])
@pytest.mark.parametrize("where", range(4), ids=["q", "k", "v", "dout"])
@pytest.mark.parametrize("name", ["blind rows", "packed"])
def test_codes_are_read_in_place_whatever_their_descale(name, where, sign, recipe):
    tensors, options = problem(name, 128)
    options = options | {"recipe": recipe}
    codes = [(8 * x).to(torch.float8_e4m3fn) for x in tensors]
    descales = [0.11, 0.13, 3.0, 0.2]
    descales[where] *= sign
    got = from_codes(codes, descales, **options)
    with portable():
        assert_alike(got, from_codes(codes, descales, **options))


@pytest.mark.parametrize("dim", [64, 128])
def test_the_backward_in_place_gives_the_bits_of_its_copies(dim):
    """With a descale for each sequence and head of q and v, and one for all of k and of dout."""
    tensors, options = problem("window", dim)
    *qkv, dout = (
        kernels.quantize(x, "e4m3", block=block)
        for x, block in zip(tensors, [(-1, 1, -1), None] * 2, strict=True)
    )
    out, lse = kernels.attention(*qkv, return_lse=True, **options)
    backward = partial(kernels.attention_backward, *qkv, dout, out=out, lse=lse, **options)
    got = backward()
    with mock.patch.object(passes, "in_place", return_value={}):
        assert all(map(torch.equal, got, backward()))


@pytest.mark.parametrize("dim", [64, 128])
def test_where_codes_lie_changes_no_bit(dim):
    """The same values with heads first, inside a wider tensor, and at an odd address."""
    tensors, options = problem("top left", dim)
    q, k, v = (x.to(torch.float8_e4m3fn) for x in tensors[:3])
    wanted = kernels.attention(q, k, v, **options)
    turned = [x.transpose(1, 2).contiguous() for x in (q, k, v)]
    assert torch.equal(kernels.attention(*turned, layout="bhsd", **options).transpose(1, 2), wanted)
    for start in (16, 1):
        wider = torch.full((*k.shape[:3], dim + 32), torch.nan, device=DEVICE).to(k.dtype)
        inside = wider[..., start : start + dim].copy_(k)
        assert torch.equal(kernels.attention(q, inside, v, **options), wanted)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e-20), (torch.float16, 1.0)])
def test_other_dtypes_and_padded_head_dims(dtype, size):
    (q, k, v, dout), options = problem("blind rows", 100)
    tensors = [x.to(dtype) for x in (q, k, v[..., :72], dout[..., :72] * size)]
    got = run(*tensors, **options, lse_layout="bsh")
    with portable():
        assert_alike(got, run(*tensors, **options, lse_layout="bsh"))


@pytest.mark.parametrize("where", range(4), ids=["q", "k", "v", "dout"])
def test_nan_spreads_through_its_sequence_and_head_and_no_further(where):
    tensors, options = problem("packed causal", 128)
    clean = run(*tensors, **options)
    tensors[where][1700, 0, 5] = torch.nan
    own = slice(1692, 1884)  # the sequence of 192 tokens
    got = run(*tensors, **options)
    for name in ("dq", "dk") if where == 3 else ("out", "dq", "dk"):
        assert got[name][own, 0].isnan().all(), name
        got[name][own, : 1 if name == "dk" else 4] = clean[name][own, : 1 if name == "dk" else 4]
        assert torch.equal(got[name], clean[name]), name
