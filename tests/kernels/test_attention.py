"""These run on a Hopper GPU if there is one, and otherwise in the simulator."""

import numpy as np
import pytest
import torch

from fp8lab import compare, compare_kernel, kernels, reference

from .. import oracles
from ..problems import gaussian
from ..sound import inputs as sound_inputs
from .running import assert_same, on, run, share_emulated, with_lse

PROBLEMS = {
    "two tiles": (gaussian(129, 129, heads=1, dim=128), {}),
    "causal gqa": (gaussian(130, 130, heads=4, kv_heads=2, dim=64), {"causal": True}),
    "more keys": (gaussian(65, 300, heads=1, dim=96, batch=2), {"causal": True}),
    "more queries": (gaussian(200, 70, dim=68), {"causal": True}),
    "top left": (gaussian(70, 200, heads=1), {"causal": True, "causal_align": "top_left"}),
    "one query": (gaussian(1, 257, heads=3), {"softmax_scale": 0.4}),
    "one key": (gaussian(5, 1, heads=1, dim=8), {}),
    "widest": (gaussian(127, 140, heads=1, dim=256), {"causal": True}),
    "wide, padded": (gaussian(64, 128, heads=1, dim=160), {}),
    "packed": (gaussian([0, 130, 9, 0, 1, 64], [0, 65, 0, 4, 1, 129]), {}),
    "packed causal": (gaussian([128, 3, 70, 0], [128, 140, 20, 0], dim=64), {"causal": True}),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_within_noise_and_equal_to_the_recipes_emulation(name, device):
    (arrays, packing), options = PROBLEMS[name]
    tensors = on(device, arrays)
    actual = run(*tensors, **packing, **options)
    expected = reference.attention(*tensors, **packing, **options, recipe="fp8lab")
    compare(actual, expected).check()
    for name in ("out", "dq", "dk", "dv"):
        assert share_emulated(actual[name], expected[name]) > 0.97


def test_close_to_float64_autograd_on_the_unquantized_inputs(device):
    tensors = on(device, gaussian(150, 150, dim=64)[0])
    actual, wanted = run(*tensors, causal=True), oracles.with_gradients(*tensors, causal=True)
    for name in ("out", "dq", "dk", "dv"):
        assert (actual[name] - wanted[name]).norm() / wanted[name].norm() < 0.075


@pytest.mark.parametrize("kind", sound_inputs.KINDS)
def test_degenerate_inputs(kind, device):
    cases = (sound_inputs.make_case(kind, np.random.default_rng(seed)) for seed in range(8))
    cases = sorted(cases, key=lambda case: case.q.codes.size + case.k.codes.size)
    for case in cases if device == "cuda" else cases[:1]:
        *qkv, dout = on(device, [x.values for x in (case.q, case.k, case.v, case.dout)])
        options = {"dout": dout, "recipe": "fp8lab", **case.options}
        compare_kernel(reference.attention, with_lse, *qkv, logic=False, **options).check()


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.float16, (1, 1, 1, 1)),
        (torch.float16, (1, 1, 1e-6, 1e3)),
        (torch.float32, (1e-15, 1e15, 1e10, 1e-30)),
        (torch.bfloat16, (1e-30, 1e-30, 1, 0)),
    ],
)
def test_dtypes_and_ranges(dtype, sizes, device):
    arrays = [x * size for x, size in zip(gaussian(70, 70, heads=1)[0], sizes, strict=True)]
    tensors = on(device, arrays, dtype)
    actual = run(*tensors, causal=True)
    assert actual["out"].dtype == actual["dk"].dtype == dtype
    compare(actual, reference.attention(*tensors, causal=True, recipe="fp8lab")).check()


def test_without_its_recipe_the_verdict_gives_the_argument(device):
    *qkv, dout = on(device, gaussian(100, 100, heads=1)[0])
    report = compare_kernel(reference.attention, kernels.attention, *qkv, dout=dout)
    assert report.verdict == "convention"
    assert 'pass recipe="fp8lab"' in str(report)


def test_strides_and_layout_change_no_bit(device):
    q, k, v, dout = on(device, gaussian(40, 50, batch=2)[0])
    v = v[:1].expand_as(v)
    wanted = run(q, k, v.contiguous(), dout)
    spaced = torch.full((2, 41, 2, 65), torch.nan, dtype=q.dtype, device=device)
    spaced[:, 1:, :, 1::2] = q
    turned = k.transpose(1, 3).contiguous().transpose(1, 3)
    assert_same(run(spaced[:, 1:, :, 1::2], turned, v, dout), wanted)
    got = run(*(x.transpose(1, 2) for x in (q, k, v, dout)), layout="bhsd")
    assert_same(
        {name: x if name == "lse" else x.transpose(1, 2) for name, x in got.items()}, wanted
    )


def test_offsets_past_32_bits(device):
    q, k, v, dout = on(device, gaussian(5, 5, heads=1)[0])
    far = q.new_empty(2**31 + 32).as_strided(q.shape, (0, 2**29, 32, 1)).copy_(q)
    assert_same(run(far, k, v, dout), run(q, k, v, dout))


def test_packed_equals_each_sequence_alone_and_inference_equals_training(device):
    arrays, packing = gaussian([70, 30], [90, 30], heads=1)
    q, k, v, dout = on(device, arrays)
    offsets = {name: torch.tensor(x, device=device) for name, x in packing.items()}
    packed = run(q, k, v, dout, causal=True, **offsets)
    alone = run(q[None, 70:], k[None, 90:], v[None, 90:], dout[None, 70:], causal=True)
    assert torch.equal(packed["dq"][70:], alone["dq"][0])
    assert torch.equal(packed["dk"][90:], alone["dk"][0])
    assert torch.equal(kernels.attention(q, k, v, causal=True, **offsets), packed["out"])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", range(4), ids=["q", "k", "v", "dout"])
def test_nan_and_inf_spread_through_their_head_and_no_further(where, value, device):
    tensors = on(device, gaussian(9, 9, kv_heads=2)[0])
    tensors[where][0, 3, 1, 5] = value
    results = run(*tensors)
    for name in ("dq", "dk") if where == 3 else ("out", "dq", "dk"):
        assert results[name][:, :, 1].isnan().all(), name
        assert results[name][:, :, 0].isfinite().all(), name


@pytest.mark.parametrize(("queries", "keys"), [(0, 4), (4, 0), ([0, 0], [3, 0])])
def test_empty_tensors(queries, keys, device):
    arrays, packing = gaussian(queries, keys)
    tensors = on(device, arrays)
    compare(run(*tensors, **packing), reference.attention(*tensors, **packing)).check()


def test_long_sums_keep_their_size(device):
    """A kernel that never promotes its sums has a gain of 0.63 here."""
    q, k, v, _ = gaussian(64, 32768, heads=1, dim=128 if device == "cuda" else 32)[0]
    q, k, v = on(device, (q, k, v + 2))
    exact = oracles.attention(q.double(), k.double(), v.double())[0]
    gain = (kernels.attention(q, k, v) * exact).sum() / exact.square().sum()
    assert gain.item() == pytest.approx(1, abs=0.005)


def test_on_the_cpu_it_says_how_to_simulate():
    q = torch.ones(1, 4, 1, 32, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"with fp8lab.simulate\(\):"):
        kernels.attention(q, q, q)


Q, KV = torch.ones(6, 4, 32), torch.ones(5, 2, 32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Q.numpy()}, "q must be a torch tensor, got ndarray"),
        ({"k": KV.to(torch.uint8)}, "k must be bfloat16, float16 or float32, got torch.uint8"),
        ({"v": KV.half()}, "v must have q's dtype torch.float32, got torch.float16"),
        ({"v": KV.to("meta")}, "v must be on q's device cpu, got meta"),
        ({"q": Q[:, :3]}, "k must have a number of heads that divides q's 3, got 2"),
        (dict.fromkeys("qkv", torch.ones(6, 1, 264)), "q must have a head dim of at most 256"),
        ({"recipe": "generic"}, "recipe must be 'fp8lab'"),
        ({"cu_seqlens_q": torch.tensor([1, 6])}, "cu_seqlens_q must start at 0, got 1"),
        ({"cu_seqlens_k": [0, 6]}, "cu_seqlens_k must end at the token count 5, got 6"),
    ],
)
def test_bad_input(change, message):
    arguments = {"q": Q, "k": KV, "v": KV, "cu_seqlens_q": [0, 6], "cu_seqlens_k": [0, 5]}
    with pytest.raises((ValueError, TypeError), match=message):
        kernels.attention(**arguments | change)


def test_offsets_that_were_never_checked_stay_in_bounds(device, monkeypatch):
    """The simulator refuses any access outside the tensors."""
    monkeypatch.setattr(
        "fp8lab.kernels.attn.dispatch.device_offsets",
        lambda offsets, *_: offsets.to(device, torch.int32),
    )
    tensors = on(device, gaussian([150], [150], heads=1)[0])
    results = run(*tensors, cu_seqlens_q=[-7, 900, 20, 150], cu_seqlens_k=[140, 3, 2**30, -1])
    assert results["out"].shape == tensors[0].shape
