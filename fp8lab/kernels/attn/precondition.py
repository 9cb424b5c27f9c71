"""Centre, balance and rotate q, k and v on their way to the cast, bit for bit as the reference's
`precondition` does."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...reference.ops.attention import precondition as definition
from ..launching import launch
from ..scales import magnitude_bits
from .call import Tensors
from .padding import Axis, Strided, span, tile_pointers
from .plan import Plan

_SAMPLES = tl.constexpr(definition.SAMPLES)
_LEAST_SHARE = tl.constexpr(definition.LEAST_SHARE)
_GRID_BITS = tl.constexpr(definition.GRID_BITS)
_LEAST_EXPONENT = tl.constexpr(definition.LEAST_EXPONENT)
_CHANNELS = tl.constexpr(256)  # room for any head dim
_TO_INTEGER = tl.constexpr(1.5 * 2**23)  # adding this rounds a small float32 to an integer


class Statistics(NamedTuple):
    """Each is (sequence, KV head, channel)."""

    k_mean: tl.tensor
    k_centre: tl.tensor  # what K loses in the scores: its mean, or 0
    v_mean: tl.tensor
    balance: tl.tensor


class Change(NamedTuple):
    """What happens to an input before one of its casts. A step that is left out is None."""

    mean: tl.tensor = None
    balance: tl.tensor = None  # with it comes the rotation
    offsets: tl.tuple = None  # for q: K's centre, and where each query's dot with it goes


@triton.jit
def _sample(x: Strided, axis: Axis, head: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    sequence, channels = tl.program_id(0), tl.arange(0, WIDTH)
    first, length, _ = span(axis, sequence)
    tokens = first + tl.arange(0, _SAMPLES).to(tl.int64) * length // _SAMPLES
    source = tile_pointers(x, sequence, tokens, head, channels)
    return tl.load(source, ((channels < x.dim) & (length > 0))[None, :], 0.0).to(tl.float32)


@triton.jit
def _mean(x: tl.tensor) -> tl.tensor:
    return (tl.sum(x.to(tl.float64), 0) / _SAMPLES).to(tl.float32).to(tl.bfloat16).to(tl.float32)


@triton.jit
def _energy(x: tl.tensor) -> tl.tensor:
    return tl.sum(x.to(tl.float64) * x.to(tl.float64), 0)


@triton.jit
def _shares(energy: tl.tensor) -> tl.tensor:
    total = tl.sum(energy)
    return energy / tl.where(total > 0, total, 1.0) + _LEAST_SHARE


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["q_count", "k_count", "group"])
def _statistics_kernel(
    inputs: tl.tuple,
    found: Statistics,
    cu_seqlens: tl.tuple,
    q_count: tl.tensor,
    k_count: tl.tensor,
    group: tl.tensor,
    CENTRES_K: tl.constexpr,
    WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
) -> None:
    q, k, v = inputs
    queries, keys = Axis(cu_seqlens[0], q_count, 0), Axis(cu_seqlens[1], k_count, 0)
    kv_head = tl.program_id(1)
    start = (tl.program_id(0) * tl.num_programs(1) + kv_head) * _CHANNELS
    tl.store(
        found.v_mean + start + tl.arange(0, V_WIDTH), _mean(_sample(v, keys, kv_head, V_WIDTH))
    )
    sample = _sample(k, keys, kv_head, WIDTH)
    mean = _mean(sample)
    tl.store(found.k_mean + start + tl.arange(0, WIDTH), mean)
    before = sample.to(tl.float64)
    after = before - mean.to(tl.float64)[None, :]
    shrinks_all = tl.min((tl.sum(after * after, 1) <= tl.sum(before * before, 1)).to(tl.int32)) > 0
    centre = tl.where(shrinks_all & CENTRES_K, mean, 0.0)
    tl.store(found.k_centre + start + tl.arange(0, WIDTH), centre)
    k_shares, q_energy = _shares(_energy(sample - centre[None, :])), tl.zeros([WIDTH], tl.float64)
    for head in range(kv_head * group, (kv_head + 1) * group):
        q_energy += _energy(_sample(q, queries, head, WIDTH))
    bits = (k_shares / _shares(q_energy)).to(tl.int64, bitcast=True)
    exponent = tl.minimum((bits >> 52 & 0x7FF).to(tl.int32) - 1023, 64)  # a NaN has the largest
    tl.store(found.balance + start + tl.arange(0, WIDTH), _power_of_two((exponent + 2) >> 2))


@triton.jit
def changed(
    x: tl.tensor, mask: tl.tensor, change: Change, kv_slot: tl.tensor, ROTATION: tl.constexpr
) -> tl.tensor:
    """A float32 tile after the `change`. It is one of q if the change has `offsets`."""
    channels = tl.arange(0, x.shape[1])
    at = kv_slot * _CHANNELS + channels
    if change.mean is not None:
        x = tl.where(mask, x - tl.load(change.mean + at)[None, :], 0.0)
    if change.balance is not None:
        balance = tl.load(change.balance + at)
        x *= (tl.div_rn(1.0, balance) if change.offsets is None else balance)[None, :]
        exponent = (tl.max(magnitude_bits(x), 1, keep_dims=True) >> 23) - 127
        exponent = tl.maximum(exponent, _LEAST_EXPONENT) - _GRID_BITS
        integers = (x * _power_of_two(-exponent) + _TO_INTEGER) - _TO_INTEGER
        x = tl.dot(integers.to(tl.float16), _hadamard(channels, ROTATION)) * _power_of_two(exponent)
        if change.offsets is None:
            x *= 1.0 / ROTATION
    return x


@triton.jit
def _hadamard(channels: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Sylvester's matrix in blocks of SIZE: the sign is the parity of the indices' common bits."""
    rows, columns = channels[:, None], channels[None, :]
    bits = rows & columns & (SIZE - 1)
    bits ^= bits >> 4
    sign = 1 - 2 * (0x6996 >> (bits & 15) & 1)  # the parities of 0 to 15
    return tl.where(rows // SIZE == columns // SIZE, sign, 0).to(tl.float16)


@triton.jit
def store_offsets(x: tl.tensor, change: Change, kv_slot: tl.tensor, rows: tl.tensor) -> None:
    k_centre, offsets = change.offsets
    centre = tl.load(k_centre + kv_slot * _CHANNELS + tl.arange(0, x.shape[1])).to(tl.float64)
    tl.store(offsets + rows, tl.sum(x.to(tl.float64) * centre[None, :], 1).to(tl.float32))


def changes_for(plan: Plan, tensors: Tensors, offsets: torch.Tensor) -> dict[str, Change]:
    """By use. The cast of q will fill `offsets`."""
    sums_differ = tensors.delta is not None or tensors.sinks is not None
    centring = definition.Centring.of(plan.options, sums_differ or plan.call.differentiable_lse)
    shape = plan.shape
    size = shape.sequences, shape.kv_heads, _CHANNELS.value
    found = Statistics(*(offsets.new_empty(size) for _ in Statistics._fields))
    launch(
        _statistics_kernel, size[:2], tuple(plan.strided(tensors.inputs[x].data) for x in "qkv"),
        found, (tensors.cu_seqlens_q, tensors.cu_seqlens_k), shape.q_tokens, shape.k_tokens,
        shape.group, centring.k, *plan.widths, num_warps=8, enable_fp_fusion=False,
    )  # fmt: skip
    changes = {
        "q": Change(None, found.balance, (found.k_centre, offsets)),
        "k": Change(found.k_centre, found.balance),
    }
    changes |= {"k_for_dq": Change(found.k_mean)} if centring.k_for_dq else {}
    return changes | ({"v": Change(found.v_mean)} if centring.v else {})
