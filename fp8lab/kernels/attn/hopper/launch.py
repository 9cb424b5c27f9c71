"""Launch the Hopper kernels, with the arguments and the results of the portable ones."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .. import choice
from ..dq import TILE_STATS, Handed
from ..plan import Plan
from .kernel import hopper_kernel
from .ring import ROWS

Named = Mapping[str, torch.Tensor]
_FAR = 2**30
_TOKENS_TOGETHER = 49152  # of the heads that are worked through side by side: L2 holds their tiles
_ROWS = ROWS.value


class Tuning(NamedTuple):
    """`columns` are summed between two promotions, and `strip` queries share dK's and dV's scales,
    both as the recipe has it. There are three `groups` wherever a warpgroup's sums fit in 160
    registers."""

    kernel: str
    columns: int
    groups: int
    stages: int
    strip: int = _ROWS


_TUNINGS = {
    ("forward", 64): Tuning("forward", 128, 3, 4),
    ("forward", 128): Tuning("forward", 128, 3, 4),
    ("dq", 64): Tuning("dq", 128, 2, 4),
    ("dq", 128): Tuning("dq", 128, 2, 3),
    ("dkdv", 64): Tuning("dkdv", 64, 2, 4),
    ("dkdv", 128): Tuning("dkdv", 64, 2, 4),
}


def forward(
    plan: Plan,
    operands: Named,
    out: torch.Tensor,
    lse: torch.Tensor,
    row_stats: torch.Tensor | None,
) -> None:
    """Fill `out`, `lse` and `row_stats`. q and k may be those that `choice.in_place` gives."""
    options, tune = plan.call.options, _TUNINGS["forward", plan.widths[0]]
    tiles = _descriptors(plan, tune, operands, ["q"], ["k"], ["v_for_out"])
    arguments = (_strided(plan, out), lse, math.log(2) * options.lse_unit, options.empty_lse)
    descales = _descales(operands, "q", "k", "v_for_out")
    _launch(plan, tune, tiles, descales, (*arguments, row_stats), lse)


def backward(plan: Plan, operands: Named, handed: Handed, grads: Named) -> None:
    """Fill dq, dk and dv. The inputs may be those that `choice.in_place_backward` gives."""
    assert handed.out is not None
    heads, padded, width = plan.call.shape.heads, plan.queries.padded, plan.widths[0]
    query_stats = grads["dq"].new_empty((2 * heads, padded), dtype=torch.float32)
    tile_stats = query_stats.new_empty((heads, padded // _ROWS, TILE_STATS.value))
    dq, dk, dv = (_strided(plan, grads[name]) for name in ("dq", "dk", "dv"))
    out = _strided(plan, handed.out if handed.out.stride(-1) == 1 else handed.out.contiguous())

    strip = plan.scheme.recipe.query_tile
    tune = _TUNINGS["dq", width]._replace(strip=strip)
    tiles = _descriptors(plan, tune, operands, ["q", "dout"], ["k", "v"], ["k_for_dq"])
    descales = _descales(operands, "q", "k", "v", "dout", "k_for_dq", "q_for_dk", "dout_for_dv")
    lse_factor = 1 / (math.log(2) * plan.call.options.lse_unit)
    arguments = (out, dq, handed.row_stats, handed.lse, lse_factor, query_stats, tile_stats)
    _launch(plan, tune, tiles, descales, arguments, handed.lse)

    tune, transposed = _TUNINGS["dkdv", width], ["dout_for_dv", "q_for_dk"]
    tiles = _descriptors(plan, tune, operands, ["k", "v"], ["q", "dout"], transposed)
    tiles[-1] = _tiles(query_stats, 1, tune.columns)
    _launch(plan, tune._replace(columns=strip), tiles, descales[:2], (dk, dv, tile_stats), None)


def _launch(
    plan: Plan,
    tune: Tuning,
    tiles: Sequence[Any],
    descales: Sequence[torch.Tensor],
    arguments: tuple[Any, ...],
    lse: torch.Tensor | None,
) -> None:
    shape, options = plan.call.shape, plan.call.options
    rows, columns, heads = plan.queries, plan.keys, shape.heads
    before, after = (_FAR if side < 0 else side for side in (options.left, options.right))
    if tune.kernel == "dkdv":
        rows, columns, heads, before, after = columns, rows, shape.kv_heads, after, before
    jobs = rows.padded_to(_ROWS * tune.groups) // (_ROWS * tune.groups)
    most = max(_TOKENS_TOGETHER * shape.sequences // columns.padded, 1)
    together = next(n for n in range(min(most, heads), 0, -1) if heads % n == 0)
    spacings = [int(x.numel() > 1) for x in (*descales, *descales)[:4]]
    counter = descales[0].new_zeros(1, dtype=torch.int32)
    hopper_kernel[min(jobs * heads, choice.hopper_processors(counter.device)),](
        *tiles, (options.softmax_scale, descales, *arguments), counter,
        rows.cu_seqlens, columns.cu_seqlens, rows.count, columns.count, rows.padded, columns.padded,
        shape.sequences, heads, shape.group, before, after, int(options.causal_align != "top_left"),
        jobs, together, *plan.row_strides(lse), *spacings, tune,
        num_warps=4, maxnreg=512 // (tune.groups + 1) // 8 * 8, enable_fp_fusion=False,
    )  # fmt: skip


def _descriptors(
    plan: Plan,
    tune: Tuning,
    operands: Named,
    own: Sequence[str],
    by_token: Sequence[str],
    by_channel: Sequence[str],
) -> list[Any]:
    """The kernel's first seven arguments."""
    width = plan.widths[0]
    tiles = [_tiles(operands[use], _ROWS, width) for use in own] + [None] * (2 - len(own))
    tiles += [_tiles(operands[use], tune.columns, width) for use in by_token]
    tiles += [_tiles(operands[use], width, tune.columns) for use in by_channel]
    return tiles + [None] * (7 - len(tiles))


def _descales(operands: Named, *uses: str) -> tuple[torch.Tensor, ...]:
    return tuple(operands[f"{use}.descale"] for use in uses)


def _strided(plan: Plan, x: torch.Tensor) -> tuple[Any, ...]:
    view = plan.view(x)
    return view, view.stride()[:3], view.shape[3]


def _tiles(x: torch.Tensor, rows: int, columns: int) -> TensorDescriptor:
    block = [1] * (x.ndim - 2) + [rows, columns]
    layout = _shared_layout(columns, x.element_size(), x.ndim)
    return TensorDescriptor(x, x.shape, x.stride(), block, layout)


@cache
def _shared_layout(columns: int, element_size: int, rank: int) -> gl.NVMMASharedLayout:
    """Codes are swizzled for the tensor core. Stats are read by threads, as they lie."""
    return gl.NVMMASharedLayout(columns if element_size == 1 else 0, 8 * element_size, rank=rank)
