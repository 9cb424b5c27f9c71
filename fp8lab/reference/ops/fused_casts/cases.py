"""The cases of a sweep of a fused cast: rows so small that eps matters, and values to clamp."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...contract.cases import Cases, Spec, SweepLimits, pick, without
from ...numerics.arrays import Array

# The options of each feature of the gating. `moe` sweeps them too.
GATINGS: dict[str, dict[str, Any]] = {
    "limit": {"limit": 7.0},
    "interleaved": {"interleaved": True},
    "gpt_oss": {"activation": "swigluoai"},
    "gelu": {"activation": "gelu_tanh"},
}
GATING_KEYWORDS = {"limit": "limit", "interleaved": "interleaved", "activation": "gpt_oss"}
_ROWS = (1, 2, 17, 64, 129)
_WIDTHS = (32, 96, 128, 200, 256, 384, 520, 1000, 2880)


def gating_options(limits: SweepLimits) -> list[dict[str, Any]]:
    """No options, and then those of each feature that is swept and that the user has left open."""
    if limits.fixed.keys() & {"alpha", "beta", *GATING_KEYWORDS}:
        return [{}]
    return [{}, *(options for name, options in GATINGS.items() if name in limits)]


class _RowCases(Cases):
    def variants(self, limits: SweepLimits) -> Sequence[Spec]:
        """What the cases have besides their pattern and shape, the plainest first."""
        raise NotImplementedError

    def checked(self, limits: SweepLimits) -> SweepLimits:
        if limits.input_format.name != "e4m3":
            raise ValueError("input_format must be left out: pass format= for the output's")
        return super().checked(limits)

    def specs(self, limits: SweepLimits, rng: np.random.Generator, count: int) -> Iterator[Spec]:
        def spec(pattern: str, rows: int, width: int, variant: Spec) -> Spec:
            sizes = {"rows": limits.side(rows), "width": limits.side(width)}
            return {"pattern": pattern, **sizes, "options": {}, **variant}

        variants = self.variants(limits)
        yield from (spec("uneven", 128, 512, variant) for variant in variants)
        yield spec("uneven", 70, 712, variants[0])
        yield spec("zero_rows", 64, 256, variants[0])
        for _ in range(count):
            pattern = pick(rng, ("uneven", "uneven", "outliers", "zero_rows"))
            drawn = spec(pattern, pick(rng, _ROWS), pick(rng, _WIDTHS), pick(rng, variants))
            yield drawn | ({"strided": True} if "strided" in limits and rng.random() < 0.4 else {})

    def smaller(self, spec: Spec, limits: SweepLimits) -> Iterator[Spec]:
        yield from (without(spec, flag) for flag in ("strided", "residual") if flag in spec)
        if spec["options"]:
            yield spec | {"options": {}}
        for side in ("rows", "width"):
            yield from (spec | {side: length} for length in limits.shorter_sides(spec[side]))


class NormCases(_RowCases):
    features = ("ragged", "strided", "residual")
    keywords = {"residual": "residual"}  # noqa: RUF012

    def variants(self, limits: SweepLimits) -> list[Spec]:
        return [{}, {"residual": True}] if "residual" in limits else [{}]

    def arguments(
        self, spec: Spec, rng: np.random.Generator, limits: SweepLimits, padding: float
    ) -> tuple[list[Any], dict[str, Any]]:
        sizes = 2.0 ** rng.uniform(-2, 2, (spec["rows"], 1))
        sizes[1::3] *= limits.fixed.get("eps", 1e-6) ** 0.5 or 1  # in these rows eps matters
        x, residual = (sizes * _values(rng, spec, spec["width"], mean=0.3) for _ in range(2))
        weight = rng.uniform(0.5, 2, spec["width"])
        return [x, weight], {"residual": residual} if "residual" in spec else {}


class SwigluCases(_RowCases):
    features = ("ragged", "strided", "limit", "interleaved", "gpt_oss")
    optional = ("gelu",)
    keywords = GATING_KEYWORDS

    def variants(self, limits: SweepLimits) -> list[Spec]:
        return [{"options": options} for options in gating_options(limits)]

    def arguments(
        self, spec: Spec, rng: np.random.Generator, limits: SweepLimits, padding: float
    ) -> tuple[list[Any], dict[str, Any]]:
        sizes = 2.0 ** rng.uniform(-0.5, 2.5, (spec["rows"], 1))  # the larger rows reach a clamp
        return [sizes * _values(rng, spec, 2 * spec["width"])], dict(spec["options"])


def _values(rng: np.random.Generator, spec: Spec, width: int, mean: float = 0.0) -> Array:
    """Sizes vary along each row, so that another group's scale shows."""
    x = rng.normal(mean, 1, (spec["rows"], width))
    x *= 2.0 ** rng.uniform(-1, 1, (len(x), -(-width // 64))).repeat(64, 1)[:, :width]
    if spec["pattern"] == "outliers":
        x[:, rng.integers(width, size=3)] *= 8
    if spec["pattern"] == "zero_rows":
        x[2::7] = 0
    return x
