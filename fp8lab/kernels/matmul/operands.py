"""An operand as the matmul kernels read it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...reference.numerics.quantized import Quantized
from ...reference.ops.matmul.shapes import block_side
from ..quantized import OCP_DTYPES, codes_of, stored_descales
from .plan import Descales

_ALIGNMENT = 16


class Operand(NamedTuple):
    """`codes` are (..., rows, K) in an FP8 dtype. `descale` has their rank, and holds floats or
    e8m0 bytes. `block` is the rows and the values of K that share one, with 0 for all."""

    codes: torch.Tensor
    descale: torch.Tensor
    block: Sequence[int]

    def matrix(self) -> torch.Tensor:
        """The codes with their leading axes merged, as the tensor cores' loads need them: rows
        that are contiguous, aligned, and a multiple of 16 long. Others are copied, with zeros."""
        codes = self.codes.flatten(0, -2)
        (rows, depth), (stride, step) = codes.shape, codes.stride()
        aligned = not (depth | stride | codes.data_ptr()) % _ALIGNMENT
        if aligned and step == 1 and 0 < depth <= stride:
            return codes
        padded = max(depth + -depth % _ALIGNMENT, _ALIGNMENT)
        copy = codes.new_empty((rows, padded), dtype=torch.uint8)
        copy[:, :depth], copy[:, depth:] = codes.view(torch.uint8), 0
        return copy.view(codes.dtype)

    def descales(self) -> Descales:
        descale = self.descale
        if not descale.numel():  # K is 0
            return Descales(descale.new_ones(1), 0, 0, 0)
        strides = [s if n > 1 else 0 for n, s in zip(descale.shape, descale.stride(), strict=True)]
        return Descales(descale, *[0, *strides][-3:])


def check_codes(x: Any, name: str, wanted: str = "a torch tensor") -> None:
    if not isinstance(x, torch.Tensor) or x.dtype not in OCP_DTYPES.values():
        got = x.dtype if isinstance(x, torch.Tensor) else type(x).__name__
        raise TypeError(f"{name} must be {wanted} of float8_e4m3fn or float8_e5m2, got {got}")


def read_operand(x: Any, name: str) -> Operand:
    """A `Quantized` of torch tensors, or an FP8 tensor, whose descale is 1."""
    if not isinstance(x, Quantized):
        check_codes(x, name, "a Quantized, or a torch tensor")
        return Operand(x, x.new_ones([1] * x.ndim, dtype=torch.float32), (0, 0))
    if x.format.name not in OCP_DTYPES:
        raise ValueError(f"{name} must be e4m3 or e5m2 in this kernel, got {x.format.name}")
    if x.cu_seqlens is not None:
        raise ValueError(f"{name} must have no cu_seqlens: give each row a descale instead")
    codes = codes_of(x, name)
    shape, sizes = codes.shape, x.blocks.sizes
    if codes.ndim not in (2, 3):
        raise ValueError(f"{name} must have two axes, or three for groups, got {tuple(shape)}")
    rows, depth = block_side(sizes[-2], shape[-2]), block_side(sizes[-1], shape[-1])
    depth = 0 if depth == shape[-1] == 1 else depth
    if depth % 32 or (codes.ndim == 3 and 1 < sizes[0] < shape[0]):
        raise ValueError(
            f"{name} must have blocks that span all of K or a multiple of 32, and one group or "
            f"all, got block={x.block}"
        )
    descale = stored_descales(x, name)
    return Operand(
        codes, descale if descale.ndim else descale.view([1] * codes.ndim), (rows, depth)
    )
