"""A cast done in the other ways that kernels do it, rightly or wrongly."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from ...contract.common_values import tile_words, tiles_by_effect
from ...contract.expected import Expected
from ...contract.fault import Catalogue, Fault, Places, Rerun, Sample
from ...contract.limits import FLOAT32_ROUNDINGS
from ...numerics.arrays import Array
from ...numerics.casts import decode, encode, round_to, step_at
from ...numerics.formats import BF16, FP16, Format
from ...numerics.quantized import Quantized
from ...numerics.scaling import CASTS, RULES, descales_for, quantize, scale_format_of, scaled_values
from .draws import with_their_draw
from .misreadings import LOOKALIKES, reordered
from .ties import with_their_ties

Cast = Callable[[Array], Array]  # from scaled values to the values of their codes


@dataclass(frozen=True)
class _OtherRounding(Rerun):
    """The `scaled` values, in each order of the arithmetic, go through another cast."""

    scaled: Sequence[Array]
    cast: Cast

    def preview(self, sample: Sample) -> Array:
        own, *others = (self.cast(x[sample.index]) for x in self.scaled)
        theirs = sample.actual["codes"][sample.index]
        return np.where(np.any([x == theirs for x in others], axis=0), theirs, own)

    def results(self, places: Places | None = None) -> dict[str, Expected]:
        return {"codes": _any_of([self.cast(x) for x in self.scaled])}


@dataclass(frozen=True)
class _OtherDescales(Rerun):
    """`codes()` gives the codes that go with these descales."""

    descales: Array
    codes: Callable[[], Expected]

    def preview(self, sample: Sample) -> Array:
        return (self.codes().exact if sample.name == "codes" else self.descales)[sample.index]

    def results(self, places: Places | None = None) -> dict[str, Expected]:
        slack = FLOAT32_ROUNDINGS * np.abs(np.nan_to_num(self.descales))
        return {"codes": self.codes(), "descale": Expected(self.descales, bias=slack)}


class CastFaults(Catalogue):
    """For the codes and the descales of `right`, which is `quantize(x, format, **options)`."""

    outputs = ("descale", "codes")

    def __init__(self, x: Array, right: Quantized, options: Mapping[str, Any]) -> None:
        self.x, self.right, self.options, self.format = x, right, options, right.format
        self.rule: str = options.get("rule", "amax")

    def recast(self, cast: str) -> Quantized | None:
        """The same cast in another order of the arithmetic, if it can still be made."""
        return self._quantized(cast=cast) if self._can_rerun else None

    def with_ties_of(self, theirs: Array) -> Array:
        """The right codes, with each tie or draw as in the kernel's if that is right too."""
        own = self.right.decoded()
        if self._is_stochastic and self._is_intact:
            return with_their_draw(own, theirs, self._scaled, self.format)
        to_nearest = self.options.get("rounding", "nearest_even") == "nearest_even"
        if np.array_equal(own, theirs) or not (to_nearest and self._can_rerun):
            return own
        inexact = self.right.blocks.spread(np.frexp(self.right.descales())[0] != 0.5)
        return with_their_ties(own, theirs, self._scaled, inexact, self.format)

    def conventions(self) -> Iterator[Fault]:
        if not self._can_rerun:
            return
        for rule in RULES:
            if rule != self.rule and scale_format_of(rule) == scale_format_of(self.rule):
                kind = "input_quantization" if "amax" in (self.rule, rule) else "rounding_mode"
                descales = self._descales(self._amax, rule=rule)
                run = _OtherDescales(descales, cache(partial(self._codes, rule=rule)))
                message = "the kernel takes its scales by another rule"
                yield Fault(kind, message, run, {"variety": rule}, f'rule="{rule}"')

    def faults(self, sample: Sample | None) -> Iterator[Fault]:
        if self._is_stochastic and self._is_intact and (sample is None or sample.name == "codes"):
            yield from self._without_chance()
        if not self._can_rerun:
            return
        if sample is None or sample.name == "codes":
            yield from self._of_codes()
        if sample is None or sample.name == "descale":
            theirs = sample.actual["descale"] if sample else None
            yield from self._of_stored_descales(theirs)
            yield from self._of_amaxes(theirs)

    def _of_codes(self) -> Iterator[Fault]:
        for kind, message, cast in _casts(self.format):
            yield Fault(kind, message, _OtherRounding(self._scaled, cast), {"variety": message})

    def _without_chance(self) -> Iterator[Fault]:
        for words, rounding in (("to nearest", "nearest_even"), ("toward zero", "toward_zero")):
            message = f"the cast rounds {words}, and not stochastically: check its random numbers"
            run = _OtherRounding(self._scaled, _plain(self.format, rounding=rounding))
            yield Fault("rounding_mode", message, run, {"variety": message})

    def _of_stored_descales(self, theirs: Array | None) -> Iterator[Fault]:
        """The codes are right, but what is stored beside them is not. `theirs` is the kernel's."""

        def stored(kind: str, message: str, descales: Array) -> Fault:
            run = _OtherDescales(descales, self._codes)
            return Fault(kind, message, run, {"variety": message})

        own = self.right.descales()
        for words, moved in reordered(own) if own.size > 1 else ():
            yield stored("scale_layout", f"the descales {words.replace('read', 'stored')}", moved)
        if theirs is None:
            return
        if own.size > 1 and np.allclose(np.sort(own, None), np.sort(theirs, None), 1e-6, 0):
            message = "the right descales are stored in another order: check their layout"
            yield stored("scale_layout", message, theirs)
        if np.allclose(theirs * own, 1, rtol=1e-6):
            message = "the scales are stored, not the descales: store their reciprocals"
            yield stored("gain", message, theirs)

    def _of_amaxes(self, theirs: Array | None) -> Iterator[Fault]:
        """The descales are wrong, and the codes agree with them."""

        def scaled_by(kind: str, variety: str, message: str, descales: Array) -> Fault:
            run = _OtherDescales(descales, partial(self._codes_near, descales))
            return Fault(kind, message, run, {"variety": variety})

        blocks, length = self.right.blocks, self.x.shape[-1] if self.x.ndim else 0
        for tiles in tiles_by_effect(lambda tile: length % tile):
            if length % tiles[0] and length > tiles[0]:
                sizes = np.abs(self.x)
                sizes[..., length // tiles[0] * tiles[0] :] = 0
                words = tile_words(tiles)
                message = f"the last partial tile is left out of the amax ({words}): include it"
                found = scaled_by("tail", "amax", message, self._descales(blocks.reduce(sizes)))
                yield replace(found, params={"tiles": tiles})
        message = "the amax is the largest value, not the largest magnitude: take abs first"
        largest = blocks.reduce(np.maximum(self.x, 0))
        yield scaled_by("saturation", "no_abs", message, self._descales(largest))
        for format in (BF16, FP16):
            message = (
                f"the amax is rounded to {format.name} before it sets the scale: keep it exact"
            )
            descales = self._descales(round_to(self._amax, format))
            yield scaled_by("rounding_mode", format.name, message, descales)
        for twin in LOOKALIKES.get(self.format, ()):
            top = self.format.max
            message = f"the scales are for {twin.name}'s maximum of {twin.max:g}: use {top:g}"
            yield scaled_by("format_mixup", twin.name, message, self._descales(self._amax, twin))
        # Whatever their source, scales may be consistent with the codes and still be wrong.
        if theirs is not None and np.isfinite(theirs).all() and (theirs > 0).all():
            own = self.right.descales()
            if (theirs < own * 0.999).any():
                message = "the scales are too large, and the largest values clip: check the amax"
                yield scaled_by("saturation", "too_large", message, theirs)
            elif (theirs > own * 1.001).any():
                message = "the scales are too small, and range is lost: check what the amax covers"
                yield scaled_by("underflow", "too_small", message, theirs)

    @property
    def _is_stochastic(self) -> bool:
        return self.options.get("seed") is not None

    @property
    def _can_rerun(self) -> bool:
        return not self._is_stochastic and self._is_intact

    @cached_property
    def _is_intact(self) -> bool:
        """Whether the input has not been overwritten since the cast."""
        if self.x.shape != self.right.shape:
            return False
        return np.array_equal(self._quantized().decoded(), self.right.decoded(), equal_nan=True)

    @cached_property
    def _amax(self) -> Array:
        return self.right.blocks.reduce(np.abs(self.x))

    @cached_property
    def _scaled(self) -> list[Array]:
        """The values as they go into the rounding, in the call's own order and then the others."""
        casts = dict.fromkeys((self.options.get("cast", CASTS[0]), *CASTS))
        where = self.x, self.right.blocks, self._bounded(self._amax), self.format, self.rule
        return [scaled_values(*where, cast) for cast in casts]

    def _bounded(self, amax: Array) -> Array:
        bounds = self.options.get("amax_floor", 0), self.options.get("amax_cap", np.inf)
        return np.clip(amax, *bounds)

    def _descales(self, amax: Array, format: Format | None = None, rule: str = "") -> Array:
        return descales_for(self._bounded(amax), format or self.format, rule or self.rule)

    def _quantized(self, **changes: Any) -> Quantized:
        return quantize(self.x, self.format, **{**self.options, **changes})

    def _codes(self, **changes: Any) -> Expected:
        return _any_of([self._quantized(**changes, cast=cast).decoded() for cast in CASTS])

    def _codes_near(self, descales: Array) -> Expected:
        """The codes that these descales call for, whichever way a tie falls."""
        scaled = self.x / self.right.blocks.spread(descales.astype(np.float64))
        near = np.clip(scaled, -self.format.max, self.format.max)
        return Expected(np.nan_to_num(near), bias=np.nan_to_num(step_at(near, self.format) * 0.501))


def _any_of(codes: Sequence[Array]) -> Expected:
    return Expected(codes[0], bias=np.nan_to_num(np.ptp(codes, axis=0), posinf=0))


def _plain(format: Format, **options: Any) -> Cast:
    return lambda x: decode(encode(x, format, **options), format)


def _casts(format: Format) -> Iterator[tuple[str, str, Cast]]:
    """Wrong ways to round scaled values, each with its kind of finding and its message."""
    plain, nearest = _plain(format), "round once, to nearest even"

    def cleared(bits: int, x: Array) -> Array:
        return plain((x.astype(np.float32).view(np.int32) & -1 << bits).view(np.float32))

    def stepped(to_integer: Cast, x: Array) -> Array:
        return plain(to_integer(x / step_at(x, format)) * step_at(x, format))

    def no_carry(x: Array) -> Array:
        carried = np.frexp(plain(x))[1] > np.frexp(x)[1]
        return plain(x) / np.where(carried & (np.abs(x) >= 2.0**format.min_exponent), 2, 1)

    def flushed(before: bool, x: Array) -> Array:
        return plain(x) * (np.abs(x if before else plain(x)) >= 2.0**format.min_exponent)

    for words, cast in (
        ("the cast rounds toward zero", _plain(format, rounding="toward_zero")),
        ("ties round away from zero", partial(stepped, lambda x: np.trunc(x + np.sign(x) / 2))),
        ("ties round up", partial(stepped, lambda x: np.floor(x + 0.5))),
        ("the cast rounds down", partial(stepped, np.floor)),
        ("the low 13 bits of the float32 are cleared before the cast", partial(cleared, 13)),
        ("the low 16 bits of the float32 are cleared before the cast", partial(cleared, 16)),
        ("values are rounded to bf16 before the cast", lambda x: plain(round_to(x, BF16))),
        ("values are rounded to fp16 before the cast", lambda x: plain(round_to(x, FP16))),
        ("a mantissa that rounds up does not carry into the exponent", no_carry),
    ):
        yield "rounding_mode", f"{words}: {nearest}", cast
    for before in (True, False):
        message = "subnormals are flushed to zero: keep them"
        yield "underflow", message, partial(flushed, before)
    if format.nan_code is not None:
        message = f"values beyond {format.max:g} overflow: clamp before the cast"
        yield "saturation", message, _plain(format, saturate=False)
    for twin in LOOKALIKES.get(format, ()):
        message = f"the codes are those of {twin.name}: cast to {format.name}"
        yield "format_mixup", message, partial(lambda f, x: decode(encode(x, f), format), twin)
