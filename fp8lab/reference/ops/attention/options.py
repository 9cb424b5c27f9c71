"""What attention computes, apart from its rounding: one validator for the reference and kernels."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

from ...numerics.arrays import check_choice, dtype_name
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
    lse_includes_sinks: bool = True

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
    lse_includes_sinks: Any = True,
) -> Options:
    """Check the keywords that the reference and the kernels share, and fill in their defaults."""
    for name, switch in (("causal", causal), ("lse_includes_sinks", lse_includes_sinks)):
        if switch not in (False, True):
            raise ValueError(f"{name} must be True or False, got {switch!r}")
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
        bool(lse_includes_sinks),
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


def check_score_terms(shape: AttentionShape, mask: Any, bias: Any, sinks: Any) -> None:
    """The dtypes and shapes of `mask`, `bias` and `sinks`, each of which may be None.

    In a packed batch, queries and keys count from the start of their sequence. Whether a mask or a
    bias covers the longest sequence is left to the caller, as that takes reading `cu_seqlens`.
    """
    full = (shape.sequences, shape.heads, shape.q_tokens, shape.k_tokens)
    for name, x in (("mask", mask), ("bias", bias), ("sinks", sinks)):
        if x is None:
            continue
        if not hasattr(x, "dtype"):
            raise TypeError(f"{name} must be an array or None, got {type(x).__name__}")
        dtype, sizes = dtype_name(x), tuple(x.shape)
        if name == "mask" and dtype != "bool":
            raise TypeError(
                f"mask must be boolean, True where a query sees a key, got {dtype}. "
                "Values that are added to the scores go in bias="
            )
        if name != "mask" and dtype not in ("float16", "bfloat16", "float32", "float64"):
            hint = ". A boolean one goes in mask=" * (name == "bias" and dtype == "bool")
            raise TypeError(f"{name} must hold floats of 16 bits or more, got {dtype}{hint}")
        if name == "sinks":
            if sizes != (shape.heads,):
                raise ValueError(f"sinks must have shape (heads,) = ({shape.heads},), got {sizes}")
            continue
        pairs = list(zip(padded_shape(sizes), full, strict=False))[: 2 if shape.packed else 4]
        if len(sizes) > 4 or any(size != 1 and size != wanted for size, wanted in pairs):
            wanted = f"({full[0]}, {full[1]}, longest, longest)" if shape.packed else full
            raise ValueError(
                f"{name} must broadcast to (batch, head, query, key) = {wanted}, got {sizes}"
            )


def padded_shape(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a mask or a bias, with all of the axes (batch, head, query, key)."""
    return (1,) * (4 - len(sizes)) + tuple(sizes)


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
