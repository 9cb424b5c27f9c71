"""An operand as the matmul kernels read it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ...reference.numerics.quantized import Quantized
from ...reference.ops.matmul.shapes import block_side

FP8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_SCALE_DTYPES = FP8_DTYPES | {"e8m0": torch.uint8, "bf16": torch.bfloat16, "fp16": torch.float16}
_ALIGNMENT = 16


class Operand(NamedTuple):
    """`codes` are (..., rows, K) in an FP8 dtype. `descale` has their rank, and holds floats or
    e8m0 bytes. `block` is the rows and the values of K that share one, with 0 for all."""

    codes: torch.Tensor
    descale: torch.Tensor
    block: tuple[int, int]

    def matrix(self) -> torch.Tensor:
        """The codes with their leading axes merged, as the tensor cores' loads need them: rows
        that are contiguous, aligned, and a multiple of 16 long. Others are copied, with zeros."""
        codes = self.codes if self.codes.ndim == 2 else self.codes.flatten(0, -2)
        (rows, depth), (stride, step) = codes.shape, codes.stride()
        aligned = not (depth | stride | codes.data_ptr()) % _ALIGNMENT
        if aligned and step == 1 and 0 < depth <= stride:
            return codes
        padded = max(depth + -depth % _ALIGNMENT, _ALIGNMENT)
        copy = codes.new_empty((rows, padded), dtype=torch.uint8)
        copy[:, :depth], copy[:, depth:] = codes.view(torch.uint8), 0
        return copy.view(codes.dtype)

    def descales(self) -> tuple[Any, ...]:
        """The tensor, and its strides from group to group, row to row and along K."""
        descale = self.descale
        if not descale.numel():  # K is 0
            return descale.new_ones(1), 0, 0, 0
        strides = [s if n > 1 else 0 for n, s in zip(descale.shape, descale.stride(), strict=True)]
        return descale, *[0, *strides][-3:]


def check_codes(x: Any, name: str, wanted: str = "a torch tensor") -> None:
    if not isinstance(x, torch.Tensor) or x.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        got = x.dtype if isinstance(x, torch.Tensor) else type(x).__name__
        raise TypeError(f"{name} must be {wanted} of float8_e4m3fn or float8_e5m2, got {got}")


def check_device(x: torch.Tensor, name: str, device: torch.device) -> None:
    if x.device != device:
        raise ValueError(f"{name} must be on the first operand's device {device}, got {x.device}")


def read_operand(x: Any, name: str) -> Operand:
    """A `Quantized` of torch tensors, or an FP8 tensor, whose descale is 1."""
    if not isinstance(x, Quantized):
        check_codes(x, name, "a Quantized, or a torch tensor")
        return Operand(x, x.new_ones([1] * x.ndim, dtype=torch.float32), (0, 0))
    if not isinstance(x.codes, torch.Tensor):
        raise TypeError(f"{name}.codes must be a torch tensor, got {type(x.codes).__name__}")
    if x.format.name not in FP8_DTYPES:
        raise ValueError(f"{name} must be e4m3 or e5m2 in this kernel, got {x.format.name}")
    if x.cu_seqlens is not None:
        raise ValueError(f"{name} must have no cu_seqlens: give each row a descale instead")
    codes = _viewed(x.codes, FP8_DTYPES[x.format.name], f"{name}.codes")
    shape, rank = codes.shape, codes.ndim
    if rank not in (2, 3):
        raise ValueError(f"{name} must have two axes, or three for groups, got {tuple(shape)}")
    sizes = (-1,) * rank if x.block is None else (1,) * (rank - len(x.block)) + x.block
    high, deep = block_side(sizes[-2], shape[-2]), block_side(sizes[-1], shape[-1])
    deep = 0 if deep == shape[-1] == 1 else deep
    if deep % 32 or (rank == 3 and 1 < sizes[0] < shape[0]):
        raise ValueError(
            f"{name} must have blocks that span all of K or a multiple of 32, and one group or "
            f"all, got block={x.block}"
        )
    counts = [1 if size == -1 else (n + size - 1) // size for n, size in zip(shape, sizes)]  # noqa: B905
    return Operand(codes, _descale(x, counts, name), (high, deep))


def _descale(x: Quantized, counts: list[int], name: str) -> torch.Tensor:
    descale, device = x.descale, x.codes.device
    if isinstance(descale, torch.Tensor):
        if descale.device != device:
            raise ValueError(
                f"{name}.descale must be on its codes' device {device}, got {descale.device}"
            )
    elif x.scale_format is None and descale.size == 1:  # a number: nothing to copy and wait for
        descale = torch.full((), descale.item(), dtype=torch.float32, device=device)
    else:
        descale = torch.tensor(descale, device=device)
    if x.scale_format is None:
        descale = descale.float()
    elif x.scale_format.name in _SCALE_DTYPES:
        descale = _viewed(descale, _SCALE_DTYPES[x.scale_format.name], f"{name}.descale")
    else:
        raise ValueError(f"{name} must not have {x.scale_format.name} descales in this kernel")
    if x.scale_layout:  # see reference.swizzle_scales
        *groups, rows, columns = counts
        down, across = (rows + 127) // 128, (columns + 3) // 4
        tiles = descale.reshape(*groups, down, across, 32, 4, 4).transpose(-4, -2)
        descale = tiles.reshape(*groups, down * 128, across * 4)[..., :rows, :columns]
    if x.tensor_descale is not None:
        exponents = descale.dtype == torch.uint8
        descale = (descale.view(torch.float8_e8m0fnu) if exponents else descale).float()
        descale = descale * x.tensor_descale
    return descale if descale.ndim == len(counts) else descale.reshape(counts)


def _viewed(x: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    if x.dtype.itemsize != dtype.itemsize:
        raise TypeError(f"{name} must have {8 * dtype.itemsize}-bit elements, got {x.dtype}")
    return x if x.dtype == dtype else x.view(dtype)
