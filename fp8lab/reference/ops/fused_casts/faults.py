"""The catalogue of a fused cast: another step before the cast, or other descales in it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...contract.casting import with_descales
from ...contract.expected import Expected
from ...contract.fault import Catalogue, Fault, Places, Rerun, Sample
from ...numerics.arrays import Array
from ...numerics.blocks import Blocks
from ...numerics.casts import step_at
from ...numerics.formats import Format
from ...numerics.layouts import swizzle_scales, swizzled_shape, unswizzle_scales
from ...numerics.scaling import RULES, descales_for
from ..quantize.misreadings import LOOKALIKES, reordered
from .noise import BF16_ERROR, Problem
from .steps import Other

_CAST = ("out", "out.descale")
_USUAL_FLOORS = (1e-4, 1 / 512, 1e-10, 1e-12)  # DeepGEMM's, vLLM's two, and FBGEMM's


def _format(out: Expected) -> Format:
    assert out.storage
    return out.storage.format


def _blocks(out: Expected) -> Blocks:
    assert out.storage
    return Blocks(out.shape, out.storage.block)


def _descales_of(out: Expected) -> Expected:
    return with_descales({"out": out})["out.descale"]


def _nearest_passing(sample: Sample, guess: Array, share: Array | float, out: Expected) -> Array:
    """The kernel's sampled values, moved to within rounding of `guess`, which may itself be off by
    this `share`. FP8's own error would otherwise hide the difference between slight faults."""
    actual, slack = sample.actual[sample.name][sample.index], share * np.abs(guess)
    if sample.name == "out" and "out.descale" in sample.actual:
        descale = np.abs(_at(sample.actual["out.descale"], sample, out))
        slack = slack + step_at(actual / descale, _format(out)) * descale / 2
    return np.where(
        np.isfinite(actual + slack), np.clip(actual, guess - slack, guess + slack), guess
    )


def _at(by_block: Array, sample: Sample, out: Expected) -> Array:
    """The value of each sampled element's block."""
    if sample.name != "out" or not by_block.ndim:
        return by_block[sample.index] if by_block.ndim else by_block
    sizes = _blocks(out).sizes
    return by_block[
        tuple(i // n if n > 0 else 0 * i for i, n in zip(sample.index, sizes, strict=True))
    ]


@dataclass(frozen=True)
class _Changed(Rerun):
    """`right` is the output of the problem before it was changed."""

    problem: Problem
    right: Expected

    def preview(self, sample: Sample) -> Array | None:
        if sample.name != "out":
            return None
        rows = tuple(axis[:, 0] for axis in sample.index[:-1])
        y = self.problem.step(*(x[rows] for x in self.problem.inputs))
        guess = y[:, sample.columns] if rows else y[sample.index]
        return _nearest_passing(sample, guess, BF16_ERROR, self.right)

    def results(self, places: Places | None = None) -> dict[str, Expected]:
        """A step that is added, such as a subtraction, may follow a rounding of the right value."""
        results, right = with_descales(self.problem.solve()), self.right.exact
        out = results["out"]
        before = np.fmin(BF16_ERROR * np.abs(right), np.abs(out.exact - right))
        return results | {"out": out.changed(bias=out.bias + np.nan_to_num(before))}


@dataclass(frozen=True)
class _Descales:
    """A descale for each block, and the share of it by which a sound kernel's may differ. NaN
    stands for one that cannot be known, such as that of a block of zeros."""

    values: Array
    share: Array

    def taken(self, index: Array) -> _Descales:
        """Those at these flat indices, which count from 1. The index 0 is outside the tensor."""
        values, share = (np.append(np.nan, x)[index] for x in (self.values, self.share))
        return _Descales(values.reshape(self.values.shape), share.reshape(self.values.shape))

    def differs_from(self, other: _Descales) -> bool:
        """Whether some descale does by more than rounding explains."""
        ratio = np.maximum(self.values / other.values, other.values / self.values)
        return bool((ratio > (1 + self.share) * (1 + other.share)).any())


@dataclass(frozen=True)
class _Rescaled(Rerun):
    """The right values are divided by the descales `used`, and those `stored` go with the codes."""

    right: Expected
    used: _Descales
    stored: _Descales

    def preview(self, sample: Sample) -> Array:
        def at(by_block: Array) -> Array:
            return _at(by_block, sample, self.right)

        if sample.name not in _CAST:
            raise ValueError(f"descales have no effect on {sample.name}")
        guess, share = at(self.stored.values), at(self.stored.share)
        if sample.name == "out":
            guess, share = self._values(self.right.exact[sample.index], at)
        guess = _nearest_passing(sample, guess, share + BF16_ERROR, self.right)
        return np.where(np.isnan(guess), sample.actual[sample.name][sample.index], guess)

    @np.errstate(all="ignore")
    def results(self, places: Places | None = None) -> dict[str, Expected]:
        right, stored = self.right, self.stored
        spread = _blocks(right).spread
        exact, share = self._values(right.exact, spread)
        ratio = np.abs(spread(stored.values / self.used.values))
        bias = (1 + share) * ratio * right.bias + share * np.abs(exact)
        known = np.isfinite(bias)
        return {
            "out": right.with_values(exact, noise=ratio * right.noise, bias=bias, valid=known),
            "out.descale": _descales_of(right).with_values(
                stored.values, bias=stored.share * stored.values, valid=np.isfinite(stored.values)
            ),
        }

    def _values(self, y: Array, spread: Callable[[Array], Array]) -> tuple[Array, Array]:
        """What becomes of `y`, and the share by which that is uncertain."""
        top, used, stored = _format(self.right).max, self.used, self.stored
        scaled = y / spread(used.values)
        share = spread((1 + used.share) * (1 + stored.share) - 1)
        # The errors of one descale cancel, unless the value is clipped.
        clipped = (np.abs(scaled) * (1 + share) > top) & (used is stored)
        share = share * (
            clipped | spread((used.values != stored.values) | (used.share != stored.share))
        )
        return np.clip(scaled, -top, top) * spread(stored.values), share


@dataclass(frozen=True)
class _Recast(_Rescaled):
    """Other descales that come of other keywords, which `problem` has."""

    problem: Problem

    def results(self, places: Places | None = None) -> dict[str, Expected]:
        return with_descales(self.problem.solve())


@dataclass(frozen=True)
class _OtherResidual(Rerun):
    values: Callable[[], Array]

    def results(self, places: Places | None = None) -> dict[str, Expected]:
        values = self.values()
        return {"residual": Expected.rounded(values, via=["bf16"] * 3)}


# A kind, a message, and the descales that are used and stored.
_Scaling = tuple[str, str, _Descales, _Descales]


@dataclass(eq=False)
class FusedCastFaults(Catalogue):
    """`right` is the problem's output, and `others()` gives the other forms of its step."""

    problem: Problem
    right: Expected
    others: Callable[[], Iterable[Other[Any]]]
    outputs = (*_CAST, "residual")

    def conventions(self) -> Iterator[Fault]:
        yield from (self._with_step(x) for x in self.others() if x.fix)
        cast = self.problem.cast
        if not cast["rule"].startswith("nvfp4"):
            for rule in RULES:
                if rule != cast["rule"] and not rule.startswith("nvfp4"):
                    kind = (
                        "input_quantization" if "amax" in (rule, cast["rule"]) else "rounding_mode"
                    )
                    yield self._with_cast(kind, "takes its scales by another rule", rule=rule)
        for floor in _USUAL_FLOORS:
            raises_some = ((self._amax > 0) & (self._amax < floor)).any()
            if raises_some and cast["amax_floor"] < floor <= cast["amax_cap"]:
                yield self._with_cast("input_quantization", "has a floor", amax_floor=floor)

    def faults(self, sample: Sample | None) -> Iterator[Fault]:
        failing = sample.failing if sample else self.outputs
        if "out" in failing:
            yield from (self._with_step(x) for x in self.others() if not x.fix)
        if "out" in failing or "out.descale" in failing:
            own, theirs = self._own, sample.actual.get("out.descale") if sample else None
            for kind, message, used, stored in (*self._of_places(), *self._of_amaxes(theirs)):
                # Otherwise its wider budget would take in any slight error.
                if used.differs_from(own) or stored.differs_from(own):
                    run = _Rescaled(self.right, used, stored)
                    yield Fault(kind, message, run, {"variety": message})
        if len(self.problem.inputs) > 1 and (sample is None or sample.name == "residual"):
            step, (x, residual) = self.problem.step, self.problem.inputs
            for words, values in (
                ("is x alone", lambda: x),
                ("is the old one", lambda: residual),
                ("is normalised", lambda: step(*self.problem.inputs)),
            ):
                message = f"the residual that is returned {words}: store x + residual"
                yield Fault("residual", message, _OtherResidual(values), {"variety": words})

    def _with_step(self, other: Other[Any]) -> Fault:
        run = _Changed(replace(self.problem, step=other.step), self.right)
        return other.fault(run, outputs=_CAST)

    def _with_cast(self, kind: str, words: str, **fix: Any) -> Fault:
        cast, descales = {**self.problem.cast, **fix}, self._descales(self._amax, **fix)
        run = _Recast(self.right, descales, descales, replace(self.problem, cast=cast))
        return Fault(kind, f"the kernel's cast {words}", run, {"variety": str(fix)}, fix)

    def _of_places(self) -> Iterator[_Scaling]:
        """The right descales, at the wrong places."""
        own = self._own
        message = "the scales are stored, not the descales: store their reciprocals"
        yield "gain", message, own, replace(own, values=1 / own.values)
        if own.values.size < 2:
            return
        index = np.arange(1, own.values.size + 1).reshape(-1, own.values.shape[-1])
        for words, moved in (*reordered(index), *_swizzles(index)):
            words, other = words.replace("are read transposed", "are transposed"), own.taken(moved)
            yield "scale_layout", f"the stored descales {words}", own, other
            if "swizzle" not in words:
                message = f"the scales that the cast uses {words}"
                yield "scale_layout", message, other, own
                yield "scale_layout", f"the amaxes {words}", other, other

    def _of_amaxes(self, theirs: Array | None) -> Iterator[_Scaling]:
        """Wrong descales, with codes that agree with them. `theirs` are the kernel's."""
        own, format = self._own, _format(self.right)

        def scaled_by(kind: str, message: str, amax: Array, format: Format = format) -> _Scaling:
            descales = self._descales(amax, format=format)
            return kind, message, descales, descales

        message = "the amax is the largest value, not the largest magnitude: take abs first"
        yield scaled_by(
            "saturation", message, _blocks(self.right).reduce(np.maximum(self.right.exact, 0))
        )
        if own.values.ndim and own.values.shape[-1] > 1:
            message = "the amax is the whole row's: take each scale group's"
            of_row = np.broadcast_to(self._amax.max(-1, keepdims=True), own.values.shape)
            yield scaled_by("scale_layout", message, of_row)
        for twin in LOOKALIKES.get(format, ()):
            message = (
                f"the scales are for {twin.name}'s maximum of {twin.max:g}: use {format.max:g}"
            )
            yield scaled_by("format_mixup", message, self._amax, twin)
        if theirs is not None and (theirs > 0).all():
            descales = _Descales(theirs.astype(np.float64), np.full(theirs.shape, 2.0**-20))
            if (theirs < own.values * (1 - own.share)).any():
                message = "the scales are too large, and the largest values clip: check the amax"
                yield "saturation", message, descales, descales
            elif (theirs > own.values * (1 + own.share)).any():
                message = "the scales are too small, and range is lost: check what the amax covers"
                yield "underflow", message, descales, descales

    @np.errstate(all="ignore")
    def _descales(self, amax: Array, **changes: Any) -> _Descales:
        """Those of these amaxes, which may be off by a few roundings, under other keywords."""
        cast = {**self.problem.cast, "format": _format(self.right), **changes}
        low, middle, high = (
            descales_for(
                np.clip(x, cast["amax_floor"], cast["amax_cap"]), cast["format"], cast["rule"]
            ).astype(np.float64)
            for x in (amax * (1 + side * 4 * BF16_ERROR) for side in (-1, 0, 1))
        )
        return _Descales(
            np.where(amax > 0, middle, np.nan), np.maximum(high / middle, middle / low) - 1
        )

    @cached_property
    def _amax(self) -> Array:
        return _blocks(self.right).reduce(np.abs(self.right.exact))

    @cached_property
    @np.errstate(all="ignore")
    def _own(self) -> _Descales:
        x: Any = _descales_of(self.right)
        below = x.bias - np.maximum(x.signed_bias, 0)
        share = np.maximum(x.bias / x.exact, below / (x.exact - below))
        return _Descales(np.where(x.valid, x.exact, np.nan), share)


def _swizzles(index: Array) -> Iterator[tuple[str, Array]]:
    """What is read if the kernel and its caller disagree about the 128x4 layout."""
    words = "are in the 128x4 swizzle, and are given as linear: pass scale_layout='128x4'"
    yield words, swizzle_scales(index)[: index.size]
    linear = np.zeros(swizzled_shape(index.shape), index.dtype)
    linear[: index.size] = index.ravel()
    words = "are linear, and are given as the 128x4 swizzle: swizzle them"
    yield words, unswizzle_scales(linear, index.shape)
