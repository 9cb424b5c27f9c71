"""FP8 flash attention for one query head of one sequence, with its faults of arithmetic."""

from dataclasses import dataclass

import numpy as np

from tests.sound import hopper

from .numerics import F32, cast_by_amax, rounded, tiles, truncated

LOG2_E = F32(np.log2(np.e))
_P_SCALES = {"p_unscaled": 1, "p_scale_too_large": 1024}


@dataclass(frozen=True)
class Head:
    """FP8 values without their descales, and the choices of the kernel that runs on them."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    dout: np.ndarray
    descale: dict
    softmax_scale: float
    causal: bool
    window: tuple
    tile: int
    splits: int
    ds_format: str
    fault: str | None


def _visible(head, keys, backward):
    """The mask on `keys` keys, which are more than the head's own if a tile overruns."""
    fault, (left, right) = head.fault, head.window
    shift = len(head.k) - len(head.q)
    if fault == "top_left_mask" or (backward and fault == "backward_top_left_mask"):
        shift = 0
    ahead = np.arange(keys) - (np.arange(len(head.q))[:, None] + shift)
    seen = np.ones(ahead.shape, bool)
    if head.causal:
        late = fault == "causal_one_late" or (backward and fault == "backward_causal_one_late")
        seen &= ahead <= late
    if left >= 0:
        seen &= -ahead <= left + (fault == "window_one_too_wide")
    if right >= 0:
        seen &= ahead <= right
    return seen


def _scores(head, k, backward=False):
    s = head.q @ k.T * (head.descale["q"] * head.descale["k"] * head.softmax_scale)
    if head.fault == "exp2_without_log2e":
        s /= LOG2_E
    hidden = F32(-5e4 if head.fault == "finite_mask_value" else -np.inf)
    return np.where(_visible(head, len(k), backward), s, hidden)


def _origin(top):
    return np.where(np.isneginf(top), F32(0), top)


def _times_v(p, v, fault):
    scale = F32(_P_SCALES.get(fault, 256))
    p8 = truncated(p * scale) if fault == "p_truncated" else rounded(p * scale)
    return (hopper.dot(p8, v) if fault == "never_promoted" else p8 @ v) / scale


def _online(s, v, tile, fault):
    """Out and LSE, a column, from the keys of one split."""
    top = np.full((len(s), 1), 0 if fault == "running_max_starts_at_zero" else -np.inf, F32)
    total, acc = np.zeros_like(top), np.zeros((len(s), v.shape[1]), F32)
    for keys in tiles(len(v), max(len(v), 1) if fault == "never_promoted" else tile):
        new_top = np.maximum(top, s[:, keys].max(axis=1, keepdims=True))
        p, rescale = np.exp(s[:, keys] - _origin(new_top)), np.exp(top - _origin(new_top))
        if fault != "sum_not_rescaled":
            total *= rescale
        if fault != "output_not_rescaled":
            acc *= rescale
        total += p.sum(axis=1, keepdims=True)
        acc += _times_v(p, v[keys], fault)
        top = new_top
    lse = top + np.log(total)
    if fault == "p_normalised_then_unscaled":
        return rounded(np.exp(s - _origin(lse))) @ v, lse
    return acc / np.where(total == 0, F32(1), total), lse


def _merge(parts, fault):
    outs, lses = map(np.stack, zip(*parts, strict=True))
    if fault == "merge_base_2_lse":
        lses = lses * LOG2_E
    top = _origin(lses.max(axis=0))
    weights = np.exp(lses - top)
    total = weights.sum(axis=0)
    if fault == "merge_unweighted":
        return outs.mean(axis=0), top + np.log(total)
    return (weights * outs).sum(axis=0) / np.where(total == 0, F32(1), total), top + np.log(total)


def forward(head, k, v):
    """Out and LSE, from the keys and values that the forward loads."""
    s, fault = _scores(head, k), head.fault
    if fault == "v_tail_not_masked":
        s[:, len(head.k) :] = -np.inf
    span = head.tile * max(1, -(-len(k) // (head.tile * head.splits)))
    parts = []
    for keys in tiles(len(k), span) or [slice(0, 0)]:
        scores, descale = s[:, keys], head.descale["v"]
        if fault == "split_not_descaled" and parts:
            scores, descale = scores / head.descale["k"], F32(1)
        out, lse = _online(scores, v[keys], head.tile, fault)
        parts.append((out * descale, lse))
    out, lse = _merge(parts, fault)
    return out, lse[:, 0]


def _summed(x, b, tile, format, scaled=True):
    """`x @ b`, with each tile of `x` cast by its own amax."""
    acc = np.zeros((len(x), b.shape[1]), F32)
    for part in tiles(len(b), tile):
        x8, descale = cast_by_amax(x[:, part], format) if scaled else (rounded(x[:, part]), 1)
        acc += x8 @ b[part] * descale
    return acc


def backward(head, out, lse):
    """dQ, and this query head's shares of dK and dV."""
    fault, descale, tile = head.fault, head.descale, head.tile
    if fault == "backward_reads_base_2_lse":
        lse = lse * LOG2_E
    p = np.exp(_scores(head, head.k, backward=True) - _origin(lse)[:, None])
    delta = (out * head.dout).sum(axis=1, keepdims=True) * descale["dout"]
    if fault == "delta_dropped":
        delta = 0
    ds = p * (head.dout @ head.v.T * descale["v"] * descale["dout"] - delta)
    ds_for_dq = ds + p * delta if fault == "delta_dropped_from_dq" else ds
    scaled = fault != "ds_unscaled"
    rows = slice(len(p) // tile * tile if fault == "dkdv_query_tail_dropped" else None)

    dq = _summed(ds_for_dq, head.k, tile, head.ds_format, scaled) * descale["k"]
    dk = _summed(ds[rows].T, head.q[rows], tile, head.ds_format, scaled)
    dk *= descale["k" if fault == "dk_takes_k_descale" else "q"]
    dv = _summed(p[rows].T, head.dout[rows], tile, "e4m3", fault != "backward_p_unscaled")
    if fault != "dk_lacks_softmax_scale":
        dk *= head.softmax_scale
    if fault == "dkdv_key_tail_zero":
        dk[len(dk) // tile * tile :] = dv[len(dv) // tile * tile :] = 0
    return dq * head.softmax_scale, dk, dv * descale["dout"]
