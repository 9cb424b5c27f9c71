"""The recipe for 16-bit kernels, against torch's own attention."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fp8lab import compare, reference
from tests.sound import inputs
from tests.sound.judging import sound_run


def flash(q, k, v, mask):
    return sdpa(q, k, v, mask, enable_gqa=True)


def prescaled(q, k, v, mask):
    """q is scaled in 16 bits, and the gradients of a group's heads are added in 16 bits."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return sdpa(q * (q.shape[-1] ** -0.5 / np.log(2)), k, v, mask, scale=np.log(2))


def eager(q, k, v, mask):
    """Hugging Face's, which rounds the scores and dP too."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    s = q @ k.mT * q.shape[-1] ** -0.5
    s = s if mask is None else s + mask
    return s.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def run(kernel, kind, seed):
    """The kernel's results, and the reference's, on a random problem of one kind."""
    rng = np.random.default_rng([seed, inputs.KINDS.index(kind)])
    if kind == "real":
        lengths, tensors = inputs._real(rng, False)
    else:
        lengths = inputs._lengths(kind, rng, False)
        tensors = inputs._synthetic(kind, rng, lengths)
    dtype, (queries, keys) = (torch.bfloat16, torch.float16)[rng.random() < 0.3], lengths[0]
    q, k, v, dout = (
        torch.tensor(x).to(dtype).unflatten(0, (len(lengths), -1)).transpose(1, 2) for x in tensors
    )
    bias = None
    if rng.random() < 0.6:
        seen = torch.ones(len(q), 1, queries, keys, dtype=torch.bool)
        seen = seen.tril(keys - queries) if rng.random() < 0.7 else seen
        seen[0, ..., : rng.integers(keys) * rng.integers(2)] = False
        values = torch.tensor(rng.standard_normal((queries, keys)) * rng.choice([0, 2])).to(dtype)
        hiding = [torch.finfo(dtype).min, -1e4, *[-torch.inf] * (kernel is not eager)]
        bias = values.masked_fill(~seen, rng.choice(hiding))
        dout = dout * seen.any(-1, keepdim=True)
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out = kernel(*leaves, bias)
    found = (out.detach(), *torch.autograd.grad(out, leaves, dout))
    expected = reference.attention(q, k, v, dout, bias=bias, layout="bhsd", recipe="bf16")
    return dict(zip(("out", "dq", "dk", "dv"), found, strict=True)), expected


def gaussian_run(queries, keys, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    q, k, v, dout = (torch.randn(1, 2, n, 64).to(dtype) for n in (queries, keys, keys, queries))
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out = sdpa(*leaves)
    found = (out.detach(), *torch.autograd.grad(out, leaves, dout))
    expected = reference.attention(q, k, v, dout, layout="bhsd", **options)
    return dict(zip(("out", "dq", "dk", "dv"), found, strict=True)), expected


@pytest.mark.parametrize("kind", ["real", "repeated_tokens", "extreme_logits", "tiny_gradients"])
def test_torchs_attention_passes(kind):
    assert not compare(*run(prescaled, kind, 10_000)).findings


@pytest.mark.long
@pytest.mark.parametrize("kind", inputs.KINDS)
@pytest.mark.parametrize("kernel", [flash, prescaled])
def test_no_false_alarm_over_many_seeds(kernel, kind):
    assert not [
        seed for seed in range(20_000, 20_020) if compare(*run(kernel, kind, seed)).findings
    ]


@pytest.mark.parametrize(
    ("queries", "keys", "dtype"), [(1, 2000, torch.bfloat16), (100, 100, torch.float16)]
)
def test_a_gain_of_two_percent_is_caught(queries, keys, dtype):
    actual, expected = gaussian_run(queries, keys, dtype, recipe="bf16")
    compare(actual, expected).check()
    for name, x in actual.items():
        assert compare({name: (x.float() * 1.02).to(dtype)}, expected).verdict == "fault", name


def test_only_a_16_bit_kernel_is_told_of_the_tighter_recipe():
    def is_told(report):
        assert report.ok
        return any('recipe="bf16"' in note for note in report.notes)

    actual, expected = gaussian_run(100, 100)
    assert is_told(compare(actual, expected))
    assert not is_told(compare(*gaussian_run(100, 100, recipe="bf16")))
    assert not is_told(sound_run("gaussian", 10_000)[0])


def test_scores_in_16_bits_are_a_convention():
    torch.manual_seed(0)
    q, k, v = torch.rand(3, 1, 2, 60, 64).bfloat16()
    q, k, v = 4 * q, 4 * k, v - 0.5
    out = eager(q, k, v, None)
    report = compare(out, reference.attention(q, k, v, layout="bhsd", recipe="bf16"))
    assert (report.verdict, report.findings[0].fix) == ("convention", 'recipe="bf16_eager"')
    compare(out, reference.attention(q, k, v, layout="bhsd", recipe="bf16_eager")).check()
