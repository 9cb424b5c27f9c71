"""Faults of the softcap and of ALiBi, planted in attention that torch computes."""

import math

import pytest
import torch

from fp8lab import compare_kernel, reference

SCALE = 32**-0.5
SLOPES = 2.0 ** -torch.arange(1, 9).view(2, 4).div(2)


def capped(s, cap):
    return cap * torch.tanh(s / cap)


def attention_with(scores):
    def attention(q, k, v, softcap, alibi_slopes):
        k, v = (x.float().repeat_interleave(2, 2) for x in (k, v))
        dots = torch.einsum("bqhd,bkhd->bhqk", q.float(), k)
        distance = (torch.arange(40)[:, None] - torch.arange(40)).abs()
        s = scores(dots * SCALE, softcap, alibi_slopes[..., None, None] * distance)
        return torch.einsum("bhqk,bkhd->bqhd", s.softmax(-1), v).bfloat16()

    return attention


@pytest.mark.parametrize(
    ("scores", "kind", "words"),
    [
        (lambda s, cap, term: capped(s, cap) - term, None, None),
        (lambda s, cap, term: s - term, "softcap", "is not applied"),
        (lambda s, cap, term: capped(s / SCALE, cap) * SCALE - term, "softcap", "comes before"),
        (lambda s, cap, term: capped(s / math.log(2), cap) * math.log(2) - term, "softcap", "log2"),
        (lambda s, cap, term: s + (capped(s, cap) - s).detach() - term, "softcap", "derivative"),
        (lambda s, cap, term: capped(s, cap), "alibi", "is not applied"),
        (lambda s, cap, term: capped(s, cap) + term, "alibi", "is added"),
        (lambda s, cap, term: capped(s, cap) - term * SCALE, "alibi", "softmax scale"),
        (lambda s, cap, term: capped(s, cap) - term * math.log(2), "alibi", "log2"),
        (lambda s, cap, term: capped(s, cap) - term[:, [0, 0, 1, 1]], "alibi", "KV head"),
        (lambda s, cap, term: capped(s, cap) - term[:, :1], "alibi", "first head"),
        (lambda s, cap, term: capped(s, cap) - term[:1], "alibi", "first sequence"),
    ],
)
def test_each_is_named(scores, kind, words):
    torch.manual_seed(0)
    (q, dout), (k, v) = (torch.randn(2, 2, 40, heads, 32).bfloat16() for heads in (4, 2))
    report = compare_kernel(
        reference.attention, attention_with(scores), q, k, v, dout=dout, recipe="bf16",
        softcap=2.0, alibi_slopes=SLOPES,
    )  # fmt: skip
    assert [finding.kind for finding in report.findings] == ([kind] if kind else [])
    assert words in report.findings[0].message if kind else report.ok
