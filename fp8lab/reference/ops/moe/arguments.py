"""The check of shapes that the reference and the kernel share."""

from __future__ import annotations

from collections.abc import Sequence

Shape = Sequence[int]


def check_shapes(x: Shape, w1: Shape, w2: Shape, topk_weights: Shape, topk_ids: Shape) -> None:
    if len(x) != 2:
        raise ValueError(f"x must have shape (T, H), got {tuple(x)}")
    if len(w1) != 3 or 0 in w1 or w1[1] % 2 or w1[2] != x[1]:
        raise ValueError(f"w1 must have shape (E, 2 * I, {x[1]}) and not be empty, got {tuple(w1)}")
    if tuple(w2) != (wanted := (w1[0], x[1], w1[1] // 2)):
        raise ValueError(f"w2 must have shape (E, H, I), which is {wanted}, got {tuple(w2)}")
    if len(topk_ids) != 2 or topk_ids[0] != x[0] or not topk_ids[1]:
        raise ValueError(f"topk_ids must have shape ({x[0]}, k) with k > 0, got {tuple(topk_ids)}")
    if tuple(topk_weights) != tuple(topk_ids):
        raise ValueError(
            f"topk_weights must have topk_ids' shape {tuple(topk_ids)}, got {tuple(topk_weights)}"
        )
