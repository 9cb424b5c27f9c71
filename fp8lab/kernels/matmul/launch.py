"""The custom op behind the dense and the grouped matmul: choose a kernel and tiles, and launch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from ...reference.ops.matmul.shapes import checked_index
from ..device import launching_on, processor_count, uploaded
from ..hopper import support
from ..launching import launch, planned
from ..registry import custom_op
from .operands import Operand
from .plan import Plan, hopper_tiles, portable_tiles
from .portable import portable_kernel

_PORTABLE_PROGRAMS = 2  # for each processor
Matrices = tuple[Tensor, Tensor, Tensor]  # a, b and out, their leading axes merged


def _new_amax(like: Tensor, wanted: bool) -> Tensor:
    """An op cannot return None, so an amax that is not wanted is empty."""
    return like.new_zeros(() if wanted else 0, dtype=torch.float32)


def _results(*arguments: Any) -> tuple[Tensor, Tensor]:
    a, _, _, b, _, _, dtype, return_amax, *_ = arguments
    return a.new_empty((*a.shape[:-1], b.shape[-2]), dtype=dtype), _new_amax(a, return_amax)


@custom_op("matmul", _results)
def matmul(
    a: Tensor, a_descale: Tensor, a_block: Sequence[int],
    b: Tensor, b_descale: Tensor, b_block: Sequence[int],
    dtype: torch.dtype, return_amax: bool, fast: bool,
    form: str, index: Tensor | None, zero_padding: bool,
    bias: Tensor | None, activation: str | None, out_scale: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and its amax. The arguments have been checked, but for the values of `index`."""
    left, right = Operand(a, a_descale, a_block), Operand(b, b_descale, b_block)
    name = "scaled_matmul" if form == "dense" else "grouped_matmul"
    with launching_on(a.device, f"fp8lab.kernels.{name}"):
        if index is not None and index.device.type == "cpu":
            index = uploaded(checked_index(index, form, len(b), a.shape[-2]), a.device)
        options = form, index, zero_padding, bias, activation, out_scale
        return multiply(left, right, dtype, return_amax, fast, *options)


def multiply(
    left: Operand, right: Operand, dtype: torch.dtype, return_amax: bool, fast: bool,
    form: str, index: Tensor | None, zero_padding: bool = False,
    bias: Tensor | None = None, activation: str | None = None, out_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`matmul`, for another op that is launching already. Nothing reads `index` on the host."""
    a, b = left.codes, right.codes
    allocate = a.new_zeros if zero_padding else a.new_empty
    out = allocate((*a.shape[:-1], b.shape[-2]), dtype=dtype)
    if not out.numel():
        return out, _new_amax(a, return_amax)
    index, bias = (None if x is None else x.contiguous() for x in (index, bias))
    tensors = (left.descales(), right.descales(), index, bias, out_scale)
    matrices = (left.matrix(), right.matrix(), out.flatten(0, -2))
    sizes = (math.prod(b.shape[:-2]), *out.shape[-2:], matrices[0].shape[1])
    tiles = portable_tiles(*matrices[2].shape)
    (a_rows, a_depth), (b_rows, b_depth) = left.block, right.block
    plan = Plan(form, a_rows, a_depth, b_rows, b_depth, fast, activation, tiles)
    return out, _multiply(matrices, tensors, sizes, plan, return_amax)


@planned  # for the calls that cannot be replayed whole, as they copy an operand or the sizes
def _multiply(
    matrices: Matrices, tensors: tuple[Any, ...], sizes: tuple[int, ...], plan: Plan, amax: bool
) -> Tensor:
    """Fill out, and return the amax. `tensors` and `sizes` are the other fields of a `Problem`."""
    a, b, out = matrices

    def run(start: Callable[..., None], plan: Plan) -> dict[str, Tensor]:
        found = _new_amax(out, amax)
        problem = ((*tensors, found.view(torch.int32) if amax else None), *sizes)
        # Each group may end in a partial tile.
        partial_tiles = sizes[0] if plan.form in ("group_sizes", "valid_rows") else 0
        down = cdiv(len(out), plan.tiles.rows) + partial_tiles
        start(down * cdiv(out.shape[1], plan.tiles.columns), matrices, problem, plan)
        return {"out": out, "amax": found}

    portable = partial(run, _launch_portable, plan)
    if not support.is_supported("matmul", out.device):
        return portable()["amax"]
    tiles = hopper_tiles(plan, sizes[0], len(out), out.shape[1], processor_count(out.device))
    plan = replace(plan, tiles=tiles)
    given = tuple(x is None for x in tensors)
    variant = (plan, a.dtype, b.dtype, out.dtype, out.shape[1] % 16 == 0, given, amax)
    hopper = partial(run, _launch_hopper, plan)
    return support.checked_at_first_use("matmul", out.device, variant, hopper, portable)["amax"]


def _launch_portable(jobs: int, matrices: Matrices, problem: tuple[Any, ...], plan: Plan) -> None:
    a, b, out = matrices
    grid = (min(jobs, _PORTABLE_PROGRAMS * processor_count(out.device)),)
    strides, options = (a.stride(0), b.stride(0)), plan.tiles.portable_options()
    launch(portable_kernel, grid, matrices, strides, *problem, plan, **options)


def _launch_hopper(jobs: int, matrices: Matrices, problem: tuple[Any, ...], plan: Plan) -> None:
    from .hopper.kernel import launch_hopper  # Gluon is imported only where it is used

    programs = min(jobs, processor_count(matrices[0].device))
    if plan.form == "dense":  # as few as take no more rounds: they compete for the L2 cache
        programs = cdiv(jobs, cdiv(jobs, programs))
    launch_hopper(programs, matrices, problem, plan)
