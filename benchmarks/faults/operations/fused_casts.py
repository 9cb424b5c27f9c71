"""RMSNorm and SwiGLU fused with a cast, in numpy, with their faults."""

from dataclasses import replace

import numpy as np

from ..entry import Entry
from ..numerics import DTYPES, F32, rounded
from ..oracles import Truth
from ..problems import Problem, _length, _matrix, _pick
from ..quantize import quantize
from ..scales import dequantized, spread, swizzle

GPT_OSS = {"limit": 7.0, "alpha": 1.702, "beta": 1.0, "interleaved": True}


def rounding_to(dtype):
    return lambda x: x if dtype == "fp32" else rounded(x, dtype)


def _cast(y, fault, arithmetic, format="e4m3", block=-1, rule="amax"):
    own = fault if fault == "scale_stored_for_descale" else None
    out = quantize(y, format=format, block=block, rule=rule, arithmetic=arithmetic, fault=own)
    descale = out.descale
    if fault == "descales_column_major":
        descale = descale.T.reshape(descale.shape)
    elif fault == "descales_swizzled":
        descale = swizzle(descale)[: descale.size].reshape(descale.shape)
    elif fault == "descales_not_swizzled":
        flat = np.zeros_like(swizzle(descale))
        flat[: descale.size] = descale.ravel()
        return replace(out, descale=flat, scale_layout="128x4")
    elif fault == "descale_of_previous_group":
        descale = np.roll(descale, 1, -1)
    elif fault == "amax_of_first_group":
        descale = np.repeat(descale[:, :1], descale.shape[1], 1)
        scaled = y / spread(descale, block, y.shape)
        return replace(
            out, codes=rounded(scaled).astype(DTYPES[format]).view(np.uint8), descale=descale
        )
    return replace(out, descale=descale)


def _normed(x, weight, residual, eps, narrow, fault=None):
    total = x if residual is None else x + residual
    h = x if fault == "residual_not_added" else narrow(total)
    if fault == "mean_subtracted":
        h = h - h.mean(-1, keepdims=True)
    squares, count = h * h, h.shape[-1]
    if fault == "tail_left_out_of_rms":
        squares = squares[..., : count // 128 * 128]
    if fault == "divided_by_tile_width":
        count = 2 ** int(np.ceil(np.log2(count)))
    mean = squares.sum(-1, keepdims=True) / count
    roots = {
        "eps_outside_root": np.sqrt(mean) + eps,
        "eps_before_mean": np.sqrt(mean + eps / count),
        "eps_1e_5": np.sqrt(mean + 1e-5),
    }
    weight = weight + 1 if fault == "weight_plus_one" else weight
    return narrow(narrow(h / roots.get(fault, np.sqrt(mean + eps))) * weight), total


@np.errstate(all="ignore")
def rms_norm_quantize(
    x, weight, *, residual=None, eps=1e-6, dtype="fp32", arithmetic="x * s", fault=None, **cast
):
    """With a 16-bit `dtype`, every step is rounded to it."""
    x, weight = x.astype(F32), weight.astype(F32)
    y, total = _normed(x, weight, residual, eps, rounding_to(dtype), fault)
    results = {"out": _cast(y, fault, arithmetic, **cast)}
    if residual is not None:
        results["residual"] = (x if fault == "residual_not_stored" else total).astype(DTYPES[dtype])
    return results


def gated(x, narrow=np.asarray, fault=None, activation="silu", **options):
    options = (GPT_OSS if activation == "swigluoai" else {}) | options
    limit, alpha, beta = (
        options.get("limit", np.inf),
        options.get("alpha", 1),
        options.get("beta", 0),
    )
    interleaved = options.get("interleaved", False) and fault != "interleaving_ignored"
    gate, up = (x[..., 0::2], x[..., 1::2]) if interleaved else np.split(x, 2, -1)
    if fault == "gate_and_up_swapped":
        gate, up = up, gate
    if fault not in ("clamp_dropped", "gate_not_clamped"):
        gate = np.minimum(gate, limit)
    if fault != "clamp_dropped":
        up = np.clip(up, -np.inf if fault == "up_clamped_above_only" else -limit, limit)
    alpha, beta = (
        (1 if fault == "alpha_dropped" else alpha),
        (0 if fault == "beta_dropped" else beta),
    )
    sigmoid = narrow(1 / (1 + np.exp(-narrow(alpha * gate))))
    return narrow(narrow(gate * sigmoid) * narrow(up + beta))


@np.errstate(all="ignore")
def swiglu_quantize(x, *, dtype="fp32", arithmetic="x * s", fault=None, **options):
    cast = {name: options.pop(name) for name in ("format", "block", "rule") if name in options}
    return _cast(
        gated(x.astype(F32), rounding_to(dtype), fault, **options), fault, arithmetic, **cast
    )


def _rows(rng, seed, longer, halves=1):
    rows, width = _length(rng, 140, longer), _pick(rng, 256, 384, 512, 200, 456, 1024)
    return rounded(_matrix(rng, seed, rows, halves * width), "bf16")


def _norm_problem(rng, seed, entry, longer):
    """In half of the problems some rows are small, as the embeddings that a first layer gets."""
    x, keywords = _rows(rng, seed, longer), dict(entry.options)
    sizes = 2.0 ** -rng.integers(0, _pick(rng, 1, 13), (len(x), 1))
    x = (x * sizes).astype(F32)
    if rng.random() < 0.5:
        keywords["residual"] = rounded(_matrix(rng, seed, *x.shape) * sizes, "bf16")
    weight = rounded(_pick(rng, 1, 0.1) * rng.normal(1, 0.3, x.shape[1]), "bf16")
    return Problem((x, weight), keywords, (x, weight))


def _swiglu_problem(rng, seed, entry, longer):
    x = _rows(rng, seed, longer, halves=2) * F32(_pick(rng, 1, 2, 4))
    return Problem((x,), dict(entry.options), (x,))


def _truth(exact, sound):
    baseline = {name: dequantized(x) if name == "out" else x for name, x in sound.items()}
    return Truth(exact, exact, baseline)


@np.errstate(all="ignore")
def _norm_truth(problem):
    (x, weight), residual = (
        (t.astype(float) for t in problem.inputs),
        problem.keywords.get("residual"),
    )
    y, total = _normed(x, weight, residual, 1e-6, np.asarray)
    exact = {"out": y} | ({} if residual is None else {"residual": total})
    return _truth(exact, rms_norm_quantize(*problem.inputs, **problem.keywords, dtype="bf16"))


@np.errstate(all="ignore")
def _swiglu_truth(problem):
    exact = {"out": gated(problem.inputs[0].astype(float), **problem.keywords)}
    return _truth(
        exact, {"out": swiglu_quantize(*problem.inputs, **problem.keywords, dtype="bf16")}
    )


_GROUPS, _MX = {"block": 128}, {"block": 32, "rule": "mx_rceil"}
_CLAMPED = {"limit": 7.0}
_NORM = Entry("", "rms_norm_quantize", rms_norm_quantize, problem=_norm_problem, truth=_norm_truth)
_SWIGLU = Entry(
    "", "swiglu_quantize", swiglu_quantize, problem=_swiglu_problem, truth=_swiglu_truth
)

ENTRIES = (
    *(
        entry
        for each in (_NORM, _SWIGLU)
        for entry in (
            each.sound("float32"),
            each.sound("bf16_steps", _GROUPS, dtype="bf16", arithmetic="x / d"),
            each.sound("mx_bf16_steps", _MX, dtype="bf16"),
            each.sound("tensor_e5m2", {"format": "e5m2", "block": None}, dtype="bf16"),
            each.faulty("descales_column_major", "scale_layout", _GROUPS, dtype="bf16"),
            each.faulty("descale_of_previous_group", "scale_layout", _GROUPS),
            each.faulty("descales_swizzled", "scale_layout", _MX, dtype="bf16"),
        )
    ),
    _NORM.faulty("descales_not_swizzled", "scale_layout", _MX),
    _NORM.faulty("scale_stored_for_descale", "gain"),
    _NORM.faulty("eps_outside_root", "epsilon", dtype="bf16"),
    _NORM.faulty("eps_before_mean", "epsilon", _GROUPS),
    _NORM.faulty("eps_1e_5", "epsilon", dtype="bf16"),
    _NORM.faulty("mean_subtracted", "norm", dtype="bf16"),
    _NORM.faulty("weight_plus_one", "norm", _GROUPS),
    _NORM.faulty("divided_by_tile_width", "tail gain", dtype="bf16"),
    _NORM.faulty("tail_left_out_of_rms", "tail"),
    _NORM.faulty("residual_not_added", "residual", _GROUPS, dtype="bf16"),
    _NORM.faulty("residual_not_stored", "residual", dtype="bf16"),
    _SWIGLU.sound("gpt_oss_bf16_steps", GPT_OSS | _MX, dtype="bf16"),
    _SWIGLU.faulty("amax_of_first_group", "scale_layout saturation", _GROUPS, dtype="bf16"),
    _SWIGLU.faulty("gate_and_up_swapped", "gate_order", _GROUPS, dtype="bf16"),
    _SWIGLU.faulty("interleaving_ignored", "gate_order", GPT_OSS),
    _SWIGLU.faulty("clamp_dropped", "clamp", GPT_OSS, dtype="bf16"),
    _SWIGLU.faulty("gate_not_clamped", "clamp", _CLAMPED | _GROUPS),
    _SWIGLU.faulty("up_clamped_above_only", "clamp", _CLAMPED, dtype="bf16"),
    _SWIGLU.faulty("alpha_dropped", "activation", GPT_OSS),
    _SWIGLU.faulty("beta_dropped", "activation", GPT_OSS, dtype="bf16"),
)
