"""Read a `Quantized` that holds torch tensors, on its device."""

from __future__ import annotations

from itertools import pairwise

import torch

from ..reference.numerics.quantized import Quantized

_DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2fnuz": torch.float8_e5m2fnuz,
}
_SCALE_DTYPES = _DTYPES | {"bf16": torch.bfloat16, "fp16": torch.float16}
FP8_DTYPES = tuple(_DTYPES.values())


def codes_of(x: Quantized, name: str) -> torch.Tensor:
    """In torch's FP8 dtype."""
    if not isinstance(x.codes, torch.Tensor):
        raise TypeError(
            f"{name} must hold its codes in a torch tensor, got {type(x.codes).__name__}"
        )
    if x.format.name not in _DTYPES:
        raise ValueError(f"{name} must be in an FP8 format, got {x.format.name}")
    if x.codes.dtype.itemsize != 1:
        raise TypeError(f"{name} must hold its codes as FP8 or uint8, got {x.codes.dtype}")
    return x.codes if x.codes.dtype in FP8_DTYPES else x.codes.view(_DTYPES[x.format.name])


def descales_of(x: Quantized, name: str) -> torch.Tensor:
    """In float32 beside the codes, one for each block."""
    device, shape = x.codes.device, x.blocks.scale_shape
    if not isinstance(x.descale, torch.Tensor):
        return torch.as_tensor(x.descales(), dtype=torch.float32).to(device)
    if x.descale.device not in (device, torch.device("cpu")):
        raise ValueError(f"{name} must have its descales on {device}, got {x.descale.device}")
    values = x.descale.to(device)
    if x.scale_format is not None and x.scale_format.name == "e8m0":
        bits = (values.view(torch.uint8) if values.itemsize == 1 else values).to(torch.int32) << 23
        # Byte 0 is a subnormal, and byte 255 is NaN.
        values = (bits | (((bits == 0) | (bits == 255 << 23)).int() << 22)).view(torch.float32)
    elif x.scale_format is not None:
        values = values.view(_SCALE_DTYPES[x.scale_format.name])
    values = values.float()
    if x.scale_layout is not None:
        rows, columns = -(-shape[-2] // 128), -(-shape[-1] // 4)
        tiles = values.reshape(*shape[:-2], rows, columns, 32, 4, 4).transpose(-4, -2)
        values = tiles.reshape(*shape[:-2], rows * 128, columns * 4)[..., : shape[-2], : shape[-1]]
    return values.reshape(shape) * (1.0 if x.tensor_descale is None else x.tensor_descale)


def restored(x: Quantized, name: str) -> torch.Tensor:
    """The values, in float32."""
    descales = descales_of(x, name)
    for axis, size in enumerate(x.blocks.sizes if descales.ndim else ()):
        length = x.codes.shape[axis]
        if axis == 0 and x.cu_seqlens is not None:
            counts = [
                count
                for start, stop in pairwise(x.cu_seqlens)
                for count in _block_lengths(stop - start, size)
            ]
            repeats = torch.tensor(counts, dtype=torch.int64).to(descales.device)
            descales = descales.repeat_interleave(repeats, 0, output_size=length)
        elif size > 1:
            descales = descales.repeat_interleave(size, axis).narrow(axis, 0, length)
    return codes_of(x, name).float() * descales


def _block_lengths(length: int, size: int) -> list[int]:
    return [length] if size == -1 else [min(size, length - at) for at in range(0, length, size)]
