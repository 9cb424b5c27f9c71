"""What attention computes, apart from its rounding: one validator for the reference and kernels."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

from ...numerics.arrays import check_choice
from .shapes import AttentionShape

CAUSAL_ALIGNS = ("bottom_right", "top_left")
LSE_AXES = {
    "bhs": ("batch", "head", "seq"),
    "bsh": ("batch", "seq", "head"),
    "ht": ("head", "token"),
    "th": ("token", "head"),
}
_FARTHEST = 2**30  # no sequence is this long, and sums of two still fit 32 bits


class Options(NamedTuple):
    """A query sees `left` keys before its own and `right` after it, -1 for all. Its own key is on
    the diagonal that `causal_align` anchors. A `softcap` of 0 is none."""

    softmax_scale: float
    left: int
    right: int
    causal_align: str
    softcap: float
    dropout_p: float
    lse_base: str
    lse_layout: str
    empty_lse: float

    @property
    def lse_unit(self) -> float:
        """An LSE over its natural logarithm."""
        return 1.0 if self.lse_base == "e" else 1 / math.log(2)


def attention_options(
    shape: AttentionShape,
    softmax_scale: Any = None,
    causal: Any = False,
    window: Any = None,
    causal_align: str = "bottom_right",
    softcap: Any = None,
    dropout_p: Any = 0.0,
    lse_base: Any = "e",
    lse_layout: str | None = None,
    empty_lse: Any = -math.inf,
) -> Options:
    """Check the keywords that the reference and the kernels share, and fill in their defaults."""
    if causal not in (False, True):
        raise ValueError(f"causal must be True or False, got {causal!r}")
    check_choice(causal_align, CAUSAL_ALIGNS, "causal_align")
    check_choice(lse_base, ("e", "2", 2), "lse_base")
    layouts = ("ht", "th") if shape.packed else ("bhs", "bsh")
    check_choice(lse_layout, (None, *layouts), "lse_layout")
    if not isinstance(empty_lse, Real):
        raise TypeError(f"empty_lse must be a number, got {empty_lse!r}")
    left, right = _sides((-1, -1) if window is None else window)
    return Options(
        _size(shape.dim**-0.5 if softmax_scale is None else softmax_scale, "softmax_scale"),
        left,
        0 if causal else right,
        causal_align,
        _size(0 if softcap is None else softcap, "softcap"),
        as_probability(dropout_p),
        str(lse_base),
        lse_layout or layouts[0],
        float(empty_lse),
    )


def as_probability(dropout_p: Any) -> float:
    if not isinstance(dropout_p, Real) or not 0 <= float(dropout_p) < 1:
        raise ValueError(f"dropout_p must be at least 0 and under 1, got {dropout_p!r}")
    return float(dropout_p)


def check_slopes(slopes: Any, shape: AttentionShape) -> None:
    wanted = (shape.heads,) if len(slopes.shape) == 1 else (shape.sequences, shape.heads)
    if tuple(slopes.shape) != wanted:
        raise ValueError(
            f"alibi_slopes must have shape ({shape.heads},) or ({shape.sequences}, {shape.heads}), "
            f"got {tuple(slopes.shape)}"
        )


def check_given(shape: AttentionShape, options: Options, out: Any, lse: Any, delta: Any) -> None:
    """The shapes of the forward's results, as handed to a backward pass."""
    if lse is None or (out is None and delta is None):
        raise ValueError("lse must be given, and out too unless delta is, got None")
    of_rows = shape.of("lse", LSE_AXES[options.lse_layout])
    for name, x in (("out", out), ("lse", lse), ("delta", delta)):
        wanted = shape.of("out") if name == "out" else of_rows
        if x is not None and tuple(x.shape) != wanted:
            why = "" if name == "out" else f" for lse_layout={options.lse_layout!r}"
            raise ValueError(f"{name} must have shape {wanted}{why}, got {tuple(x.shape)}")


def _size(value: Any, name: str) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number, 0 or more, got {value!r}")
    return float(value)


def _sides(window: Any) -> tuple[int, int]:
    if not (
        isinstance(window, tuple | list)
        and len(window) == 2
        and all(isinstance(side, Integral) and int(side) >= -1 for side in window)
    ):
        raise ValueError(f"window must be (left, right), each -1 or more, got {window!r}")
    left, right = (int(side) if side < _FARTHEST else -1 for side in window)
    return left, right
