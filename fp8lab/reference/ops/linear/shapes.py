"""The checks that the reference and the kernel share, in Python that `torch.compile` can trace."""

from __future__ import annotations

from ..matmul.shapes import Shape, check_epilogue


def check_linear(x: Shape, w: Shape, bias: Shape | None) -> None:
    if len(w) != 2:
        raise ValueError(f"w must have shape (out_features, in_features), got {tuple(w)}")
    if not len(x) or x[-1] != w[1]:
        raise ValueError(
            f"x must have shape (..., {w[1]}) for w of shape {tuple(w)}, got {tuple(x)}"
        )
    check_epilogue(w[0], bias, None, None)
