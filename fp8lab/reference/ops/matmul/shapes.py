"""The checks that the matmul references and kernels share. Those of shapes use plain Python only,
which `torch.compile` can trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...numerics.arrays import Array, check_choice, on_host

ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh")
ACCUMULATORS = ("promoted", "fast")
PADDINGS = ("ignore", "zero")
PROMOTE_EVERY = 128
_USUAL_BLOCKS = (1, 32, 64, 128)

Shape = Sequence[int]


def check_dense(a: Shape, b: Shape, names: Sequence[str] = ("a", "b")) -> None:
    if len(a) != 2:
        raise ValueError(f"{names[0]} must have shape (M, K), got {tuple(a)}")
    if len(b) != 2 or b[1] != a[1]:
        raise ValueError(
            f"{names[1]} must have shape (N, {a[1]}), as the product is "
            f"{names[0]} @ {names[1]}.T, got {tuple(b)}"
        )


def check_epilogue(
    columns: int, bias: Shape | None, activation: str | None, out_scale: Shape | None
) -> None:
    check_choice(activation, ACTIVATIONS, "activation")
    if bias is not None and tuple(bias) != (columns,):
        raise ValueError(f"bias must have shape ({columns},), got {tuple(bias)}")
    if out_scale is not None and any(n != 1 for n in out_scale):
        raise ValueError(f"out_scale must be one number, got shape {tuple(out_scale)}")


def grouping(a: Any, b: Any, group_sizes: Any, valid_rows: Any, group_ids: Any) -> tuple[str, Any]:
    """The form, "lists" or the name of the argument that gives the groups, and that argument."""
    options = (("group_sizes", group_sizes), ("valid_rows", valid_rows), ("group_ids", group_ids))
    given = [(name, value) for name, value in options if value is not None]
    names = " and ".join([name for name, _ in given])
    if isinstance(a, (list, tuple)) or isinstance(b, (list, tuple)):
        check_lists(a, b)
        if given:
            raise ValueError(f"{names} must be left out when a and b are lists")
        return "lists", None
    if len(given) != 1:
        raise ValueError(
            "exactly one of group_sizes, valid_rows and group_ids must be given, unless a and b "
            f"are lists, got {names or 'none'}"
        )
    return given[0]


def check_lists(a: Any, b: Any, names: Sequence[str] = ("a", "b")) -> None:
    if not isinstance(a, (list, tuple)) or not isinstance(b, (list, tuple)):
        raise TypeError(
            f"{names[0]} and {names[1]} must both be lists, "
            f"got {type(a).__name__} and {type(b).__name__}"
        )
    if not a or len(a) != len(b):
        raise ValueError(
            f"{names[0]} and {names[1]} must hold one item for each of one or more groups, "
            f"got {len(a)} and {len(b)}"
        )


def check_grouped(a: Shape, b: Shape, index: Shape, form: str, names: Sequence[str]) -> None:
    """`names` are those of a, b and the index."""
    if len(b) != 3 or b[0] == 0:
        raise ValueError(f"{names[1]} must have shape (G, N, K) with G > 0, got {tuple(b)}")
    padded = form == "valid_rows"
    if len(a) != 2 + padded or a[-1] != b[2] or (padded and a[0] != b[0]):
        wanted = f"({b[0]}, M, {b[2]})" if padded else f"(M, {b[2]})"
        raise ValueError(
            f"{names[0]} must have shape {wanted} with {names[2]} and {names[1]} of shape "
            f"{tuple(b)}, got {tuple(a)}"
        )
    count, each = (a[0], "row") if form == "group_ids" else (b[0], "group")
    if tuple(index) != (count,):
        raise ValueError(
            f"{names[2]} must have shape ({count},), one for each {each}, got {tuple(index)}"
        )


def checked_index(index: Any, form: str, groups: int, rows: int) -> Array:
    """The values of `group_sizes`, `valid_rows` or `group_ids`, read on the host."""
    values = on_host(index)
    if values.dtype.kind not in "iu" and values.size:
        raise TypeError(f"{form} must hold integers, got {values.dtype}")
    low, high = (-1, groups - 1) if form == "group_ids" else (0, rows)
    wrong = ((values < low) | (values > high)).nonzero()[0]
    if len(wrong):
        raise ValueError(
            f"{form} must hold values from {low} to {high}, "
            f"got {values[wrong[0]]} at index {wrong[0]}"
        )
    if form == "group_sizes" and values.sum() != rows:
        raise ValueError(
            f"group_sizes must add up to the {rows} rows of a, got {values.sum()}. "
            "They count rows, and are not offsets"
        )
    return values.astype("int64")


def block_side(size: int, length: int) -> int:
    """A block's side along an axis of `length`, or 0 if it is meant for the whole axis. The usual
    sizes stay blocks on a short axis too, so that its length does not change the arithmetic."""
    return 0 if size == -1 or (size not in _USUAL_BLOCKS and size >= length) else size
