"""Turn runs with injected roundings into an `Expected` for each output."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np
import torch

from ..reference.contract import limits
from ..reference.contract.expected import Expected, Storage
from ..reference.cores.models import HOPPER, TensorCore
from ..reference.numerics.arrays import Array
from ..reference.numerics.formats import BF16, TF32, Format
from ..reference.numerics.working import with_progress
from .dither import FLOAT32_BITS, Dither, Level
from .program import Result, Run

# Runs for the budget of a narrow format. They give each variance to within about a quarter.
SAMPLES = 32
# Runs for the budget of float32, which can be rough as it is far wider than float32's own error.
FLOAT32_SAMPLES = 4
# A sampled deviation is widened by this much. That covers the error of its estimate, which at the
# element limit would otherwise fail one sound element in ten million.
_WIDER = 2**0.5
# A kernel groups its sums in other ways than the reference, so errors that cancel in the one need
# not in the other. No variance is taken to be under these shares of its row's mean, and of the
# median row's.
_OF_ROW, _OF_TYPICAL_ROW = 0.25, 0.01
# Fewer elements than this would give a tile a gain of its own by chance.
_TILE_ELEMENTS = 2048
# Under float32's roundings, a row with a gain over this has a tie or is ill-conditioned.
_OUTLYING_GAIN = 2.0 ** (5 - FLOAT32_BITS)


def level_for(
    formats: Collection[Format],
    has_matmul: bool,
    own: Collection[Format],
    core: TensorCore = HOPPER,
) -> Level:
    """The roundings to allow a kernel that uses `formats`. The reference itself uses `own`."""

    def coarsest(found: Iterable[Format]) -> Format | None:
        return min(found, key=lambda format: (format.mantissa_bits, format.name), default=None)

    fp8 = coarsest(x for x in formats if x.bits <= 8 and x.mantissa_bits)
    half = coarsest(x for x in formats if 8 < x.bits < 32) or (BF16 if fp8 else None)
    at_ends = fp8 is not None and not has_matmul and not any(x.bits <= 8 for x in own)
    return Level(half, fp8, at_ends, casts=True, core=core)


def flattened(results: Mapping[str, Result]) -> dict[str, Array]:
    """Each output's values, and after a quantized one its descales, as "NAME.descale"."""
    flat = {}
    for name, result in results.items():
        flat[name] = result.values
        if result.descale is not None:
            flat[f"{name}.descale"] = np.asarray(result.descale, np.float64)
    return flat


def _row_means(x: Array) -> Array:
    return x.mean(-1, keepdims=True) if x.ndim and x.size else x


def is_power_of_two(x: Array) -> Array:
    return np.frexp(x)[0] == 0.5


class Errors:
    """The sampled errors of one tensor.

    One rounding may move many elements together, as that of a scale does. So the gain of each tile
    of rows is taken out of the noise, and the largest that is seen bounds the tile's bias. Rows
    that have had an outlying gain form a tile of their own, so that a tie in one row does not widen
    the limits of its neighbours.
    """

    def __init__(self, exact: Array, is_float: bool) -> None:
        self.exact, self._is_float = exact, is_float
        self._sizes = np.where(np.abs(exact) < 1e150, exact, 0)
        self._squares, self._energies = np.zeros(exact.shape), list[float]()
        columns = exact.shape[-1] if exact.ndim and exact.size else 1
        rows = self._sizes.reshape(-1, columns)
        tiles = np.arange(len(rows)) // -(-_TILE_ELEMENTS // columns)
        self._tiles = np.minimum(tiles, max(exact.size // _TILE_ELEMENTS - 1, 0))  # of each row
        self._row_energies = np.sum(rows**2, 1)
        self._gains, self._apart = np.zeros(len(rows)), np.zeros(len(rows), bool)

    @np.errstate(all="ignore")
    def add(self, error: Array, outlying: float) -> None:
        """Rows whose gain is over `outlying` are set apart from now on."""
        error = np.where(np.abs(error) < 1e150, error, 0)
        if self._is_float and error.size >= limits.FEWEST_ELEMENTS:
            shape, known = (len(self._tiles), -1), self._row_energies > 0
            sizes = self._sizes.reshape(shape)
            of_rows = np.einsum("ij,ij->i", error.reshape(shape), sizes) / self._row_energies
            # A row that is nearly zero may have any gain.
            of_rows = np.where(known, np.clip(of_rows, -1, 1), 0)
            self._apart |= np.abs(of_rows) > outlying
            tiles = 2 * self._tiles + self._apart
            gains = (np.bincount(tiles, of_rows) / np.maximum(np.bincount(tiles, known), 1))[tiles]
            error = error - (gains[:, None] * sizes).reshape(error.shape)
            self._gains = np.maximum(self._gains, np.abs(gains))
        self._squares += error**2
        self._energies.append(float(np.vdot(error, error)))

    @property
    def steady(self) -> Array:
        """Marks the elements that no sample has moved."""
        return np.asarray(self._squares == 0)

    @np.errstate(all="ignore")
    def budget(self, shared: float) -> tuple[Array, Array]:
        """The noise and the bias. `shared` bounds a rounding that a row or a tile may share."""
        variance = self._squares / (len(self._energies) or 1)
        rows = _row_means(variance)
        of_row = _OF_ROW if len(self._energies) >= SAMPLES else 1.0
        typical = np.median(rows[rows > 0]) if np.count_nonzero(rows) > rows.size / 2 else 0.0
        variance = np.maximum(np.maximum(variance, of_row * rows), _OF_TYPICAL_ROW * typical)
        # Where one rounding moves all elements together, some samples are far worse than the mean.
        worst = max(self._energies, default=0) / (np.mean(self._energies or [0]) or 1)
        noise = np.sqrt(variance) * max(_WIDER, float(np.nan_to_num(worst)) ** 0.5)
        if not self._is_float:
            return noise, np.zeros(noise.shape)
        least = np.abs(self._sizes) * 2.0 ** -(FLOAT32_BITS + 2)
        gains = np.repeat(self._gains, self.exact.size // (len(self._gains) or 1))
        gains = gains.reshape(noise.shape) * (_WIDER if len(self._energies) >= SAMPLES else 1)
        return np.hypot(noise, least), np.abs(self._sizes) * (shared + gains)


class Budget:
    """The errors of all outputs, round the `results` of a run with no rounding."""

    def __init__(self, results: Mapping[str, Result], level: Level) -> None:
        self.results, self.level = results, level
        self._errors = {
            name: Errors(x, name not in results or results[name].format is not None)
            for name, x in flattened(results).items()
        }

    @np.errstate(all="ignore")
    def add(self, run: Run, around: Run | None = None) -> Budget:
        """Add a sample. It may be another function's, whose run with no rounding is `around`."""
        centres = flattened(around.results) if around else {}
        # Only the function's own float32 samples show its ties.
        outlying = np.inf if around or self.level != Level() else _OUTLYING_GAIN
        for name, values in flattened(run.results).items():
            errors = self._errors.get(name)
            if errors and values.shape == errors.exact.shape:
                errors.add(values - centres.get(name, errors.exact), outlying)
        return self

    def sample(self, run: Callable[..., Run], around: Run | None = None) -> Budget:
        """Add the samples that `run(dither=...)` gives at this level."""
        count = SAMPLES if self.level.casts else FLOAT32_SAMPLES
        for number in with_progress(range(count), "sampling rounding errors, {} runs"):
            dither = Dither(self.level, number)
            sample = run(dither=dither)
            self.add(
                _with_rounded_results(sample, dither) if self.level.at_ends else sample, around
            )
        return self

    def expected(self) -> dict[str, Expected]:
        """By the names that `flattened` gives."""
        half = self.level.half
        bits = FLOAT32_BITS if half is None else 9 if half == TF32 else half.mantissa_bits + 1
        found = {}
        for name, errors in self._errors.items():
            noise, bias = errors.budget(2.0**-bits)
            found[name] = Expected(errors.exact, noise=noise, bias=bias, name=name)
        for name, result in self.results.items():
            # Indices that vary between samples are at a tie. Byte codes vary by steps, as noise.
            if result.format is None and not (self.level.half and result.codes.itemsize == 1):
                steady = self._errors[name].steady
                found[name] = Expected(found[name].exact, bias=0, valid=steady, name=name)
            if result.blocks and result.format:
                scales = found[f"{name}.descale"] = self._of_descales(
                    result, found[f"{name}.descale"]
                )
                storage = Storage(result.format, block=result.blocks.block, descales=scales)
                found[name] = found[name].changed(storage=storage)
        return found

    def _of_descales(self, result: Result, sampled: Expected) -> Expected:
        """Any descale serves a block of zeros. A power of two has no noise, but it may double or
        halve where the block's amax is near the edge between the two."""
        assert result.blocks is not None
        assert result.format is not None
        amax = result.blocks.reduce(np.abs(result.codes)).astype(np.float64)
        exact, valid = sampled.exact, np.asarray(amax > 0)
        if not is_power_of_two(exact[valid]).all():
            return sampled.changed(valid=valid)
        near = 2.0 ** (3 - (self.level.half.mantissa_bits if self.level.half else FLOAT32_BITS))
        with np.errstate(all="ignore"):
            edges = [np.log2(amax / edge) for edge in (result.format.max, 1)]
            may_flip = np.any([np.abs(x - np.rint(x)) < near for x in edges], axis=0)
        return either_neighbour(sampled.changed(valid=valid), may_flip)


def either_neighbour(descales: Expected, where: Array | bool = True) -> Expected:
    """Descales that may be as little as half and as much as twice the reference's, and no other."""
    sizes = np.where(where & np.isfinite(descales.exact), np.abs(descales.exact), 0)
    return descales.changed(noise=None, bias=sizes, signed_bias=sizes / 2)


def _with_rounded_results(run: Run, dither: Dither) -> Run:
    assert dither.level.fp8 is not None
    results = dict(run.results)
    for name, result in results.items():
        if result.format:
            codes = dither.rounded(torch.from_numpy(result.codes), dither.level.fp8).numpy()
            results[name] = replace(result, codes=codes)
    return Run(results, run.facts)
