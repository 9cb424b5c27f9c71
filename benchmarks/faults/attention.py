"""FP8 attention in numpy: the inputs' cast, sequences and heads, with their faults."""

from itertools import pairwise

import numpy as np

from tests.sound import flash as policies
from tests.sound.inputs import Case, Operand

from . import flash
from .numerics import (
    DTYPES,
    F32,
    amax,
    amax_scales,
    as_if_contiguous,
    cast,
    cast_by_amax,
    ceil_to,
    misread,
    rounded,
    scaled_by,
)

_DESCALES_DROPPED = {"k_descale_dropped": "k", "v_descale_dropped": "v", "kv_not_descaled": "kv"}


def packed(x):
    return x if x.ndim == 3 else x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def sequences(x, offsets):
    """The slice of `packed(x)` that each sequence takes."""
    offsets = np.arange(len(x) + 1) * x.shape[1] if offsets is None else offsets
    return [slice(int(start), int(stop)) for start, stop in pairwise(offsets)]


def shaped_lse(lse, q):
    """A (token, head) LSE as (head, token) or (batch, head, seq)."""
    return np.ascontiguousarray(lse.reshape(q.shape[:-1]).swapaxes(-1, -2))


def cast_input(x, spans, scaling, format="e4m3", arithmetic="x * s"):
    """Packed FP8 values, and their (sequence, head) descales."""
    x = packed(x).astype(F32)
    values, descales = np.zeros(x.shape, F32), np.ones((len(spans), x.shape[1]), F32)
    for index, span in enumerate(spans):
        top = amax(x) if scaling == "tensor" else amax(x[span], axis=(0, 2))
        scaled, descale = scaled_by(x[span], *amax_scales(top, format), arithmetic)
        values[span], descales[index] = rounded(scaled, format), descale.reshape(-1)
    return values, descales


def _operands(inputs, spans, scaling, arithmetic, fault):
    format = {"inputs_cast_to_fnuz": "e4m3fnuz", "inputs_cast_to_e5m2": "e5m2"}.get(fault, "e4m3")
    values, descales = {}, {}
    for name, x in inputs.items():
        if fault == "q_strides_ignored" and name == "q":
            x = as_if_contiguous(x)
        x, descale = cast_input(x, spans[name], scaling, format, arithmetic)
        if fault == "fnuz_read_as_fn" and name in ("k", "v"):
            x, descale = misread(x / 2, "e4m3fnuz", "e4m3"), descale * 2
        if fault == "fn_read_as_fnuz" and name in ("k", "v"):
            x = misread(x, "e4m3", "e4m3fnuz")
        if name in _DESCALES_DROPPED.get(fault, ""):
            descale[:] = 1
        if fault == "v_descale_of_first_head" and name == "v":
            descale[:] = descale[:, :1]
        if fault == "v_of_one_split_scaled" and name == "v":
            for span in spans[name]:
                x[span][64:128] *= 2
        values[name], descales[name] = x, descale
    return values, descales


def _loaded_queries(q, span, fault):
    if fault != "offset_wraps":
        return q[span]
    start = np.int64(span.start * q.shape[1] * q.shape[2]).astype(np.int16)
    return q.take(int(start) + np.arange(q[span].size), mode="wrap").reshape(q[span].shape)


def _loaded_keys(x, span, tile, fault, beyond):
    """The rows of one head of K or V that the forward loads; memory past the end holds `beyond`."""
    length = span.stop - span.start
    if fault == "key_tail_dropped":
        return x[span][: length // tile * tile]
    if fault == "tile_reads_next_sequence":
        return x[span.start : span.start + ceil_to(length, tile)]
    if fault == "keys_of_first_sequence":
        return x[:length]
    if fault in ("key_tail_not_masked", "v_tail_not_masked"):
        fill = beyond if fault == "v_tail_not_masked" else 0
        return np.pad(x[span], ((0, -length % tile), (0, 0)), constant_values=fill)
    return x[span]


def _stored_rows(span, tile, fault):
    length = span.stop - span.start
    if fault == "query_tail_unwritten":
        length = length // tile * tile
    start = 0 if fault == "store_lacks_sequence_offset" else span.start
    return slice(start, start + length), slice(length)


def _misplace_empty_lse(lse, q_spans, k_spans):
    """Write the -inf of each sequence without keys where a dense batch would have it."""
    longest, heads = max(span.stop - span.start for span in q_spans), lse.shape[1]
    for index, (rows, keys) in enumerate(zip(q_spans, k_spans, strict=True)):
        if keys.start == keys.stop and rows.start < rows.stop:
            starts = (index * heads + np.arange(heads)[:, None]) * longest
            lse.T.flat[(starts + np.arange(rows.stop - rows.start)).ravel() % lse.size] = -np.inf


@np.errstate(all="ignore")
def attention(
    q, k, v, *, dout, causal=False, softmax_scale=None, window=None, cu_seqlens_q=None,
    cu_seqlens_k=None, scaling="head", tile=64, splits=1, ds_format="e4m3", dtype="fp32",
    arithmetic="x * s", fault=None,
):  # fmt: skip
    """Out, LSE and the gradients. The inputs get one scale for each "head" or "tensor"."""
    q_spans, k_spans = sequences(q, cu_seqlens_q), sequences(k, cu_seqlens_k)
    spans = {"q": q_spans, "k": k_spans, "v": k_spans, "dout": q_spans}
    x, descales = _operands(
        {"q": q, "k": k, "v": v, "dout": dout}, spans, scaling, arithmetic, fault
    )
    if softmax_scale is None or fault == "softmax_scale_ignored":
        softmax_scale = q.shape[-1] ** -0.5
    settings = F32(softmax_scale), causal, window or (-1, -1), tile, splits, ds_format, fault
    heads, kv_heads = q.shape[-2], k.shape[-2]
    group, longest = heads // kv_heads, max((s.stop - s.start for s in q_spans), default=0)
    out, lse = np.empty(x["dout"].shape, F32), np.zeros(x["q"].shape[:2], F32)
    dq, dk, dv = (np.zeros(x[name].shape, F32) for name in "qkv")

    for index, (rows, keys) in enumerate(zip(q_spans, k_spans, strict=True)):
        queries = _loaded_queries(x["q"], rows, fault)
        for h in range(heads):
            g = h % kv_heads if fault == "head_modulo" else h // group
            descale = {n: d[index, g if n in ("k", "v") else h] for n, d in descales.items()}
            tensors = queries[:, h], x["k"][keys, g], x["v"][keys, g], x["dout"][rows, h]
            head = flash.Head(*tensors, descale, *settings)
            head_out, lse[rows, h] = flash.forward(
                head,
                _loaded_keys(x["k"][:, g], keys, tile, fault, 0),
                _loaded_keys(x["v"][:, g], keys, tile, fault, np.nan),
            )
            target, source = _stored_rows(rows, tile, fault)
            out[target, h] = head_out[source]
            dq[rows, h], head_dk, head_dv = flash.backward(head, head_out, lse[rows, h])
            for total, share in ((dk[keys, g], head_dk), (dv[keys, g], head_dv)):
                if fault == "gqa_last_head_wins":
                    total[:] = 0
                total += share / group if fault == "gqa_mean" else share
        if fault == "padding_chunk_dirty" and ceil_to(len(queries), tile) < longest:
            dv[keys] += np.empty(dv[keys].shape, F32)

    if fault == "empty_lse_at_dense_offset" and cu_seqlens_q is not None:
        _misplace_empty_lse(lse, q_spans, k_spans)
    if fault == "one_channel_scaled":
        out[..., 5] *= 3
    if fault == "half_the_channels_zero":
        out[..., out.shape[-1] // 2 :] = 0
    if fault == "lse_in_base_2":
        lse *= flash.LOG2_E
    results = {"out": (out, dout), "dq": (dq, q), "dk": (dk, k), "dv": (dv, v)}
    results = {n: y.reshape(like.shape).astype(DTYPES[dtype]) for n, (y, like) in results.items()}
    if fault == "lse_stored_heads_last":
        return results | {"lse": lse.reshape(shaped_lse(lse, q).shape)}
    return results | {"lse": shaped_lse(lse, q)}


def policy_attention(
    q, k, v, *, dout, causal=False, softmax_scale=None, cu_seqlens_q=None, cu_seqlens_k=None,
    scaling="tensor", **policy,
):  # fmt: skip
    """The tests' own sound attention, under a `Policy` with these fields."""
    if scaling != "tensor":
        raise ValueError(f"scaling must be 'tensor', got {scaling!r}")
    casts = map(cast_by_amax, (q, k, v, dout))
    operands = [Operand(cast(x).view(np.uint8), float(descale), "e4m3") for x, descale in casts]
    options = {"causal": causal, "softmax_scale": softmax_scale}
    if cu_seqlens_q is not None:
        options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return policies.attention(Case(*operands, options), policies.Policy(**policy))
