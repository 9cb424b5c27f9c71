"""Attention with a mask, a bias and sinks, in FP8 and in bf16. The labels are model-labelled."""

from dataclasses import replace
from functools import partial

import numpy as np

from .. import problems
from ..attention import packed, sequences, shaped_lse
from ..entry import Entry
from ..numerics import DTYPES, F32, cast_by_amax, rounded
from ..oracles import Truth

LOG2_E = float(np.log2(np.e))


def _part(x, name, sequence, head, group, size, fault):
    """One head's (query, key) part of a mask or a bias, as a view."""
    x = x.reshape((1,) * (4 - x.ndim) + x.shape)
    head = {f"{name}_of_first_head": 0, f"{name}_of_kv_head": head // group}.get(fault, head)
    sequence = 0 if fault == f"{name}_of_first_sequence" else sequence
    x = x[sequence % x.shape[0], head % x.shape[1], : size[0], : size[1]]
    return x.T if fault == f"{name}_transposed" and size[0] == size[1] else x


def _scores(dots, seen, mask, bias, scale, softcap, fault):
    """The logits, and the softcap's derivative."""
    if fault == "bias_scaled":
        bias = bias * scale
    if fault == "bias_without_log2e":
        bias = bias / LOG2_E
    early, late = (bias, 0) if fault == "bias_before_softcap" else (0, bias)
    s, slope = dots + early, 1
    if softcap and fault.startswith("softcap"):
        softcap *= {"softcap_ignored": 0, "softcap_in_base_2": 1 / LOG2_E}.get(fault, 1)
    if softcap:
        s, slope = softcap * np.tanh(s / softcap), 1 - np.tanh(s / softcap) ** 2
    s = s + (0 if fault == "bias_ignored" else late)
    if mask is not None and fault == "mask_added":
        s = s + mask
    elif mask is not None and fault != "mask_ignored":
        seen = seen & (~mask if fault == "mask_inverted" else mask)
    return np.where(seen, s, -np.inf), slope


def _sink(sinks, head, group, scale, softcap, fault):
    if sinks is None or fault == "sinks_ignored":
        return -np.inf
    sink = float(sinks[head // group if fault == "sinks_of_kv_head" else head])
    if fault == "sinks_capped" and softcap:
        return softcap * float(np.tanh(sink / softcap))
    return sink * {"sinks_scaled": scale, "sinks_without_log2e": 1 / LOG2_E}.get(fault, 1)


def _forward(s, v, sink, cast, keep, splits, sink_first, fault):
    """Each split has its own maximum, and `keep` rounds its output. Gives out, the LSE, and the
    LSE of the keys alone."""
    outs, totals, alone = [], [], []
    for index, keys in enumerate(np.array_split(np.arange(len(v)), splits)):
        own = sink if fault == "sinks_once_a_split" or (sink_first and not index) else -np.inf
        top = s[:, keys].max(1, keepdims=True, initial=own)
        top = np.where(np.isneginf(top), 0, top)
        u = np.exp(s[:, keys] - top)
        total = u.sum(1, keepdims=True) + np.exp(own - top)
        outs.append(keep(cast(u) @ v[keys] / np.where(total > 0, total, 1)))
        totals.append(top + np.log(total))
        alone.append(top + np.log(u.sum(1, keepdims=True)))
    lse = np.logaddexp.reduce(totals)
    if not sink_first and fault != "sinks_once_a_split":
        lse = np.logaddexp(lse, sink)
    safe = np.where(np.isneginf(lse), 0, lse)
    out = sum(np.exp(total - safe) * x for total, x in zip(totals, outs, strict=True))
    if fault == "mask_empty_rows_nan" and len(v):
        out = np.where(np.isneginf(lse), np.nan, out)
    return out, lse, np.logaddexp.reduce(alone)


def _casts(format):
    """Those of P, of dS, and of an operand or a partial result."""
    if format == "e4m3":
        return lambda p: rounded(p * 256) / 256, lambda x: np.multiply(*cast_by_amax(x)), np.asarray
    return (np.asarray if format is None else partial(rounded, format=format),) * 3


@np.errstate(all="ignore")
def attention(
    q, k, v, *, dout, causal=False, softmax_scale=None, window=None, softcap=None,
    cu_seqlens_q=None, cu_seqlens_k=None, mask=None, bias=None, sinks=None, dlse=None, recipe=None,
    alibi_slopes=None, format="e4m3", splits=1, sink_first=False, prescaled=False, fault=None,
):  # fmt: skip
    """P and dS are rounded to `format`; with None, all is float64. `recipe` is the reference's."""
    fault, wide = (fault or "").removeprefix("terms_"), F32 if format else np.float64
    cast_p, cast_ds, keep = _casts(format)
    given = {"q": q, "k": k, "v": v, "dout": dout}
    x = {name: keep(packed(y).astype(wide)) for name, y in given.items()}
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    heads, group = q.shape[-2], q.shape[-2] // k.shape[-2]
    left, right = (np.inf if side < 0 else side for side in window or (-1, -1))
    out, dq, dk, dv = (np.zeros(x[name].shape, wide) for name in ("dout", "q", "k", "v"))
    lse, dsinks = np.zeros(out.shape[:2], wide), np.zeros(heads, wide)
    dbias = np.zeros(np.shape(bias), wide)
    dlse = np.zeros_like(lse) if dlse is None else dlse.swapaxes(-1, -2).reshape(lse.shape)
    spans = zip(sequences(q, cu_seqlens_q), sequences(k, cu_seqlens_k), strict=True)
    for index, (rows, keys) in enumerate(spans):
        size = m, n = rows.stop - rows.start, keys.stop - keys.start
        ahead = np.arange(n) - np.arange(n - m, n)[:, None]
        seen = (ahead >= -left) & (ahead <= (0 if causal else right))
        for h in range(heads if m else 0):
            qh, do = x["q"][rows, h], x["dout"][rows, h]
            kh, vh = x["k"][keys, h // group], x["v"][keys, h // group]
            part = partial(_part, sequence=index, head=h, group=group, size=size, fault=fault)
            own_mask = None if mask is None else part(mask, "mask")
            own_bias = 0 if bias is None else part(bias, "bias").astype(wide)
            dots = qh @ kh.T * scale
            if prescaled:  # as in Triton's tutorial
                dots = keep(qh * scale * LOG2_E) @ kh.T / LOG2_E
            s, slope = _scores(dots, seen, own_mask, own_bias, scale, softcap, fault)
            if alibi_slopes is not None and fault != "alibi_ignored":
                term = alibi_slopes[h // group if fault == "alibi_of_kv_head" else h] * abs(ahead)
                s = s - term.astype(wide) * (scale if fault == "alibi_scaled" else 1)
            sink = _sink(sinks, h, group, scale, softcap, fault)
            o, total, alone = _forward(s, vh, sink, cast_p, keep, splits, sink_first, fault)
            out[rows, h] = o * (1.02 if fault == "gain_of_2_percent" else 1)
            lse[rows, h] = (alone if fault == "sinks_not_in_lse" else total)[:, 0]

            total = np.where(np.isneginf(total), 0, total)
            delta = (np.nan_to_num(keep(o)) * do).sum(1, keepdims=True)
            delta -= 0 if fault == "dlse_ignored" else dlse[rows, h, None]
            p = np.exp(s - total)
            terms = p * (do @ vh.T - delta)
            ds = cast_ds(terms if fault == "softcap_without_derivative" else terms * slope)
            dq[rows, h] = ds @ kh * scale
            dk[keys, h // group] += keep(ds.T @ qh * scale)
            dv[keys, h // group] += keep(cast_p(p).T @ do)
            dsinks[h] -= (np.exp(sink - total) * delta).sum()
            if bias is not None and n:
                target = part(dbias, "dbias")
                terms = keep(terms * slope if fault == "dbias_through_softcap" else terms)
                if fault == "dbias_overwritten" and (h == 0 or dbias.shape[-3:-2] == (heads,)):
                    target[:] = 0
                axes = tuple(axis for axis in (0, 1) if target.shape[axis] == 1)
                target += terms.sum(axes, keepdims=True)

    results = {"out": (out, dout), "dq": (dq, q), "dk": (dk, k), "dv": (dv, v)}
    dtype = DTYPES["bf16"] if format else wide
    results = {name: y.reshape(like.shape).astype(dtype) for name, (y, like) in results.items()}
    results |= {} if bias is None else {"dbias": dbias}
    results |= {} if sinks is None else {"dsinks": dsinks}
    return results | {"lse": shaped_lse(lse, q)}


def _problem(needed, rng, seed, entry, longer):
    """One of the benchmark's attention problems, with the `needed` features and perhaps others."""
    problem = problems._attention(rng, seed, entry, longer)
    (q, k, _), keywords = problem.inputs, problem.keywords | entry.options
    spans = sequences(q, keywords.get("cu_seqlens_q")), sequences(k, keywords.get("cu_seqlens_k"))
    m, n = (max(span.stop - span.start for span in side) for side in spans)
    batch, heads = len(spans[0]), q.shape[-2]
    shapes = [(batch, heads, m, n)] * 2 + [
        (batch, 1, m, n),
        (heads, m, n),
        (m, n),
        (batch, 1, 1, n),
    ]
    has = {x for x in ("mask", "bias", "sinks", "softcap", "dlse") if rng.random() < 0.3}
    has |= set(needed.split())
    if "mask" in has:
        mask = rng.random(problems._pick(rng, *shapes)) < problems._pick(rng, 0.3, 0.7, 0.9)
        mask[..., : problems._pick(rng, 0, 0, n // 2)] = False
        keywords["mask"] = mask & (rng.random((*mask.shape[:-1], 1)) < 0.95)
    if "bias" in has:
        bias = rounded(
            rng.standard_normal(problems._pick(rng, *shapes)) * rng.uniform(0.5, 3), "bf16"
        )
        hidden = rng.random(bias.shape) < problems._pick(rng, 0, 0, 0.3)
        keywords["bias"] = np.where(hidden, F32(-np.inf), bias)
    if "sinks" in has:
        keywords["sinks"] = rng.normal(np.log(n) - 1, 2, heads).astype(F32)
    if "softcap" in has:
        keywords["softcap"] = problems._pick(rng, 2.0, 5.0, 30.0)
    if "dlse" in has and "no_dlse" not in has:
        size = np.abs(keywords["dout"]).mean() * 8
        keywords["dlse"] = (shaped_lse(rng.standard_normal(q.shape[:-1]), q) * size).astype(F32)
    if "alibi" in has:
        keywords["alibi_slopes"] = 2 ** (-8 * np.arange(1, heads + 1, dtype=F32) / heads)
    return replace(problem, keywords=keywords)


def _truth(problem):
    exact = attention(*problem.inputs, **problem.keywords, format=None)
    format = "bf16" if problem.keywords["recipe"] == "bf16" else "e4m3"
    baseline = attention(*problem.inputs, **problem.keywords, format=format)
    return Truth(exact, exact, {name: x.astype(np.float64) for name, x in baseline.items()})


def _entry(needed, format="e4m3"):
    return Entry(
        "",
        "attention",
        partial(attention, format=format),
        options={"recipe": "generic" if format == "e4m3" else format},
        problem=partial(_problem, needed),
        truth=_truth,
        limits={"also": ("mask", "bias", "sinks", "softcap", "alibi")},
    )


# Each fault's right first findings, and the features without which it has no effect.
_FAULTS = {
    "mask_ignored": ("mask", "mask"),
    "mask_inverted": ("mask", "mask"),
    "mask_added": ("mask", "mask"),
    "mask_transposed": ("mask", "mask"),
    "mask_of_first_head": ("mask", "mask"),
    "mask_of_first_sequence": ("mask", "mask"),
    "mask_empty_rows_nan": ("mask", "mask"),
    "bias_ignored": ("bias", "bias"),
    "bias_scaled": ("bias", "bias"),
    "bias_without_log2e": ("bias", "bias"),
    "bias_before_softcap": ("bias", "bias softcap"),
    "bias_of_kv_head": ("bias", "bias"),
    "dbias_through_softcap": ("bias", "bias softcap"),
    "dbias_overwritten": ("bias", "bias"),
    "sinks_ignored": ("sinks", "sinks"),
    "sinks_scaled": ("sinks", "sinks"),
    "sinks_without_log2e": ("sinks", "sinks"),
    "sinks_capped": ("sinks", "sinks softcap"),
    "sinks_of_kv_head": ("sinks", "sinks"),
    "sinks_once_a_split": ("sinks", "sinks"),
    "sinks_not_in_lse": ("lse_sinks", "sinks no_dlse"),
    "dlse_ignored": ("missing_delta", "dlse"),
    "softcap_ignored": ("softcap", "softcap"),
    "softcap_in_base_2": ("softcap", "softcap"),
    "softcap_without_derivative": ("softcap", "softcap"),
    "alibi_ignored": ("alibi", "alibi"),
    "alibi_scaled": ("alibi", "alibi"),
    "alibi_of_kv_head": ("alibi", "alibi"),
}
ENTRIES = (
    _entry("mask").sound("terms_fp8"),
    _entry("sinks").sound("terms_fp8_sink_first", sink_first=True, splits=3),
    _entry("alibi softcap").sound("terms_fp8_alibi"),
    _entry("bias", "bf16").sound("terms_bf16"),
    _entry("sinks", "bf16").sound("terms_bf16_prescaled", prescaled=True, splits=4),
    _entry("", "bf16").faulty("terms_gain_of_2_percent", "gain"),
    *(
        _entry(needed, ("e4m3", "bf16")[at % 2]).faulty(f"terms_{fault}", kinds, splits=4)
        for at, (fault, (kinds, needed)) in enumerate(_FAULTS.items())
    ),
)
