"""Read torch's attention masks as the reference's options: padding, causality and a window."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..reference.numerics.arrays import Array

_HIDDEN = -1e4  # models add this, the dtype's lowest value or -inf to hide a key


def as_visible(mask: Array, shape: tuple[int, int, int]) -> Array | None:
    """Booleans of (batch, query, key). None if it is a bias, or differs between heads."""
    if mask.dtype != bool:
        if not ((mask == 0) | (mask <= _HIDDEN + 16)).all():  # bf16 rounds it to -9984
            return None
        mask = mask == 0
    mask = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
    if mask.ndim != 4 or (mask != mask[:, :1]).any():
        return None
    return np.broadcast_to(mask[:, 0], shape)


def read_mask(visible: Array) -> tuple[Array, Array, dict[str, Any]] | None:
    """Which queries and keys are not padding, each as (batch, token), and the options that give
    the mask on those. None if no options do."""
    keys, queries = np.asarray(visible.any(1)), np.asarray(visible.any(2))
    choices = [queries & keys] if queries.shape == keys.shape else []
    for chosen in (*choices, queries):
        parts = [mask[np.ix_(q, k)] for mask, q, k in zip(visible, chosen, keys, strict=True)]
        for align in ("bottom_right", "top_left"):
            options = _band([part for part in parts if part.size], align)
            # A band shows self-attention, in which a token that is no key is no query either.
            if options and (chosen is queries or options != {"causal": False}):
                return chosen, keys, options
            if options:
                break
    return None


def _band(masks: list[Array], align: str) -> dict[str, Any] | None:
    if not masks:
        return None
    ahead = []  # of each key, from the query's own
    for queries, keys in (mask.shape for mask in masks):
        own = np.arange(queries, dtype=np.int32) + (keys - queries) * (align == "bottom_right")
        ahead.append(np.arange(keys, dtype=np.int32) - own[:, None])
    seen = [x[mask] for x, mask in zip(ahead, masks, strict=True) if mask.any()]
    low = min((int(x.min()) for x in seen), default=0)
    high = max((int(x.max()) for x in seen), default=0)
    low, high = min(low, 0), max(high, 0)
    if any(((x >= low) & (x <= high) != mask).any() for x, mask in zip(ahead, masks, strict=True)):
        return None
    left = -low if any(x.min() < low for x in ahead) else -1
    right = high if any(x.max() > high for x in ahead) else -1
    options: dict[str, Any] = {"causal": right == 0}
    if left >= 0 or right > 0:
        options["window"] = (left, right)
    return options | ({"causal_align": align} if align == "top_left" else {})
