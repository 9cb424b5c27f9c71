"""FP8 flash attention in float32 numpy, under any of the roundings that sound kernels use.

Dense tensors are (batch, seq, head, dim) and packed ones (token, head, dim). Query head h reads
KV head h // group. The causal mask is aligned bottom-right. LSE is a natural logarithm, shaped
(batch, head, seq) or (head, token). A row that sees no key has output 0 and LSE -inf.

Loops run over the tiles of the summed axis. Tiles of the other axis do not interact, so they are
computed side by side, each with its own scales.
"""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from . import hopper

FAULTS = ("mask_plus_one", "mask_minus_one", "drop_last_tile")

_F32 = np.float32
_LARGEST = {name: _F32(ml_dtypes.finfo(dtype).max) for name, dtype in hopper.DTYPES.items()}
_LARGEST_POWER_OF_TWO = {"e4m3": _F32(256), "e4m3fnuz": _F32(128)}
_MX_BLOCK = 32
_LEAST_AMAX = _F32(1e-30)  # Keeps every scale finite in float32.
_LOG2_E = _F32(math.log2(math.e))
_LN_2 = _F32(math.log(2))


@dataclass(frozen=True)
class Policy:
    """The choices of one kernel. Tiles are (queries, keys).

    The ways to scale P or dS before its cast:

    - "fixed": by 256, or 128 for e4m3fnuz (P only).
    - "max": by the format's largest value (P only).
    - "tile": by the amax of the tile.
    - "row": by the amax of each row of the tile as the matmul's left operand, which is a query
      for the output and dQ, and a key for dK and dV.
    - "mx": by a power of two that never clips, for each 32 values along the summed axis.
    - "head": by the amax of one query head of one sequence (dS only).
    - "tensor": by the amax of the whole call (backward only), times `ds_headroom` for dS.
    """

    forward_tile: tuple = (64, 64)
    dq_tile: tuple = (64, 64)
    dkv_tile: tuple = (64, 64)
    order: str = "forward"  # Or "reversed", or "shuffled" by `seed`.
    seed: int = 0
    splits: int = 1  # Runs of key tiles that the forward merges by their LSE.
    exp2: bool = False
    p_format: str = "e4m3"  # Or "e4m3fnuz".
    forward_p_scale: str = "fixed"
    rounded_denominator: bool = False  # Reaches the LSE too, and through it the backward.
    backward_p_scale: str = "fixed"
    ds_format: str = "e4m3"  # Or "e5m2".
    ds_scale: str = "tile"
    ds_headroom: float = 1.0
    softmax_scale_before_cast: bool = False
    delta_from: str = "float32"  # The type of the O in delta: or "bfloat16".
    accumulator: str = "float32"  # Or "hopper".
    promote: int = 128  # Hopper's sums over tokens restart this often, and at every tile.
    out_dtype: str = "float32"  # Or "bfloat16", or "float16" (bfloat16 if anything overflows).


def random_policy(rng):
    """A sound policy, its choices drawn independently."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def tile():
        return tuple(pick(16, 32, 32, 64, 64, 96, 128, 128, 192, 256) for _ in range(2))

    p_scales = ("fixed", "max", "tile", "row", "mx")
    ds_scale = pick("tile", "row", "mx", "head", "tensor")
    return Policy(
        forward_tile=tile(),
        dq_tile=tile(),
        dkv_tile=tile(),
        order=pick("forward", "reversed", "shuffled"),
        seed=int(rng.integers(2**31)),
        splits=pick(1, 1, 1, 2, 3, 4),
        exp2=pick(False, True),
        p_format=pick("e4m3", "e4m3", "e4m3fnuz"),
        forward_p_scale=pick(*p_scales),
        rounded_denominator=pick(False, False, True),
        backward_p_scale=pick(*p_scales, "tensor"),
        ds_format=pick("e4m3", "e5m2"),
        ds_scale=ds_scale,
        ds_headroom=float(rng.uniform(1, 2)) if ds_scale == "tensor" else 1.0,
        softmax_scale_before_cast=pick(False, True),
        delta_from=pick("float32", "bfloat16"),
        accumulator=pick("float32", "float32", "hopper"),
        promote=pick(32, 64, 128, 128),
        out_dtype=pick("float32", "bfloat16", "float16"),
    )


@dataclass(frozen=True)
class _Cast:
    """How one intermediate goes to FP8. `amax` serves the "head" and "tensor" scales."""

    format: str
    scaling: str
    amax: float = 0.0

    def scale(self, x, tile_rows):
        """The multiplier of `x`, one tile or MX block wide: a scalar or a column."""
        largest = _LARGEST[self.format]
        if self.scaling == "fixed":
            return _LARGEST_POWER_OF_TWO[self.format]
        if self.scaling == "max":
            return largest
        if self.scaling in ("head", "tensor"):
            return largest / max(_F32(self.amax), _LEAST_AMAX)
        amax = np.maximum(np.abs(x).max(axis=1, keepdims=True), _LEAST_AMAX)
        if self.scaling == "row":
            return largest / amax
        if self.scaling == "mx":
            return np.ldexp(_F32(1), np.frexp(largest / amax)[1] - 1)
        if self.scaling == "tile":
            per_tile = np.maximum.reduceat(amax, np.arange(0, len(x), tile_rows))
            return largest / per_tile[np.arange(len(x)) // tile_rows]
        raise ValueError(f"unknown scaling {self.scaling!r}")

    def __call__(self, x, tile_rows):
        """The FP8 values of `x`, in float32, and their descale."""
        scale, largest = self.scale(x, tile_rows), _LARGEST[self.format]
        rounded = np.clip(x * scale, -largest, largest).astype(hopper.DTYPES[self.format])
        return rounded.astype(_F32), _F32(1) / scale


def _slices(length, size):
    return [slice(start, start + size) for start in range(0, length, size)]


def _amax(x):
    return np.abs(x).max(initial=0)


def _finite(x):
    """`x` with 0 for the -inf of a row that has seen no key."""
    return np.where(np.isneginf(x), _F32(0), x)


def _merge(parts):
    """The (out, lse) of a row from those of its key splits."""
    if len(parts) == 1:
        return parts[0]
    outs, lses = map(np.stack, zip(*parts))
    top = _finite(lses.max(axis=0))
    weights = np.exp(lses - top)
    total = weights.sum(axis=0)
    weights /= np.where(total > 0, total, _F32(1))
    with np.errstate(divide="ignore"):
        return (weights[:, :, None] * outs).sum(axis=0), top + np.log(total)


class _Kernel:
    """The arithmetic of one query head of one sequence, on FP8 values without their descales."""

    def __init__(self, case, policy, fault):
        self.policy, self.fault = policy, fault
        operands = {name: getattr(case, name) for name in ("q", "k", "v", "dout")}
        self.format = {name: x.format for name, x in operands.items()}
        self.descale = {name: _F32(x.descale) for name, x in operands.items()}
        self.causal = case.options.get("causal", False)
        softmax_scale = case.options.get("softmax_scale")
        if softmax_scale is None:
            softmax_scale = case.q.codes.shape[-1] ** -0.5
        self.softmax_scale = _F32(softmax_scale)
        self.exp = np.exp2 if policy.exp2 else np.exp
        self.rng = np.random.default_rng(policy.seed)

    def dot(self, a, b, a_format, b_format, promote=None):
        if self.policy.accumulator == "float32":
            return a @ b
        out = np.zeros((len(a), b.shape[1]), _F32)
        live = a.any(axis=1)
        out[live] = hopper.dot(a[live], b, a_format, b_format, promote)
        return out

    def ordered(self, tiles):
        if self.policy.order == "shuffled":
            return [tiles[i] for i in self.rng.permutation(len(tiles))]
        return tiles[::-1] if self.policy.order == "reversed" else tiles

    def tile_product(self, x, cast, tile_rows, b, b_name):
        """Cast `x`, which is one tile wide. Returns its product with `b`, and its row sums."""
        product = np.zeros((len(x), b.shape[1]), _F32)
        sums = np.zeros((len(x), 1), _F32)
        for block in _slices(len(b), _MX_BLOCK if cast.scaling == "mx" else len(b)):
            x8, descale = cast(x[:, block], tile_rows)
            part = self.dot(x8, b[block], cast.format, self.format[b_name], self.policy.promote)
            product += part * descale
            sums += x8.sum(axis=1, keepdims=True) * descale
        return product, sums

    def product(self, x, cast, tile, b, b_name):
        """The descaled `x @ b`, with `x` cast in tiles of shape `tile`."""
        acc = np.zeros((len(x), b.shape[1]), _F32)
        for part in self.ordered(_slices(len(b), tile[1])):
            acc += self.tile_product(x[:, part], cast, tile[0], b[part], b_name)[0]
        return acc * self.descale[b_name]

    def scores(self, q, k):
        """Scaled scores in the base of `self.exp`, and -inf where masked."""
        s = self.dot(q, k.T, self.format["q"], self.format["k"])
        if self.policy.exp2:
            s *= self.descale["q"] * self.descale["k"] * self.softmax_scale * _LOG2_E
        else:
            s = s * self.descale["q"] * self.descale["k"] * self.softmax_scale
        if self.causal:
            shift = {"mask_plus_one": 1, "mask_minus_one": -1}.get(self.fault, 0)
            s[~np.tri(len(q), len(k), len(k) - len(q) + shift, dtype=bool)] = -np.inf
        if self.fault == "drop_last_tile":
            s[:, _slices(len(k), self.policy.forward_tile[1])[-1]] = -np.inf
        return s

    def online_softmax(self, s, v, tiles):
        policy = self.policy
        cast = _Cast(policy.p_format, policy.forward_p_scale)
        top = np.full((len(s), 1), -np.inf, _F32)
        total = np.zeros((len(s), 1), _F32)
        acc = np.zeros((len(s), v.shape[1]), _F32)
        for keys in self.ordered(tiles):
            new_top = np.maximum(top, s[:, keys].max(axis=1, keepdims=True))
            origin = _finite(new_top)
            p, rescale = self.exp(s[:, keys] - origin), self.exp(top - origin)
            part, sums = self.tile_product(p, cast, policy.forward_tile[0], v[keys], "v")
            if not policy.rounded_denominator:
                sums = p.sum(axis=1, keepdims=True)
            top, total, acc = new_top, total * rescale + sums, acc * rescale + part
        total[total == 0] = 1
        lse = (top + np.log2(total)) * _LN_2 if policy.exp2 else top + np.log(total)
        return acc * (self.descale["v"] / total), lse[:, 0]

    def forward(self, s, v):
        tiles = _slices(len(v), self.policy.forward_tile[1])
        runs = _slices(len(tiles), math.ceil(len(tiles) / self.policy.splits))
        return _merge([self.online_softmax(s, v, tiles[run]) for run in runs])

    def p_and_ds(self, s, v, dout, out, lse):
        """The normalised P and the dS of the backward, before their casts."""
        policy = self.policy
        p = self.exp(s - _finite(lse * _LOG2_E if policy.exp2 else lse)[:, None])
        if policy.delta_from == "bfloat16":
            out = out.astype(ml_dtypes.bfloat16).astype(_F32)
        delta = (out * (dout * self.descale["dout"])).sum(axis=1, keepdims=True)
        dp = self.dot(dout, v.T, self.format["dout"], self.format["v"])
        ds = p * (dp * (self.descale["dout"] * self.descale["v"]) - delta)
        return p, ds * self.softmax_scale if policy.softmax_scale_before_cast else ds

    def backward(self, q, k, dout, p, ds, tensor_p_amax, tensor_ds_amax):
        policy = self.policy
        ds_amax = _amax(ds) if policy.ds_scale == "head" else tensor_ds_amax * policy.ds_headroom
        p_cast = _Cast(policy.p_format, policy.backward_p_scale, tensor_p_amax)
        ds_cast = _Cast(policy.ds_format, policy.ds_scale, ds_amax)
        after = _F32(1) if policy.softmax_scale_before_cast else self.softmax_scale
        dq = self.product(ds, ds_cast, policy.dq_tile, k, "k") * after
        dk = self.product(ds.T, ds_cast, policy.dkv_tile[::-1], q, "q") * after
        dv = self.product(p.T, p_cast, policy.dkv_tile[::-1], dout, "dout")
        return dq, dk, dv


def _heads(case):
    """For each query head of each sequence with queries and keys, its indices into Q and K."""
    if "cu_seqlens_q" in case.options:
        cu_q, cu_k = case.options["cu_seqlens_q"], case.options["cu_seqlens_k"]
        sequences = [
            ((slice(cu_q[i], cu_q[i + 1]),), (slice(cu_k[i], cu_k[i + 1]),))
            for i in range(len(cu_q) - 1)
        ]
    else:
        sequences = [((i, slice(None)),) * 2 for i in range(len(case.q.codes))]
    heads = case.q.codes.shape[-2]
    group = heads // case.k.codes.shape[-2]
    for queries, keys in sequences:
        if case.q.codes[queries].size and case.k.codes[keys].size:
            for head in range(heads):
                yield (*queries, head), (*keys, head // group)


def attention(case, policy, fault=None):
    """Run the forward and the backward: a dict of "out", "lse", "dq", "dk" and "dv".

    `fault` plants one of `FAULTS` in both passes. The mask faults move the causal diagonal, so
    they change nothing without a causal mask. "drop_last_tile" hides the keys of each sequence's
    last forward tile, which are all of its keys if it has one tile.
    """
    if fault is not None and fault not in FAULTS:
        raise ValueError(f"unknown fault {fault!r}: expected one of {FAULTS}")
    kernel = _Kernel(case, policy, fault)
    q, k, v, dout = (x.unscaled for x in (case.q, case.k, case.v, case.dout))
    out, dq, dk, dv = (np.zeros_like(x) for x in (dout, q, k, v))
    lse = np.full(q.shape[:-1], -np.inf, _F32)

    # Per-tensor scales need every head's P and dS before the first of them is cast.
    heads = []
    for iq, ik in _heads(case):
        s = kernel.scores(q[iq], k[ik])
        out[iq], lse[iq] = kernel.forward(s, v[ik])
        heads.append((iq, ik, *kernel.p_and_ds(s, v[ik], dout[iq], out[iq], lse[iq])))
    p_amax = max((_amax(p) for _, _, p, _ in heads), default=0)
    ds_amax = max((_amax(ds) for _, _, _, ds in heads), default=0)
    for iq, ik, p, ds in heads:
        dq[iq], head_dk, head_dv = kernel.backward(q[iq], k[ik], dout[iq], p, ds, p_amax, ds_amax)
        dk[ik] += head_dk
        dv[ik] += head_dv

    results = {"out": out, "dq": dq, "dk": dk, "dv": dv}
    dtype = ml_dtypes.bfloat16 if policy.out_dtype == "bfloat16" else np.dtype(policy.out_dtype)
    if policy.out_dtype == "float16" and max(map(_amax, results.values())) > 65504:
        dtype = ml_dtypes.bfloat16
    results = {name: x.astype(dtype) for name, x in results.items()}
    return {**results, "lse": np.ascontiguousarray(lse.swapaxes(-1, -2))}
