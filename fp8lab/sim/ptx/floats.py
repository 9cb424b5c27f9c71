"""PTX's instructions on floats, and `cvt`."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ...reference.numerics.arrays import Array
from ...reference.numerics.casts import decode, encode, step_at
from ...reference.numerics.formats import (
    BF16,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FP16,
    FP32,
    FP64,
    TF32,
    Format,
)
from .. import arithmetic
from ..tracer import TRACER
from ..values import codes_of, flushed, saturated, to_float64
from .registers import Register, Unsupported, holding, packed

FORMATS = {
    "f64": FP64, "f32": FP32, "tf32": TF32, "f16": FP16, "bf16": BF16,
    "e4m3": E4M3, "e5m2": E5M2, "e2m1": E2M1, "ue8m0": E8M0,
}  # fmt: skip
_MODES = {"rn": "n", "rz": "z", "rp": "u", "rm": "d"}
_KNOWN = {
    *_MODES, *(f"{mode}i" for mode in _MODES), "rna", "rs", "approx", "full", "ftz", "sat",
    "satfinite", "relu", "NaN", "xorsign", "abs",
}  # fmt: skip
# The approximations are computed in float64.
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "ex2": np.exp2, "lg2": np.log2, "tanh": np.tanh, "sin": np.sin, "cos": np.cos,
    "abs": np.abs, "neg": np.negative, "copysign": lambda sign, x: np.copysign(x, sign),
}  # fmt: skip
OPCODES = {*_FUNCTIONS, *arithmetic.EXACT, "mad", "min", "max"}


def layout_of(type: str) -> tuple[Format | None, int]:
    """A type's format, or None for integers, and how many of them it packs."""
    name, _, count = type.partition("x")
    return FORMATS.get(name), int(count or 1)


def unpacked(register: Register, type: str, modifiers: Collection[str]) -> list[Array]:
    format, count = layout_of(type)
    assert format
    lanes = [register.part(n * format.bits, format.bits).as_floats(format) for n in range(count)]
    return [_flushed(x, format) for x in lanes] if "ftz" in modifiers else lanes


def compute(opcode: str, modifiers: Sequence[str], type: str, *sources: Register) -> Register:
    format, mode = layout_of(type)[0], _mode(modifiers)
    assert format
    opcode, results = "fma" if opcode == "mad" else opcode, []
    for operands in zip(*(unpacked(x, type, modifiers) for x in sources), strict=True):
        if opcode in ("min", "max"):
            result = _extreme(opcode, modifiers, operands)
        elif opcode in _FUNCTIONS:
            if len(operands) != 1 + (opcode == "copysign"):
                raise Unsupported
            result = _FUNCTIONS[opcode](*(x.astype(np.float64) for x in operands))
        elif opcode == "div" and "approx" in modifiers:
            result = arithmetic.fast_divide(*operands)
        elif format.bits == 16:
            result = arithmetic.EXACT[opcode](*operands)
        elif format is FP64 and mode != "n":
            raise Unsupported
        else:
            result = arithmetic.rounded(opcode, mode, *operands)
        results.append(_rounded(result, format, modifiers))
    return packed(results, format.bits)


def convert(modifiers: Sequence[str], target: str, source: str, *sources: Register) -> Register:
    """`cvt`. Of two sources, the first goes to the upper half."""
    new, old, mode = layout_of(target)[0], layout_of(source)[0], _mode(modifiers)
    if not all(
        format or re.fullmatch(r"[su](8|16|32|64)", x)
        for format, x in ((new, target), (old, source))
    ):
        raise Unsupported
    if not (old or new):
        return _integer_to_integer(sources[0], target, source, "sat" in modifiers)
    if not old:
        whole = sources[0].as_integers(int(source[1:]), source[0] == "s")
        exact = to_float64(whole) if new is not FP64 else whole.astype(np.longdouble)
        return _rounded(exact, FORMATS[target], modifiers)
    values = sources[:-1] if "rs" in modifiers else sources
    flushing = modifiers if old is FP32 else ()
    lanes = [x for register in reversed(values) for x in unpacked(register, source, flushing)]
    if len(lanes) != layout_of(target)[1] or old is TF32:
        raise Unsupported
    if any(x.endswith("i") for x in modifiers):
        lanes = [arithmetic.TO_WHOLE[mode](x) for x in lanes]
        if tracer := TRACER.get():
            tracer.stepped("a cast to integers")
    if not new:
        whole = saturated(
            lanes[0], np.dtype(f"{'i' if target[0] == 's' else 'u'}{int(target[1:]) // 8}")
        )
        return Register(whole.astype(np.uint64))
    if "rs" in modifiers:  # each half has random bits, which are added to those that are cut off
        if new.bits != 16:
            raise Unsupported
        cut = 23 - new.mantissa_bits
        draws = [sources[-1].part(16 * n, cut).as_integers(cut) / 2**cut for n in range(2)]
        return packed(
            [_rounded(x, new, modifiers, d) for x, d in zip(lanes, draws, strict=True)], 16
        )
    return packed([_rounded(x, new, modifiers) for x in lanes], 32 if new is TF32 else new.bits)


def _mode(modifiers: Collection[str]) -> str:
    if not _KNOWN.issuperset(modifiers):
        raise Unsupported
    return next((_MODES[x[:2]] for x in modifiers if x[:2] in _MODES), "n")


def _flushed(x: Array, format: Format) -> Array:
    return flushed(x) if format.bits >= 32 else x * (np.abs(x) >= 2.0**format.min_exponent)


def _extreme(opcode: str, modifiers: Collection[str], operands: Sequence[Array]) -> Array:
    pick = getattr(arithmetic, f"{opcode}imum" if "NaN" in modifiers else f"f{opcode}")
    result: Array = reduce(pick, map(np.abs, operands) if "abs" in modifiers else operands)
    if "xorsign" in modifiers:
        return np.where(np.signbit(operands[0]) ^ np.signbit(operands[1]), -result, result)
    return result


def _integer_to_integer(x: Register, target: str, source: str, saturating: bool) -> Register:
    new, old = int(target[1:]), int(source[1:])
    if not saturating and source[0] == target[0] == "u":
        return x.part(0, min(old, new))
    whole, limits = (
        x.as_integers(old, source[0] == "s"),
        np.iinfo(f"{'uint' if target[0] == 'u' else 'int'}{new}"),
    )
    whole = whole.clip(limits.min, limits.max) if saturating else whole
    return Register(whole.astype(limits.dtype).astype(np.uint64))


def _rounded(
    x: Array, format: Format, modifiers: Collection[str], draws: Array | None = None
) -> Register:
    mode, tracer = _mode(modifiers), TRACER.get()
    if "sat" in modifiers:
        x = np.where(x > 0, np.minimum(x, 1), 0)
    if "relu" in modifiers:
        x = np.where(x <= 0, 0, x)
    if "satfinite" in modifiers and (format.bits > 8 or format is E8M0):
        x = np.clip(x, -format.max, format.max)
    if format in (FP32, FP64):
        x = arithmetic.directed(x, x.astype(f"f{format.bits // 8}"), mode)
        x = flushed(x) if "ftz" in modifiers else x
        return holding(np.where(np.isnan(x), _NAN[format.bits], x), format)
    if format is E8M0:
        if tracer:
            tracer.stepped("a cast to e8m0")
        return holding(
            _codes(np.maximum(np.abs(x), 2.0**-127), format, mode, "satfinite" in modifiers)
        )
    if format is TF32:
        bits = x.view(np.uint32)
        bits = bits + (0x1000 if "rna" in modifiers else (0xFFF + (bits >> 13 & 1)) * (mode == "n"))
        real = np.where(np.isnan(x), _NAN[32], (bits >> 13 << 13).view(np.float32))
        return holding(tracer.rounded(x, TF32, lambda: real, mode == "z") if tracer else real, FP32)
    x = x.astype(np.float64)
    codes = _codes(x, format, mode, format.bits <= 8, draws)
    if "ftz" in modifiers:
        codes = codes_of(_flushed(decode(codes, format), format), format)
    if not tracer:
        return holding(codes)
    kept = tracer.rounded(x.astype(np.float32), format, lambda: decode(codes, format), mode == "z")
    return holding(codes, format, kept)


_NAN: dict[int, Any] = {
    32: np.uint32(2**31 - 1).view(np.float32),
    64: np.uint64(2**63 - 1).view(np.float64),
}


def _codes(
    x: Array, format: Format, mode: str, saturating: bool, draws: Array | None = None
) -> Array:
    if format.nan_code is None:
        return encode(np.where(np.isnan(x), np.inf, x), format)
    if mode == "n" and draws is None:
        return codes_of(x, format)
    codes = encode(x, format, rounding="toward_zero", saturate=saturating)
    below = np.abs(decode(codes, format))
    if draws is None:
        away = {"z": np.zeros_like(x, bool), "u": x > 0, "d": x < 0}[mode] & (np.abs(x) > below)
    else:
        away = (np.abs(x) - below) / step_at(below, format) + draws >= 1
    codes = codes + (away & (below < format.max if saturating else True))
    return np.where(np.isnan(x), (format.sign_bit or 256) - 1, codes).astype(codes.dtype)
