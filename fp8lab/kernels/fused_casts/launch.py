"""The custom ops behind the fused casts: choose a tile, and launch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from ...reference.numerics.blocks import Blocks
from ...reference.numerics.formats import as_format
from ..device import launching_on
from ..launching import launch
from ..quantization.api import new_codes, new_descales, quantize
from ..quantization.one_pass import tiling
from ..registry import custom_op
from ..scales import bounds_bits, rule_for
from .steps import norm_kernel, swiglu_kernel

Results = tuple[Tensor, Tensor, Tensor]  # the codes, the descales, and NVFP4's for the tensor


class Cast(NamedTuple):
    """The checked keywords of `quantize`."""

    format: str
    block: Sequence[int] | None
    rule: str
    amax_floor: float
    amax_cap: float

    def blocks(self, x: Tensor, width: int) -> Blocks:
        """Those of an output that has x's rows, each `width` long."""
        return Blocks((*x.shape[:-1], width), None if self.block is None else tuple(self.block))

    def new_results(self, x: Tensor, width: int) -> Results:
        blocks = self.blocks(x, width)
        return new_codes(x, blocks.shape, self.format), *new_descales(x, blocks, self.rule)


def _new_total(x: Tensor, residual: Tensor | None) -> Tensor:
    """An op cannot return None, so without a residual this is empty."""
    return x.new_empty(0) if residual is None else residual.new_empty(x.shape)


def _norm_results(x: Tensor, _: Tensor, residual: Tensor | None, eps: float, *cast: Any) -> Any:
    return *Cast(*cast).new_results(x, x.shape[-1]), _new_total(x, residual)


@custom_op("rms_norm_quantize", _norm_results)
def norm_and_cast(
    x: Tensor, weight: Tensor, residual: Tensor | None, eps: float,
    format: str, block: Sequence[int] | None, rule: str, amax_floor: float, amax_cap: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The last result is x plus the residual."""
    cast, total = Cast(format, block, rule, amax_floor, amax_cap), _new_total(x, residual)
    added = (None, None, None) if residual is None else (*_as_matrix(residual), total)
    with launching_on(x.device, "fp8lab.kernels.rms_norm_quantize"):
        arguments = weight, weight.stride(0), eps, *added
        return *_run(norm_kernel, x, x.shape[-1], cast, arguments, whole_rows=True), total


@custom_op("swiglu_quantize", lambda x, *rest: Cast(*rest[5:]).new_results(x, x.shape[-1] // 2))
def swiglu_and_cast(
    x: Tensor, function: str, limit: float, alpha: float, beta: float, interleaved: bool,
    format: str, block: Sequence[int] | None, rule: str, amax_floor: float, amax_cap: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    cast = Cast(format, block, rule, amax_floor, amax_cap)
    arguments = function, None if limit == math.inf else limit, alpha, beta, interleaved
    with launching_on(x.device, "fp8lab.kernels.swiglu_quantize"):
        return _run(swiglu_kernel, x, x.shape[-1] // 2, cast, arguments, whole_rows=False)


def _run(
    kernel: Any, x: Tensor, width: int, cast: Cast, arguments: tuple[Any, ...], whole_rows: bool
) -> Results:
    """In one pass if a block fits in a tile, and else through float32 and `quantize`."""
    blocks, shape = cast.blocks(x, width), (1, math.prod(x.shape[:-1]), width)
    rule = rule_for(as_format(cast.format), cast.rule)

    def start(tiles: tuple[int, dict[str, int]], out: Tensor, descales: Tensor | None) -> None:
        outputs = out, descales, bounds_bits(cast.amax_floor, cast.amax_cap)
        options = tiles[1] | {"enable_fp_fusion": True}  # FMAs speed up the norm's sum of squares
        launch(kernel, tiles[:1], *_as_matrix(x), shape, *outputs, *arguments, rule, **options)

    block = _on_matrix(blocks) if x.numel() and not rule.nvfp4 else None
    if block and (tiles := _tiles(shape, block, whole_rows, rule.fp4)):
        results = cast.new_results(x, width)
        start(tiles, *results[:2])
        return results
    values = x.new_empty(blocks.shape, dtype=torch.float32)
    if x.numel() and (tiles := _tiles(shape, (1, min(width, 128)), whole_rows, False)):
        start(tiles, values, None)
    out: Any = quantize(values, **cast._asdict())
    return out.codes, out.descale, out.tensor_descale if rule.nvfp4 else values.new_empty(0)


def _as_matrix(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """With its leading axes merged, and the strides of a batch of one such matrix."""
    matrix = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return matrix, (0, *matrix.stride())


def _on_matrix(blocks: Blocks) -> tuple[int, int] | None:
    """The block's rows and columns once the leading axes are merged, if it keeps its shape."""
    pairs = zip(blocks.shape, blocks.sizes, strict=True)
    *leading, wide = (n if size == -1 else min(size, n) for n, size in pairs)
    high = math.prod(leading)
    return (high, wide) if high == 1 or len(leading) == 1 else None


def _tiles(
    shape: tuple[int, int, int], block: tuple[int, int], whole_rows: bool, packed: bool
) -> tuple[int, dict[str, int]] | None:
    """As `tiling`. With `whole_rows`, a tile is as wide as the matrix."""
    found = tiling(shape, (1, *block), False, packed)
    if not (found and whole_rows):
        return found
    wide, found = found[1]["WIDE"], tiling(shape, (1, block[0], shape[2]), False, packed)
    if not found:
        return None
    count, options = found
    columns, rows = next_power_of_2(shape[2]), options["DOWN"] * options["HIGH"]
    # Each warp repeats the work on the norm's factor and the scale, so long rows take few warps.
    warps = min(options["num_warps"], max(rows * columns // 2048, 4))
    return count, options | {"WIDE": wide, "ACROSS": columns // wide, "num_warps": warps}
