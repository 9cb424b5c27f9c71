"""Choose a matmul kernel and its tiles, and launch it."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any

import torch
import triton

from .operands import Operand
from .plan import Plan, Tiles, hopper_tiles, portable_tiles
from .portable import portable_kernel

GLUON_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")  # Gluon's interface changes with each
_SIMULATED_PROCESSORS = 3
_PORTABLE_PROGRAMS = 2  # for each processor


def launch(
    a: Operand,
    b: Operand,
    out: torch.Tensor,
    *,
    fast: bool,
    form: str = "dense",
    index: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    out_scale: torch.Tensor | None = None,
    amax: torch.Tensor | None = None,
) -> None:
    """Write `out`, which is contiguous and not empty, and raise `amax`, an int32 of float bits."""
    hopper, processors = target(out.device)
    left, right = a.matrix(), b.matrix()
    groups, rows, columns = math.prod(b.codes.shape[:-2]), *out.shape[-2:]
    plan = _plan(
        form, a.block, b.block, fast, activation, left.shape[0], columns, hopper, processors
    )
    tiles = plan.tiles
    # Each group may end in a partial tile.
    down = -(-left.shape[0] // tiles.rows) + groups * (form in ("group_sizes", "valid_rows"))
    most = down * -(-columns // tiles.columns)
    shared = (a.descales(), b.descales(), index, bias, out_scale, amax)
    shape = (groups, rows, columns, right.shape[1])
    if hopper:
        from .hopper_launch import launch_hopper  # Gluon is imported only where it is used

        launch_hopper(most, processors, left, right, out, (*shared, *shape), plan)
    else:
        portable_kernel[min(most, _PORTABLE_PROGRAMS * processors),](
            left, right, out, (left.stride(0), right.stride(0)), *shared, *shape, plan,
            **portable_options(tiles),
        )  # fmt: skip


@lru_cache(1024)
def _plan(
    form: str,
    a_block: tuple[int, int],
    b_block: tuple[int, int],
    fast: bool,
    activation: str | None,
    rows: int,
    columns: int,
    hopper: bool,
    processors: int,
) -> Plan:
    arithmetic = arithmetic_of(a_block, b_block, fast)
    if hopper:
        by_column = arithmetic["blockwise"] and b_block[0] % 128 != 0
        tiles = hopper_tiles(rows, columns, arithmetic["promoted"], by_column, processors)
    else:
        tiles = portable_tiles(rows, columns)
    return Plan(form, **arithmetic, activation=activation, tiles=tiles)


def arithmetic_of(a_block: tuple[int, int], b_block: tuple[int, int], fast: bool) -> dict[str, Any]:
    """The fields of a `Plan` that decide how the products are summed."""
    blockwise = bool(a_block[1] or b_block[1])
    return {
        **dict(zip(("a_high", "a_deep", "b_high", "b_deep"), a_block + b_block, strict=True)),
        "blockwise": blockwise,
        "depth": math.gcd(128, a_block[1], b_block[1]),
        "promoted": blockwise or not fast,
    }


def portable_options(tiles: Tiles) -> dict[str, Any]:
    warps = 8 if tiles.rows * tiles.columns >= 128 * 128 else 4
    return {"num_warps": warps, "num_stages": tiles.stages, "enable_fp_fusion": False}


def target(device: torch.device) -> tuple[bool, int]:
    """Whether to use the Hopper kernel, and how many processors there are to keep busy."""
    if getattr(triton.JITFunction, "fp8lab_needs_no_gpu", False):
        return False, _SIMULATED_PROCESSORS
    return _gpu(device)


@cache
def _gpu(device: torch.device) -> tuple[bool, int]:
    gpu = torch.cuda.get_device_properties(device)
    hopper = gpu.major == 9 and not torch.version.hip  # AMD's gfx9 has that number too
    return hopper and triton.__version__.startswith(GLUON_RELEASES), gpu.multi_processor_count
