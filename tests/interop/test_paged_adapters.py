"""The paged adapters of docs/peers.md, against stand-ins with their libraries' conventions.
benchmarks/paged_peers.py runs those of vLLM and SGLang against the real kernels."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fp8lab import reference, sweep
from tests.test_docs import EXAMPLES


def attend(q, k, v, scale, causal, left, cap, sinks=None):
    """One request, as (token, head, dim). The LSE is (token, head), and leaves the sinks out."""
    k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    s = torch.einsum("qhd,khd->qhk", q.float(), k) * (scale or q.shape[-1] ** -0.5)
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None, None]
    hidden = (ahead > 0) & causal | (ahead < -left) & (left >= 0)
    s = (cap * torch.tanh(s / cap) if cap else s).masked_fill(hidden, -torch.inf)
    lse = s.logsumexp(-1)
    whole = lse if sinks is None else torch.logaddexp(lse, sinks)
    return torch.einsum("qhk,khd->qhd", (s - whole[..., None]).exp(), v).bfloat16(), lse


def rows(cache, pages, length):
    return cache[pages[: -(-length // cache.shape[1])]].flatten(0, 1)[:length].float()


def unified_attention(
    q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal,
    window_size, block_table, softcap, q_descale, k_descale, v_descale, sinks, kv_quant_mode=None,
    k_scale_cache=None, v_scale_cache=None, **segments,
):  # fmt: skip
    if kv_quant_mode == "tensor":
        q, k, v = q.float() * (q_descale or 1), k.float() * k_descale, v.float() * v_descale
    if kv_quant_mode == "token":
        k, v = k.float() * k_scale_cache[..., None], v.float() * v_scale_cache[..., None]
    for b, length in enumerate(seqused_k):
        own, kv = slice(*cu_seqlens_q[b : b + 2]), (rows(x, block_table[b], length) for x in (k, v))
        out[own] = attend(q[own], *kv, softmax_scale, causal, window_size[0], softcap, sinks)[0]


def decode_attention_fwd(
    q, k_buffer, v_buffer, o, kv_indptr, kv_indices, attn_logits, attn_lse, num_kv_splits,
    max_kv_splits, sm_scale, k_scale, v_scale, logit_cap, sinks, has_mla, lse_out,
):  # fmt: skip
    for b in range(len(q)):
        slots = kv_indices[kv_indptr[b] : kv_indptr[b + 1]]
        kv = k_buffer[slots].float() * k_scale, v_buffer[slots].float() * v_scale
        o[b], lse_out[b] = attend(q[b, None], *kv, sm_scale, False, -1, logit_cap, sinks)


class BatchDecodeWithPagedKVCacheWrapper:
    def __init__(self, workspace, kv_layout):
        self.heads_first = {"NHD": False, "HND": True}[kv_layout]

    def plan(
        self, indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size,
        window_left, logits_soft_cap, sm_scale, q_data_type, kv_data_type,
    ):  # fmt: skip
        self.pages, self.shape = indices.split(indptr.diff().tolist()), (page_size, num_kv_heads)
        self.lengths = (indptr.diff() - 1) * page_size + last_page_len
        self.options = sm_scale, False, window_left, logits_soft_cap

    def run(self, q, cache, k_scale, v_scale, return_lse):
        k, v = (x.transpose(1, 2) if self.heads_first else x for x in cache)
        assert k.shape[1:3] == self.shape
        results = [
            attend(own[None], rows(k, *at) * k_scale, rows(v, *at) * v_scale, *self.options)
            for own, *at in zip(q, self.pages, self.lengths, strict=True)
        ]
        out, lse = map(torch.cat, zip(*results, strict=True))
        return out, lse / torch.tensor(2.0).log()


def flash_attn_with_kvcache(
    q, k_cache, v_cache, cache_seqlens, page_table, softmax_scale, causal, window_size, softcap,
    return_softmax_lse, q_descale, k_descale, v_descale,
):  # fmt: skip
    assert q_descale.shape == k_descale.shape == v_descale.shape == (len(q), k_cache.shape[2])
    results = []
    for b, at in enumerate(zip(page_table, cache_seqlens, strict=True)):
        k = rows(k_cache, *at) * (q_descale * k_descale)[b, :, None]
        v = rows(v_cache, *at) * v_descale[b, :, None]
        masks = causal or window_size[1] == 0, window_size[0]
        results.append(attend(q[b], k, v, softmax_scale, *masks, softcap))
    out, lse = map(torch.stack, zip(*results, strict=True))
    return out, lse.transpose(1, 2), None


LIBRARY = SimpleNamespace(
    unified_attention=unified_attention,
    KVQuantMode=SimpleNamespace(FP8_PER_TENSOR="tensor", FP8_PER_TOKEN_HEAD="token"),
    decode_attention_fwd=decode_attention_fwd,
    BatchDecodeWithPagedKVCacheWrapper=BatchDecodeWithPagedKVCacheWrapper,
    flash_attn_with_kvcache=flash_attn_with_kvcache,
)
# The manual's limits, and for speed the features that the sweep would find missing by itself.
DECODE = {"caches": ("tensor", "float"), "skip": ("multi_token", "fp8_q", "packed", "hnd")}
ADAPTERS = {
    "vllm": ({}, {"caches": ("tensor", "token", "float")}),
    "sglang": ({"lse_includes_sinks": False}, DECODE),
    "flashinfer": ({"lse_base": 2}, DECODE | {"skip": ("multi_token", "fp8_q", "packed", "sinks")}),
    "fa3_kvcache": (
        {"recipe": "fa3"},
        {"caches": ("tensor", "head"), "quantized": True, "skip": ("packed", "hnd", "sinks")},
    ),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapter(name):
    exec(next(code for code in EXAMPLES.values() if f"def {name}(module" in code), found := {})
    ref, limits = partial(reference.paged_attention, **ADAPTERS[name][0]), ADAPTERS[name][1]
    small = {"device": "cpu", "max_length": 40, "dims": 32, "count": 0, "repeats": 1}
    report = sweep(ref, found[name](LIBRARY), **small, **limits, page_sizes=(16, 64))
    assert (report.ok, report.cases_run) == (True, 16), report
