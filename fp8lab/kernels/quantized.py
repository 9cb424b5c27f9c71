"""Read a `Quantized` that holds torch tensors, on its device."""

from itertools import pairwise

import torch

from ..reference.numerics.quantized import Quantized

OCP_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_DTYPES = OCP_DTYPES | {"e4m3fnuz": torch.float8_e4m3fnuz, "e5m2fnuz": torch.float8_e5m2fnuz}
_SCALE_DTYPES = _DTYPES | {"e8m0": torch.uint8, "bf16": torch.bfloat16, "fp16": torch.float16}
FP8_DTYPES = tuple(_DTYPES.values())


def codes_of(x: Quantized, name: str) -> torch.Tensor:
    """In torch's FP8 dtype."""
    if not isinstance(x.codes, torch.Tensor):
        raise TypeError(
            f"{name} must hold its codes in a torch tensor, got {type(x.codes).__name__}"
        )
    if x.format.name not in _DTYPES:
        raise ValueError(f"{name} must be in an FP8 format, got {x.format.name}")
    return _viewed(x.codes, _DTYPES[x.format.name], f"{name}.codes")


def stored_descales(x: Quantized, name: str, whole: bool = True) -> torch.Tensor:
    """One for each block, beside the codes: floats, or e8m0 bytes. If possible, not a copy.
    Without `whole`, the descale of the whole tensor is left out of those in a torch tensor."""
    values, device, shape = x.descale, x.codes.device, x.blocks.scale_shape
    if not isinstance(values, torch.Tensor):
        if shape or x.scale_format or x.tensor_descale is not None:
            return torch.as_tensor(x.descales(), dtype=torch.float32).to(device)
        return torch.full(
            (), values.item(), dtype=torch.float32, device=device
        )  # waits for no copy
    if values.device not in (device, torch.device("cpu")):
        raise ValueError(
            f"{name}.descale must be on its codes' device {device}, got {values.device}"
        )
    values = values.to(device)
    if x.scale_format is None:
        values = values.float()
    elif x.scale_format.name not in _SCALE_DTYPES:
        raise ValueError(f"{name} must not have {x.scale_format.name} descales in this kernel")
    else:
        values = _viewed(values, _SCALE_DTYPES[x.scale_format.name], f"{name}.descale")
    if x.scale_layout is not None:  # see reference.swizzle_scales
        *groups, rows, columns = shape
        down, across = (rows + 127) // 128, (columns + 3) // 4
        tiles = values.reshape(*groups, down, across, 32, 4, 4).transpose(-4, -2)
        values = tiles.reshape(*groups, down * 128, across * 4)[..., :rows, :columns]
    if whole and x.tensor_descale is not None:
        values = _as_float32(values) * x.tensor_descale
    return values.reshape(shape)


def descales_of(x: Quantized, name: str) -> torch.Tensor:
    """In float32 beside the codes, one for each block."""
    return _as_float32(stored_descales(x, name))


def _as_float32(descales: torch.Tensor) -> torch.Tensor:
    if descales.dtype != torch.uint8:
        return descales.float()
    bits = descales.to(torch.int32) << 23
    # Byte 0 is a subnormal, and byte 255 is NaN.
    return (bits | (((bits == 0) | (bits == 255 << 23)).int() << 22)).view(torch.float32)


def _viewed(x: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    if x.dtype.itemsize != dtype.itemsize:
        raise TypeError(f"{name} must have {8 * dtype.itemsize}-bit elements, got {x.dtype}")
    return x if x.dtype == dtype else x.view(dtype)


def restored(x: Quantized, name: str, whole: bool = True) -> torch.Tensor:
    """The values, in float32. `whole` is that of `stored_descales`."""
    descales = _as_float32(stored_descales(x, name, whole))
    for axis, size in enumerate(x.blocks.sizes if descales.ndim else ()):
        length = x.shape[axis]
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
    return (_unpacked(x.codes) if x.packed else codes_of(x, name).float()) * descales


def _unpacked(pairs: torch.Tensor) -> torch.Tensor:
    """The values of packed e2m1 codes. Their bits, in a float16's places, give 2^-14 of those."""
    pairs = pairs.view(torch.uint8).to(torch.int16)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    return ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16).float() * 2.0**14


def _block_lengths(length: int, size: int) -> list[int]:
    return [length] if size == -1 else [min(size, length - at) for at in range(0, length, size)]
