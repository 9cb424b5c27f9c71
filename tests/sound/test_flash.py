"""The sound implementations agree with float64 autograd as closely as FP8 allows."""

import numpy as np
import pytest

from . import flash, hopper
from .flash import FAULTS, Policy, attention, random_policy
from .inputs import KINDS, gaussian_case, make_case

torch = pytest.importorskip("torch")

TENSORS = ("out", "dq", "dk", "dv")
# The relative RMS error of rounding widely spread values to three and to two fraction bits.
ROUNDING = {"e4m3": 0.0265, "e5m2": 0.053}


def exact(case):
    q, k, v = (torch.tensor(x.values, requires_grad=True) for x in (case.q, case.k, case.v))
    group = q.shape[-2] // k.shape[-2]
    s = torch.einsum("...mhd,...nhd->...hmn", q, k.repeat_interleave(group, -2))
    s = s * case.options.get("softmax_scale", q.shape[-1] ** -0.5)
    m, n = s.shape[-2:]
    cu_q = case.options.get("cu_seqlens_q", [0, m])
    cu_k = case.options.get("cu_seqlens_k", [0, n])
    visible = torch.zeros(m, n, dtype=torch.bool)
    for i in range(len(cu_q) - 1):
        block = visible[cu_q[i] : cu_q[i + 1], cu_k[i] : cu_k[i + 1]].fill_(True)
        if case.options["causal"]:
            block.copy_(block.tril(block.shape[1] - block.shape[0]))
    p = s.masked_fill(~visible, -1e300).softmax(-1) * visible
    out = torch.einsum("...hmn,...nhd->...mhd", p, v.repeat_interleave(group, -2))
    out.backward(torch.tensor(case.dout.values))
    lse = s.masked_fill(~visible, -torch.inf).logsumexp(-1)
    results = {"out": out, "lse": lse, "dq": q.grad, "dk": k.grad, "dv": v.grad}
    return {name: x.detach().numpy() for name, x in results.items()}


def error(got, want):
    return np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want)


@pytest.mark.parametrize("seed", range(30))
def test_gaussian_error_is_that_of_one_fp8_rounding(seed):
    rng = np.random.default_rng(seed)
    case = gaussian_case(rng, length=150, heads=2, kv_heads=1, dim=64, causal=bool(seed % 2))
    policy = random_policy(rng)
    got, want = attention(case, policy), exact(case)
    for name in TENSORS:
        expected = ROUNDING[policy.ds_format if name in ("dq", "dk") else "e4m3"]
        assert 0.4 * expected < error(got[name], want[name]) < 1.4 * expected, name


@pytest.mark.parametrize("seed", range(40))
def test_random_layouts_agree_with_autograd(seed):
    rng = np.random.default_rng(seed)
    case, policy = make_case("gaussian", rng), random_policy(rng)
    got, want = attention(case, policy), exact(case)
    np.testing.assert_allclose(got["lse"], want["lse"], atol=0.065)
    assert not got["out"][np.isneginf(want["lse"]).swapaxes(-1, -2)].any()
    for name in TENSORS:
        assert error(got[name], want[name]) < (0.12 if name in ("dq", "dk") else 0.04), name


@pytest.mark.parametrize("kind", KINDS)
def test_only_rounding_differs_from_autograd(kind, monkeypatch):
    """With every rounding below float32 turned off, the algorithm itself is left."""
    rng = np.random.default_rng(KINDS.index(kind))
    case = make_case(kind, rng)
    wide = {"accumulator": "float32", "delta_from": "float32", "out_dtype": "float32"}
    policy = Policy(**{**vars(random_policy(rng)), **wide})

    def scale_only(cast, x, tile_rows):
        scale = cast.scale(x, tile_rows)
        return x * scale, 1 / scale

    monkeypatch.setattr(flash._Cast, "__call__", scale_only)
    got, want = attention(case, policy), exact(case)
    np.testing.assert_allclose(got["lse"], want["lse"], rtol=1e-5, atol=1e-4)
    for name in TENSORS:
        # dQ and dK can cancel to zero, which leaves the float32 noise of their terms.
        atol = 1e-3 * max(np.abs(want[name]).max(), 0.1 * np.abs(case.dout.values).max())
        np.testing.assert_allclose(got[name], want[name], atol=atol, err_msg=name)


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_exceed_rounding(fault):
    rng = np.random.default_rng(0)
    case = gaussian_case(rng, length=100, heads=2, kv_heads=2, dim=64, causal=True)
    got, want = attention(case, Policy(), fault=fault), exact(case)
    assert all(error(got[name], want[name]) > 0.1 for name in TENSORS)


def test_hopper_drops_small_products_until_promoted():
    a = np.array([[128] + [1] * 63], np.float32)
    assert hopper.dot(a, a.T).item() == 128**2
    assert hopper.dot(a, a.T, promote=32).item() == 128**2 + 32
