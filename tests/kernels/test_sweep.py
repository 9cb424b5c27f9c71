"""`sweep`'s cases on our own kernels, and on torch's bf16 attention."""

from functools import partial
from itertools import pairwise

import pytest
import torch

from fp8lab import kernels, reference, sweep, sweep_cases

from .running import with_lse


def torch_attention(q, k, v, *, cu_seqlens_q=None, cu_seqlens_k=None, **options):
    if cu_seqlens_q is None:
        return _dense(q, k, v, **options)
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    parts = [
        _dense(q[None, a:b], k[None, c:d], v[None, c:d], **options) for (a, b), (c, d) in spans
    ]
    return torch.cat(parts, 1)[0]


def _dense(q, k, v, causal=False, window=(-1, -1), softmax_scale=None):
    if not q.numel() or not k.numel():
        return q * 0 + (k.sum() + v.sum()) * 0
    queries, keys = (torch.arange(-x.shape[1], 0, device=q.device) for x in (q, k))
    ahead, (left, right) = keys - queries[:, None], window
    right = 0 if causal else right
    seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    sees = seen.any(1, keepdim=True)
    out = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)),
        attn_mask=None if seen.all() else seen | ~sees,
        scale=softmax_scale,
        enable_gqa=True,
    )
    return (out * sees).transpose(1, 2)


OURS = {
    "attention": (with_lse, {}),
    "scaled_matmul": (kernels.scaled_matmul, {"count": 12}),
    "grouped_matmul": (kernels.grouped_matmul, {"count": 8}),
    "quantize": (kernels.quantize, {"format": "e4m3", "block": 32, "rule": "mx_rceil", "count": 4}),
}


@pytest.mark.long
@pytest.mark.parametrize(
    "case",
    [
        case
        for name, (_, limits) in OURS.items()
        for case in sweep_cases(getattr(reference, name), **limits)
    ],
    ids=lambda case: f"{case.operation} {case}",
)
def test_our_kernels_pass(case, device):
    case.check(OURS[case.operation][0])


def test_torchs_bf16_attention_passes(device):
    small = {} if device == "cuda" else {"max_length": 130, "count": 4, "skip": "packed"}
    sweep(reference.attention, torch_attention, **small).check()


def test_a_fault_in_a_triton_kernel_is_found_through_autograd(device, tmp_path):
    late = partial(kernels.attention, causal_align="top_left")
    limits = {"max_length": 40, "dims": 32, "count": 0, "repeats": 1, "causal": True}
    cases = sweep_cases(reference.attention, **limits)
    case = next(case for case in cases if case.spec["queries"] != case.spec["keys"])
    assert case.run(late).findings[0].kind == "causal_alignment"
