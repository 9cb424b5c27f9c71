"""Scaled and grouped FP8 matmuls in numpy, with their faults."""

import math

import numpy as np

from tests.sound import hopper

from . import scales
from .numerics import DTYPES, F32, cast, ceil_to, race_generator, rounded, tiles, truncated

_TILE = 64  # Rows and columns of the output that one program computes.
_MISREAD_AS = {"fn_read_as_fnuz": "e4m3fnuz", "e4m3_read_as_e5m2": "e5m2"}
_erf = np.vectorize(math.erf, otypes=[np.float64])


def activate(y, activation):
    if activation == "relu":
        return np.maximum(y, 0)
    if activation == "gelu":
        return (y / 2 * (1 + _erf(y / math.sqrt(2)))).astype(y.dtype)
    if activation == "gelu_tanh":
        return y / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))
    return y


def group_rows(shape, group_sizes=None, valid_rows=None, group_ids=None):
    """The rows of each group, counted through an `a` of this shape as if it were a matrix."""
    if valid_rows is not None:
        return [g * shape[1] + np.arange(count) for g, count in enumerate(valid_rows)]
    if group_ids is not None:
        ids = np.asarray(group_ids)
        return [np.flatnonzero(ids == g) for g in range(ids.max(initial=-1) + 1)]
    ends = np.cumsum(group_sizes)
    return [np.arange(end - size, end) for size, end in zip(group_sizes, ends, strict=True)]


def as_matrix(x):
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _step(a, b, promote, fault):
    """How many products are summed before the descales are applied."""
    depth = min(scales.block_sizes(x.block, x.codes.shape)[-1] for x in (a, b))
    return depth if fault == "fast_accumulation" else min(depth, promote)


def _product(a, a_descale, b, b_descale, step, tensor_core, fault):
    depth = a.shape[1]
    if fault == "k_tail_dropped":
        depth = depth // 128 * 128
    acc = np.zeros((len(a), len(b)), F32)
    parts, stale_part, stale_row = tiles(depth, step), None, None
    if fault == "race_stale_scale" and len(parts) > 1 and len(a):
        rng = race_generator()
        if rng.random() < 0.7:
            stale_part, stale_row = parts[rng.integers(1, len(parts))], rng.integers(len(a))
    for part in parts:
        left, right = a[:, part], b[:, part].T
        sums = hopper.dot(left, right) if tensor_core else left @ right
        if fault == "partial_sums_clamped_to_fp16":
            sums = rounded(sums, "fp16")
        descale = a_descale[:, part.start, None] * b_descale[:, part.start]
        if part == stale_part:
            stale = a_descale[stale_row, part.start - step]
            descale[stale_row, :_TILE] = stale * b_descale[:_TILE, part.start]
        acc += sums * descale
        if fault == "bf16_accumulator":
            acc = rounded(acc, "bf16")
    return acc


def _fp8_output(y, format, fault):
    if fault == "output_not_clamped":
        return y.astype(DTYPES[format])
    return cast(truncated(y, format) if fault == "output_truncated" else y, format)


@np.errstate(all="ignore")
def scaled_matmul(
    a, b, *, bias=None, activation=None, out_format=None, out_scale=None, promote=128,
    tensor_core=False, dtype="bf16", fault=None,
):  # fmt: skip
    """`a @ b.T` and its epilogue. With `tensor_core`, the partial sums are Hopper's."""
    a_descale, b_descale = scales.descales(a, fault), scales.descales(b, fault)
    if fault == "b_descale_dropped":
        b_descale = np.ones_like(b_descale)
    left, right = scales.values(a), scales.values(b, _MISREAD_AS.get(fault))
    y = _product(left, a_descale, right, b_descale, _step(a, b, promote, fault), tensor_core, fault)
    if bias is not None:
        y += np.asarray(bias, F32)
    y = activate(y, activation)
    if out_scale is not None and fault != "out_scale_dropped":
        y = y * np.asarray(out_scale, F32).reshape(())

    if fault == "column_pairs_swapped":
        y = y[:, np.minimum(np.arange(y.shape[1]) ^ 1, y.shape[1] - 1)]
    elif fault == "row_tail_unwritten":
        whole = len(y) // _TILE * _TILE
        y[whole:] = np.empty(y[whole:].shape, F32)
    elif fault == "last_tile_never_scheduled" and y.size:
        y[ceil_to(len(y), _TILE) - _TILE :, ceil_to(y.shape[1], _TILE) - _TILE :] = 0
    if out_format in ("e4m3", "e5m2"):
        return _fp8_output(y, out_format, fault)
    if dtype == "fp16" and np.abs(y).max(initial=0) > 65504:
        dtype = "bf16"
    return y.astype(DTYPES[out_format or dtype])


def _assignments(rows, fault):
    """(group whose weights are read, rows) for each piece of work."""
    work = [(g, own) for g, own in enumerate(rows) if len(own)]
    if fault == "empty_groups_not_counted":
        return [(g, own) for g, (_, own) in enumerate(work)]
    if fault == "boundary_row_in_previous_group":
        return work + [(work[i][0], own[:1]) for i, (_, own) in enumerate(work[1:])]
    if fault == "group_tail_unwritten":
        return [(g, own[: len(own) // _TILE * _TILE]) for g, own in work]
    if fault == "tile_takes_group_of_first_row":
        first = {}
        pieces = [(g, own[own // _TILE == t], t) for g, own in work for t in set(own // _TILE)]
        return [(first.setdefault(t, g), own) for g, own, t in pieces]
    return work


@np.errstate(all="ignore")
def grouped_matmul(
    a, b, *, group_sizes=None, valid_rows=None, group_ids=None, promote=128, tensor_core=False,
    dtype="bf16", fault=None,
):  # fmt: skip
    """Each group's rows of `a` times its `b[g].T`. Rows of padding are zeros."""
    left, a_descale = as_matrix(scales.values(a)), as_matrix(scales.descales(a, fault))
    right, b_descale = scales.values(b), scales.descales(b, fault)
    rows = group_rows(a.codes.shape, group_sizes, valid_rows, group_ids)
    out, step = np.zeros((len(left), right.shape[1]), F32), _step(a, b, promote, fault)
    for own in rows:
        out[own] = np.empty(out[own].shape, F32)
    for g, own in _assignments(rows, fault):
        weights = right[g]
        if fault == "race_next_group" and g + 1 < len(right) and weights.size:
            rng, weights = race_generator(), weights.copy()
            if rng.random() < 0.5:
                part = rng.choice(tiles(weights.shape[1], 128))
                weights[:_TILE, part] = right[g + 1, :_TILE, part]
        descale = b_descale[0 if fault == "descales_of_first_group" else g]
        out[own] = _product(left[own], a_descale[own], weights, descale, step, tensor_core, fault)
    return out.reshape(*a.codes.shape[:-1], right.shape[1]).astype(DTYPES[dtype])
