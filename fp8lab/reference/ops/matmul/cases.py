"""The cases of a sweep of the scaled or the grouped matmul."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...contract.cases import Cases, Spec, SweepLimits, pick, without
from ...numerics.arrays import Array
from ...numerics.scaling import quantize

_MX: dict[str, Any] = {"block": 32, "rule": "mx_rceil"}
# The keywords of `quantize` for a and for b.
SCALINGS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "row": ({"block": -1}, {"block": -1}),
    "block": ({"block": 128}, {"block": (128, 128)}),
    "tensor": ({}, {}),
    "mx": (_MX, _MX),
    "swizzled": (_MX, _MX),
}
FORMS = ("group_sizes", "valid_rows", "group_ids")
_SHARED = ("tensor", "row", "block", "mx", "ragged", "strided")
_KEYWORDS = {name: name for name in ("bias", "activation", *FORMS)}
_KEYWORDS |= {"out_format": "fp8_out", "out_scale": "fp8_out"}
_EDGES = (1, 17, 63, 64, 65, 127, 128, 129, 200, 255, 257, 384)
_DEPTHS = (32, 100, 128, 160, 256, 384, 500, 640, 1040)
_FLAGS = ("bias", "strided", "e5m2")
_ID_ROWS = 128  # DeepGEMM pads each group to this


class MatmulCases(Cases):
    optional = ("swizzled", "e5m2")
    keywords = _KEYWORDS

    def __init__(self, grouped: bool) -> None:
        self.grouped = grouped
        own = (*FORMS, "empty") if grouped else ("bias", "activation", "fp8_out")
        self.features = _SHARED + own

    def specs(self, limits: SweepLimits, rng: np.random.Generator, count: int) -> Iterator[Spec]:
        scalings = [name for name in SCALINGS if name in limits]
        forms = [name for name in FORMS if name in limits] if self.grouped else [None]
        if not scalings or not forms:
            wanted = SCALINGS if not scalings else FORMS
            raise ValueError(f"skip must leave one or more of {', '.join(wanted)}")

        def spec(scaling: str, form: Any, rows: list[int], n: int, k: int) -> Spec:
            fewest_rows = 0 if "empty" in limits else 1
            return {
                "pattern": "uneven",
                "scaling": scaling,
                "rows": [limits.side(m or fewest_rows) for m in (rows if form else rows[:1])],
                "columns": limits.side(n),
                "depth": limits.side(k),
                "options": {},
            } | ({"form": form} if form else {})

        for scaling in scalings:
            for form in forms:
                yield spec(scaling, form, [300, 0, 129, 70], 272, 656)
        for scaling in scalings[:1] + scalings[2:3]:
            long_sum = spec(scaling, forms[0], [64, 64], 64, 4096)
            yield from (long_sum, long_sum | {"pattern": "positive"})
        for at in range(count):
            drawn = {name for name in sorted(limits.features) if rng.random() < 0.4}
            edges = (0, 0, 0, *_EDGES) if "empty" in drawn else _EDGES
            rows = [pick(rng, _EDGES), *(pick(rng, edges) for _ in range(rng.integers(1, 5)))]
            rows = rows[::-1] if self.grouped and at % 2 else rows
            options: dict[str, Any] = {}
            if "activation" in drawn:
                options["activation"] = pick(rng, ("relu", "gelu", "gelu_tanh"))
            if "fp8_out" in drawn:
                options |= {"out_format": "e4m3", "out_scale": pick(rng, (8.0, 96.0))}
            scaling, form = scalings[at % len(scalings)], pick(rng, forms)
            made = spec(scaling, form, rows, pick(rng, _EDGES), pick(rng, _DEPTHS))
            made["pattern"] = pick(rng, ("uneven", "uneven", "zero_rows"))
            made["options"] = without(options, *limits.fixed)
            yield made | {flag: True for flag in _FLAGS if flag in drawn}

    def smaller(self, spec: Spec, limits: SweepLimits) -> Iterator[Spec]:
        rows = spec["rows"]
        for part in (slice(2), slice(-2, None), slice(1, None), slice(-1)):
            if len(rows[part]) < len(rows) and sum(rows[part]):
                yield spec | {"rows": rows[part]}
        yield from (without(spec, flag) for flag in _FLAGS if flag in spec)
        yield from (self.without_option(spec, name) for name in spec["options"])
        for length in limits.shorter_sides(max(rows)):
            yield spec | {"rows": [min(n, length) for n in rows]}
        for side in ("columns", "depth"):
            yield from (spec | {side: length} for length in limits.shorter_sides(spec[side]))

    def arguments(
        self, spec: Spec, rng: np.random.Generator, limits: SweepLimits, padding: float
    ) -> tuple[list[Any], dict[str, Any]]:
        """[a, b] and the options. Rows of a that are in no group hold `padding`, NaN or 0."""
        rows, form, options = spec["rows"], spec.get("form"), dict(spec["options"])
        leading: tuple[int, ...] = (sum(rows),)
        unused: Any = np.zeros(leading, bool)
        if form == "group_sizes":
            options[form] = np.array(rows, np.int32)
        elif form == "valid_rows":
            options[form] = np.array(rows, np.int32)
            leading = (len(rows), -(-max(rows) // 16) * 16)
            unused = np.arange(leading[1]) >= options[form][:, None]
        elif form == "group_ids":
            ids = [[g] * n + [-1] * (-n % _ID_ROWS) for g, n in enumerate(rows)]
            options[form] = np.array([g for part in ids for g in part], np.int32)
            leading, unused = options[form].shape, options[form] < 0
        depth, columns = spec["depth"], spec["columns"]
        values = [
            _values(rng, (*shape, depth), spec["pattern"])
            for shape in (leading, (len(rows), columns) if form else (columns,))
        ]
        values[1] /= depth**0.5
        formats = "e5m2" if spec.get("e5m2") else limits.input_format, limits.input_format
        a, b = (
            quantize(x, own, **scaling)
            for x, own, scaling in zip(values, formats, SCALINGS[spec["scaling"]], strict=True)
        )
        codes = a.codes.copy()
        codes[unused] = a.format.nan_code if padding else 0
        a = replace(a, codes=codes)
        if spec.get("bias"):
            options["bias"] = rng.standard_normal(columns, np.float32)
        return [x.swizzled() if spec["scaling"] == "swizzled" else x for x in (a, b)], options


def _values(rng: np.random.Generator, shape: tuple[int, ...], pattern: str) -> Array:
    """Sizes vary by row, by block of rows and along K, so that another block's descale shows."""
    x = rng.standard_normal(shape, np.float32)
    if pattern == "positive":
        return np.abs(x)
    rows, depth = shape[-2:]
    by_row = rng.uniform(-1, 1, (*shape[:-1], 1))
    along_k = rng.uniform(-1, 1, (*shape[:-1], -(-depth // 32)))
    sizes = np.repeat(by_row + along_k, 32, -1)[..., :depth]
    tiles = rng.uniform(-1, 1, (*shape[:-2], -(-rows // 128), -(-depth // 128)))
    x *= np.exp2(sizes + np.repeat(np.repeat(tiles, 128, -2), 128, -1)[..., :rows, :depth])
    if pattern == "zero_rows":
        x[..., 1::7, :] = 0
    return x
