"""Codes with the descales that restore them."""

from __future__ import annotations

import math
import sys
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

import numpy as np

from .arrays import Array, as_floats, as_offsets, check_choice, dtype_name, on_host
from .blocks import Blocks, as_block
from .casts import code_dtype, coded_format, decode
from .formats import DTYPE_FORMATS, E2M1, E4M3, E8M0, Format
from .layouts import SWIZZLE, swizzle_scales, swizzled_shape, unpack_fp4, unswizzle_scales

_PAIRS = "float4_e2m1fn_x2"  # torch's dtype for packed FP4


@dataclass(frozen=True, eq=False, init=False)
class Quantized:
    """A tensor whose values are `code * descale`, with one descale for each block.

    `codes` are integers, or an array of `format`'s own dtype. `descale` has the shape
    `ceil(shape / block)`, or that of `swizzle_scales` with `scale_layout="128x4"`; with
    `scale_format` it holds codes of that format. Both may be torch tensors, which stay on their
    device. `tensor_descale` is a second factor for the whole tensor, as NVFP4 has. With
    `packed`, each byte of `codes` holds two e2m1 codes along the last axis, the even one low;
    `shape` and `block` count codes, not bytes.
    """

    codes: Any
    descale: Any
    format: Format
    block: tuple[int, ...] | None
    _: KW_ONLY
    cu_seqlens: tuple[int, ...] | None
    scale_format: Format | None
    scale_layout: str | None
    tensor_descale: Any
    packed: bool = False
    # A result of `reference.quantize` keeps its input here, with the known faults of that cast.
    catalogue: ClassVar[Any] = None

    def __init__(
        self,
        codes: Any,
        descale: Any,
        format: Format | str,
        block: Any = None,
        *,
        cu_seqlens: Any = None,
        scale_format: Format | str | None = None,
        scale_layout: str | None = None,
        tensor_descale: Any = None,
        packed: bool = False,
    ) -> None:
        check_choice(scale_layout, (None, SWIZZLE), "scale_layout")
        codes = codes if hasattr(codes, "dtype") else np.asarray(codes)
        descale = descale if hasattr(descale, "dtype") else np.asarray(descale)
        if cu_seqlens is not None:
            cu_seqlens = as_offsets(cu_seqlens, codes.shape[0] if codes.ndim else 0)
        if scale_format is None:
            scale_format = _own_scale_format(descale)
        vars(self).update(
            codes=codes,
            descale=descale,
            format=coded_format(format),
            block=as_block(block, codes.ndim),
            cu_seqlens=cu_seqlens,
            scale_format=scale_format and coded_format(scale_format, "scale_format"),
            scale_layout=scale_layout,
            tensor_descale=None if tensor_descale is None else _one(tensor_descale),
            packed=bool(packed) or dtype_name(codes) == _PAIRS,
        )
        if self.packed:
            _check_holds_pairs(codes, self.format)
        else:
            _check_holds_codes(codes, self.format, "codes")
        if self.scale_format:
            _check_holds_codes(descale, self.scale_format, "descale")
        self._check_descale_shape()

    @classmethod
    def from_mxfp4(cls, blocks: Any, scales: Any) -> Quantized:
        """An MXFP4 weight (..., K) as gpt-oss stores it: `blocks` is uint8 (..., K / 32, 16), or
        (..., K / 2), and `scales` holds exponent bytes (..., K / 32). Nothing is copied."""
        if tuple(blocks.shape) == (*scales.shape, 16):
            blocks = blocks.reshape(*scales.shape[:-1], 16 * scales.shape[-1])
        _check_scales_for_pairs(blocks, scales, 32, "blocks", "scales")
        return cls(blocks, scales, E2M1, 32, scale_format=E8M0, packed=True)

    @classmethod
    def from_nvfp4(
        cls,
        weight: Any,
        weight_scale: Any,
        *,
        weight_scale_2: Any = None,
        weight_global_scale: Any = None,
    ) -> Quantized:
        """An NVFP4 weight (..., K) as checkpoints store it: `weight` is uint8 (..., K / 2), and
        `weight_scale` is e4m3 (..., K / 16). The tensor's own factor goes by the checkpoint's name:
        ModelOpt's `weight_scale_2` multiplies, and compressed-tensors' `weight_global_scale`
        divides."""
        if (weight_scale_2 is None) == (weight_global_scale is None):
            raise TypeError("exactly one of weight_scale_2 and weight_global_scale must be given")
        _check_scales_for_pairs(weight, weight_scale, 16, "weight", "weight_scale")
        if weight_scale_2 is not None:
            whole = _one(weight_scale_2, "weight_scale_2")
        elif (
            isinstance(scale := _one(weight_global_scale, "weight_global_scale"), float)
            and not scale
        ):
            raise ValueError("weight_global_scale divides, so it must not be 0")
        else:
            whole = 1 / scale
        return cls(
            weight, weight_scale, E2M1, 16, scale_format=E4M3, tensor_descale=whole, packed=True
        )

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.codes.shape)
        return (*shape[:-1], 2 * shape[-1]) if self.packed else shape

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.shape, self.block, self.cu_seqlens)

    def decoded(self) -> Array:
        """The codes' own values, before any descale."""
        return decode(self._code_bits(), self.format)

    def descales(self) -> Array:
        """The descales as floats, one for each block."""
        if self.scale_format:
            values = decode(_bits(self.descale, self.scale_format), self.scale_format)
        else:
            values = as_floats(self.descale, "descale", integers=True)
        if self.scale_layout:
            values = unswizzle_scales(values, self.blocks.scale_shape)
        if self.tensor_descale is not None:
            values = values * np.float64(float(self.tensor_descale))
        return values.reshape(self.blocks.scale_shape)

    def swizzled(self) -> Quantized:
        """A copy in numpy arrays, with its descales in the 128x4 layout."""
        copy = self.to_numpy()
        if self.scale_layout:
            return copy
        return replace(copy, descale=swizzle_scales(copy.descale), scale_layout=SWIZZLE)

    @np.errstate(over="ignore", invalid="ignore")
    def dequantize(self, dtype: Any = np.float32) -> Array:
        """The values, as a numpy array. In float64 the product is exact."""
        descale = self.blocks.spread(self.descales())
        return np.asarray(np.multiply(self.decoded(), descale, dtype=dtype))

    def to_numpy(self) -> Quantized:
        """A copy in numpy arrays, with an integer for each code. It shares the cast's input."""
        descale = _bits(self.descale, self.scale_format) if self.scale_format else self.descale
        copy = replace(
            self,
            codes=self._code_bits().copy(),
            descale=on_host(descale).copy(),
            tensor_descale=None if self.tensor_descale is None else float(self.tensor_descale),
            packed=False,
        )
        vars(copy)["catalogue"] = self.catalogue
        return copy

    def recast(self, cast: str) -> Quantized:
        """The result of `reference.quantize` under another `cast`. Any other stays as it is."""
        return (self.catalogue and self.catalogue.recast(cast)) or self

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle leaves the cast's input behind."""
        return {name: x for name, x in vars(self).items() if name != "catalogue"}

    def _code_bits(self) -> Array:
        bits = _bits(self.codes, self.format)
        return unpack_fp4(bits.view(np.uint8)) if self.packed else bits

    def _check_descale_shape(self) -> None:
        wanted, got = self.blocks.scale_shape, tuple(self.descale.shape)
        if self.scale_layout:
            wanted = swizzled_shape(wanted, "descale")
        if got != wanted and not (wanted == () and set(got) == {1}):
            raise ValueError(
                f"descale must have shape {wanted} for codes of shape {self.shape} "
                f"and block={self.block}, got {got}"
            )


def as_quantized_if_fp8(x: Any) -> Any:
    """An array of an FP8 or FP4 dtype as `Quantized` with a descale of 1; all else as it is."""
    format = DTYPE_FORMATS.get(dtype_name(x)) if hasattr(x, "dtype") else None
    return Quantized(x, 1.0, format) if format and format.bits <= 8 else x


def _own_scale_format(descale: Any) -> Format | None:
    """The format that a descale's dtype implies, if it is one of 16 bits or fewer."""
    name = dtype_name(descale)
    if name in ("uint8", "int8"):
        raise TypeError(
            f"descale must hold floats, got {name}. For exponent bytes pass scale_format='e8m0'"
        )
    if name in DTYPE_FORMATS and DTYPE_FORMATS[name].bits <= 16:
        return DTYPE_FORMATS[name]
    return None


def _one(factor: Any, name: str = "tensor_descale") -> Any:
    """One number: a float, or a tensor that stays on its GPU, so that the host need not wait."""
    if math.prod(shape := tuple(getattr(factor, "shape", ()))) != 1:
        raise ValueError(f"{name} must be one number, got shape {shape}")
    factor = factor.reshape(()) if shape else factor
    return factor if getattr(factor, "is_cuda", False) else float(factor)


def _check_holds_pairs(codes: Any, format: Format) -> None:
    if format != E2M1:
        raise ValueError(f"format must be e2m1 for packed codes, got {format.name}")
    if dtype_name(codes) not in ("uint8", "int8", _PAIRS) or not codes.ndim:
        raise TypeError(
            f"codes must be an array of uint8 or {_PAIRS} to be packed, "
            f"got {dtype_name(codes)} of shape {tuple(codes.shape)}"
        )


def _check_scales_for_pairs(pairs: Any, scales: Any, block: int, *names: str) -> None:
    shape = tuple(pairs.shape)
    wanted = (*shape[:-1], *(-(-2 * n // block) for n in shape[-1:]))
    if tuple(scales.shape) != wanted:
        raise ValueError(
            f"{names[1]} must have shape {wanted}, one for each {block} codes of {names[0]} "
            f"{shape}, got {tuple(scales.shape)}"
        )


def _check_holds_codes(array: Any, format: Format, name: str) -> None:
    dtype = dtype_name(array)
    if "int" not in dtype and DTYPE_FORMATS.get(dtype) != format:
        raise TypeError(f"{name} must be {code_dtype(format)} codes of {format.name}, got {dtype}")


def _bits(array: Any, format: Format) -> Array:
    """Codes as integers, whether they came as such or in the format's own dtype."""
    if dtype_name(array) not in (*DTYPE_FORMATS, _PAIRS):
        return on_host(array)
    if hasattr(array, "detach"):  # torch's FP8 and bf16 tensors have no numpy form
        raw = array.detach().cpu().reshape(-1).contiguous()
        as_bytes = on_host(raw.view(sys.modules["torch"].uint8))
        return as_bytes.view(code_dtype(format)).reshape(tuple(array.shape))
    return on_host(array).view(code_dtype(format))
