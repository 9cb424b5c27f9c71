"""`quantize` done wrong, or in another legitimate way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from ...contract.expected import Expected, Place
from ...contract.suspects import Clue, Fault, Suspects, distinct_tiles
from ...numerics.arrays import Array, as_floats
from ...numerics.casts import decode, encode, round_to, step_at
from ...numerics.formats import BF16, FP16, Format
from ...numerics.quantized import Quantized
from ...numerics.scaling import RULES, descales_for, quantize, scale_format_of
from .misreadings import LOOKALIKES, reordered

Cast = Callable[[Array], Array]  # from scaled values to the codes' values


class CastSuspects(Suspects):
    """For the tensors "codes" and "descale" of `quantize(x, format, **options)`."""

    def __init__(self, x: Any, made: Quantized, options: Mapping[str, Any]) -> None:
        self.source, self.made, self.options, self.format = x, made, options, made.format

    def lead(self, failing: Sequence[str]) -> str | None:
        """Nothing is replayed from an input that has changed since."""
        if self.options.get("seed") is not None or not self._is_current():
            return None
        return "descale" if "descale" in failing else "codes"

    def faults(self, clue: Clue) -> Iterator[Fault]:
        if clue.name == "descale":
            yield from self._of_descales(clue)
            return
        for kind, message, cast in _casts(self.format):
            glance = partial(lambda cast: cast(self._scaled[clue.index]), cast)
            yield Fault(kind, message, glance, partial(self._with_cast, cast), ("codes",))
        other = "divide" if self.options.get("cast", "multiply") == "multiply" else "multiply"
        how = "x / descale" if other == "divide" else "x * scale"
        message = f'the kernel rounds {how}, which parts at ties: pass cast="{other}"'
        made = cache(partial(self._codes, cast=other)), self.made.descales()
        yield self._whole(clue, "rounding_mode", message, made, legitimate=True)
        with np.errstate(all="ignore"):
            scaled = self._x * self.made.blocks.spread(1 / self.made.descales())
        message = "the scale is 1 / descale, rounded twice: take it as max / amax"
        made = cache(partial(_plain(self.format), scaled)), self.made.descales()
        yield self._whole(clue, "rounding_mode", message, made)

    @cached_property
    def _x(self) -> Array:
        return as_floats(self.source, "x", integers=True)

    @cached_property
    def _amax(self) -> Array:
        return self.made.blocks.reduce(np.abs(self._x))

    @cached_property
    @np.errstate(all="ignore")
    def _scaled(self) -> Array:
        scale = 1 / self.made.descales()
        if self.options.get("cast") == "divide":
            return self._x / self.made.blocks.spread(self.made.descales())
        if self._rule == "amax":
            amax = self._bounded(self._amax).astype(np.float32)
            scale = np.where(amax > 0, np.float32(self.format.max) / amax, scale)
        return self._x * self.made.blocks.spread(scale)

    @property
    def _rule(self) -> str:
        return self.options.get("rule", "amax")

    def _bounded(self, amax: Array) -> Array:
        bounds = self.options.get("amax_floor", 0), self.options.get("amax_cap", np.inf)
        return np.clip(amax, *bounds)

    def _descales(self, amax: Array, format: Format | None = None, rule: str = "") -> Array:
        return descales_for(self._bounded(amax), format or self.format, rule or self._rule)

    def _is_current(self) -> bool:
        same = self._x.shape == self.made.shape
        return same and np.array_equal(self._codes(), self.made.decoded(), equal_nan=True)

    def _codes(self, **changes: Any) -> Array:
        return quantize(self._x, self.format, **{**self.options, **changes}).decoded()

    def _with_cast(self, cast: Cast, _: Sequence[tuple[str, Place]]) -> dict[str, Expected]:
        return {"codes": Expected(cast(self._scaled))}

    def _whole(
        self,
        clue: Clue,
        kind: str,
        message: str,
        made: tuple[Callable[[], Array] | None, Array],
        legitimate: bool = False,
    ) -> Fault:
        """Codes of None are those that the descales call for, to within one tie."""
        codes, descales = made

        def results(_: Sequence[tuple[str, Place]]) -> dict[str, Expected]:
            if codes is not None:
                return {"codes": Expected(codes()), "descale": Expected(descales)}
            scaled = self._x / self.made.blocks.spread(descales.astype(np.float64))
            near = np.clip(scaled, -self.format.max, self.format.max)
            reach = step_at(near, self.format) * 0.501
            return {
                "codes": Expected(np.nan_to_num(near), bias=np.nan_to_num(reach)),
                "descale": Expected(descales),
            }

        def glance() -> Array:
            return np.asarray(codes() if codes and clue.name == "codes" else descales)[clue.index]

        return Fault(kind, message, glance, results, ("codes", "descale"), legitimate)

    def _of_descales(self, clue: Clue) -> Iterator[Fault]:
        whole, rule, blocks = partial(self._whole, clue), self._rule, self.made.blocks
        own, theirs, codes = self.made.descales(), clue.actual["descale"], self.made.decoded
        for words, moved in reordered(own) if own.size > 1 else ():
            yield whole(
                "scale_layout", f"the descales {words.replace('read', 'stored')}", (codes, moved)
            )
        if own.size > 1 and np.array_equal(np.sort(own, None), np.sort(theirs, None)):
            message = "the right descales are stored in another order: check their layout"
            yield whole("scale_layout", message, (codes, theirs))
        if np.allclose(theirs * own, 1, rtol=1e-6):
            message = "the scales are stored, not the descales: store their reciprocals"
            yield whole("gain", message, (codes, theirs))
        for other in (
            r for r in RULES if r != rule and scale_format_of(r) == scale_format_of(rule)
        ):
            message = f'the kernel takes its scales by another rule: pass rule="{other}"'
            kind = "input_quantization" if "amax" in (rule, other) else "rounding_mode"
            made = partial(self._codes, rule=other), self._descales(self._amax, rule=other)
            yield whole(kind, message, made, legitimate=True)
        length = self._x.shape[-1] if self._x.ndim else 0
        for tile, words in distinct_tiles(lambda tile: length % tile):
            if length % tile and length > tile:
                message = f"the last partial tile is left out of the amax ({words}): include it"
                sizes = np.abs(self._x)
                sizes[..., length // tile * tile :] = 0
                yield whole("tail", message, (None, self._descales(blocks.reduce(sizes))))
        message = "the amax is the largest value, not the largest magnitude: take abs first"
        largest = blocks.reduce(np.maximum(self._x, 0))
        yield whole("saturation", message, (None, self._descales(largest)))
        for format in (BF16, FP16):
            message = (
                f"the amax is rounded to {format.name} before it sets the scale: keep it exact"
            )
            rounded = self._descales(round_to(self._amax, format))
            yield whole("rounding_mode", message, (None, rounded))
        for twin in LOOKALIKES.get(self.format, ()):
            message = (
                f"the scales are for {twin.name}'s maximum of {twin.max:g}: use {self.format.max:g}"
            )
            yield whole("format_mixup", message, (None, self._descales(self._amax, twin)))
        # Whatever their source, scales may be consistent with the codes and still be wrong.
        if np.isfinite(theirs).all() and (theirs > 0).all():
            if (theirs < own * 0.999).any():
                message = "the scales are too large, and the largest values clip: check the amax"
                yield whole("saturation", message, (None, theirs))
            elif (theirs > own * 1.001).any():
                message = "the scales are too small, and range is lost: check what the amax covers"
                yield whole("underflow", message, (None, theirs))


def _plain(format: Format, **options: Any) -> Cast:
    return lambda x: decode(encode(x, format, **options), format)


def _casts(format: Format) -> Iterator[tuple[str, str, Cast]]:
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
