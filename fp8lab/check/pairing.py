"""Make each pair of tensors ready for `diff`: values on one side, a budget on the other."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..diff import Actual
from ..diff.plain import plain_budget, tolerance
from ..interop import values_and_format
from ..reference.contract.axes import LAYOUT_AXES, ROW_STATISTICS
from ..reference.contract.casting import code_for_code, with_descales
from ..reference.contract.expected import Expected, Segments
from ..reference.numerics.arrays import Array, as_offsets, check_choice, dtype_name, on_host
from ..reference.numerics.blocks import Blocks
from ..reference.numerics.quantized import Quantized
from .storage import as_stored, trusted_descales

Pairs = dict[str, tuple[Actual, Expected]]

_PLAIN_HINT = (
    "expected is a plain array, so little more than one rounding to its dtype was allowed for. If "
    "the kernel rounds more, compare with expect(ref, *inputs) or use compare_kernel(ref, ...)"
)


@dataclass(frozen=True)
class Options:
    """The keywords of `compare`."""

    atol: float | None
    rtol: float | None
    cu_seqlens: Any
    layout: str | None

    def __post_init__(self) -> None:
        check_choice(self.layout, (None, *LAYOUT_AXES), "layout")
        if self.cu_seqlens is not None and self.layout not in (None, "thd"):
            raise ValueError(
                f"layout must be 'thd' or None when cu_seqlens is given, got {self.layout!r}"
            )

    @property
    def tolerant(self) -> bool:
        return self.atol is not None or self.rtol is not None


def pairs(name: str, actual: Any, expected: Any, options: Options) -> Pairs:
    """One pair, and a second, "NAME.descale", if the descales are judged too."""
    if isinstance(actual, Expected):
        raise TypeError(
            f"actual must be the kernel's result, got the reference's for {name!r}: "
            "the order is (actual, expected)"
        )
    if _holds_integers(actual) and _holds_integers(expected):
        got, plain = _integers(actual, expected)
    else:
        got, plain = _read(actual, f"actual[{name!r}]"), None
        if not isinstance(expected, Expected):
            plain = _read(expected, f"expected[{name!r}]", copy=False)
    shape = plain.values.shape if plain else expected.shape
    if got.values.shape != shape:
        raise ValueError(f"actual[{name!r}] must have shape {shape}, got {got.values.shape}")
    frame = framed(name, plain.values, options) if plain else agreeing(name, expected, options)

    if options.tolerant:
        bias = tolerance(frame.exact, options.atol, options.rtol)
        return {name: (Actual(got.values), frame.with_values(frame.exact, bias=bias))}
    if frame.storage and frame.storage.descales:
        return _with_descales(name, actual, got, frame)
    if isinstance(actual, Quantized) and isinstance(expected, Quantized):
        return _code_for_code(name, actual, expected, frame)
    if isinstance(actual, Quantized) and not (frame.storage and frame.storage.descale):
        got = replace(got, descale=trusted_descales(actual, frame.exact))
    if plain is None:
        return {name: (as_stored(got, frame.storage, not isinstance(actual, Quantized)), frame)}
    scaled = isinstance(actual, Quantized) or isinstance(expected, Quantized)
    if not got.format or (got.format.bits <= 8 and got.format == plain.format and not scaled):
        return {name: (Actual(got.values), frame)}
    budget = plain_budget(plain.values, (got, plain))
    return {name: (got, frame.with_values(frame.exact, **budget, hint=_PLAIN_HINT))}


def _read(x: Any, name: str, copy: bool = True) -> Actual:
    if isinstance(x, Quantized):
        return Actual(x.dequantize(np.float64), x.format, x.blocks.spread(x.descales()))
    if _holds_integers(x) and not _holds_codes(x):
        x = on_host(x).astype(np.float64)
    return Actual(*values_and_format(x, name, copy))


def _holds_integers(x: Any) -> bool:
    if isinstance(x, Quantized | Expected):
        return False
    return dtype_name(x if hasattr(x, "dtype") else np.asarray(x)).startswith(
        ("int", "uint", "bool")
    )


def _holds_codes(x: Any) -> bool:
    """Beside floats, small integers are most likely codes that came without their format."""
    return hasattr(x, "dtype") and dtype_name(x) in ("uint8", "int8", "uint16", "int16")


def _integers(actual: Any, expected: Any) -> tuple[Actual, Actual]:
    """Both sides with no format, so that they must be equal."""
    got, wanted = on_host(actual), on_host(expected)
    values = [x.astype(np.float64) for x in (got, wanted)]
    if got.shape == wanted.shape:  # float64 would make neighbours over 2 ** 53 equal
        merged = (got != wanted) & (values[0] == values[1])
        values[0] = np.where(merged, np.nextafter(values[0], np.inf), values[0])
    return Actual(values[0]), Actual(values[1])


def _code_for_code(name: str, actual: Quantized, expected: Quantized, frame: Expected) -> Pairs:
    for what, got, wanted in (
        ("format", actual.format.name, expected.format.name),
        ("block", actual.blocks.sizes, expected.blocks.sizes),
        ("cu_seqlens", actual.cu_seqlens, expected.cu_seqlens),
    ):
        if got != wanted:
            raise ValueError(
                f"actual[{name!r}] must have {what} {wanted} to be compared code for code, "
                f"got {got}. To compare values, dequantize one side"
            )
    codes, descales = code_for_code(expected, actual).values()
    codes = codes.changed(axes=frame.axes, segments=frame.segments)
    return {
        name: (Actual(actual.decoded()), codes),
        f"{name}.descale": (Actual(actual.descales()), descales),
    }


def _with_descales(name: str, actual: Any, got: Actual, expected: Expected) -> Pairs:
    """For an output that its operation says is quantized."""
    descales, storage = with_descales({name: expected})[f"{name}.descale"], expected.storage
    assert storage is not None
    blocks = Blocks(expected.shape, storage.block)
    if not isinstance(actual, Quantized):
        if got.format and got.format.bits <= 8:
            raise TypeError(
                f"actual[{name!r}] must come with its descales: return Quantized(codes, descale, "
                "format, block), or the pair (codes, descale)"
            )
        # The kernel has dequantized it, so its descales are unknown: allow for the largest.
        largest = np.nan_to_num(descales.exact + descales.bias)
        return {name: (Actual(got.values, storage.format, blocks.spread(largest)), expected)}
    if actual.format != storage.format or actual.blocks.scale_shape != descales.shape:
        raise ValueError(
            f"actual[{name!r}] must have format {storage.format.name} and block={storage.block}, "
            f"got {actual.format.name} and block={actual.block}"
        )
    return {name: (got, expected), f"{name}.descale": (Actual(actual.descales()), descales)}


def framed(name: str, exact: Array, options: Options) -> Expected:
    """A plain array with the axes that the options give it.

    An array with one axis fewer than the layout is taken to hold one value for each row.
    """
    layout, packed = options.layout, options.cu_seqlens is not None
    if not packed and layout is None:
        return Expected(exact, copy=False)
    by_rank: dict[int, tuple[str, ...]] = {
        4: LAYOUT_AXES[layout or "thd"],
        3: ("batch", "head", "seq"),
    }
    if packed or layout == "thd":
        by_rank = {3: LAYOUT_AXES["thd"], 2: ("token", "dim"), 1: ("token",)}
    if exact.ndim not in by_rank:
        given = "cu_seqlens" if packed else f"layout={layout!r}"
        raise ValueError(
            f"expected[{name!r}] must have shape ({', '.join(by_rank[max(by_rank)])}) "
            f"with {given}, got {exact.shape}"
        )
    axes = by_rank[exact.ndim]
    if not packed:
        return Expected(exact, axes=axes, copy=False)
    ends = on_host(options.cu_seqlens).ravel()[-1:]
    heads_first = name in ROW_STATISTICS or (exact.ndim and len(exact) not in ends)
    if exact.ndim == 2 and heads_first and exact.shape[1] in ends:
        axes = ("head", "token")
    offsets = as_offsets(options.cu_seqlens, exact.shape[axes.index("token")])
    return Expected(exact, axes=axes, segments=Segments("token", offsets), copy=False)


def agreeing(name: str, expected: Expected, options: Options) -> Expected:
    """An `Expected` has its own axes and segments; options may only repeat them."""
    if options.cu_seqlens is not None:
        own = expected.segments and list(expected.segments.offsets)
        given = on_host(options.cu_seqlens).tolist()
        if given != own:
            raise ValueError(
                f"cu_seqlens must be left out or equal expected[{name!r}]'s own, {own}, got {given}"
            )
    axes = LAYOUT_AXES.get(options.layout or "")
    if axes and name not in ROW_STATISTICS and expected.axes != axes:
        raise ValueError(
            f"layout must be left out or match expected[{name!r}]'s axes {expected.axes}, "
            f"got {options.layout!r}"
        )
    return expected
