"""GELU in float64. numpy has no erf."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from ...numerics.arrays import Array

_FAR = 30.0  # the normal distribution's tail is under 1e-197 from here on
_CHUNK = 1 << 15


def tail(size: Array, activation: str) -> Array:
    """The share of `size` that GELU drops: `gelu(x) = relu(x) - |x| tail(|x|)`."""
    size = np.minimum(size, _FAR)
    if activation == "gelu_tanh":
        odds = np.exp(-2 * math.sqrt(2 / math.pi) * size * (1 + 0.044715 * size * size))
        return odds / (1 + odds)
    flat = size.reshape(-1)
    for at in range(0, flat.size, _CHUNK):
        x = flat[at : at + _CHUNK]
        at_x, total = _squeezed(x), np.zeros_like(x)
        for coefficient in _scaled_tail().tolist():  # in place, unlike np.polyval
            total *= at_x
            total += coefficient
        x[:] = total * np.exp(-x * x / 2)
    return flat.reshape(size.shape)


def activate(x: Array, activation: str | None) -> Array:
    if activation is None:
        return x
    if activation == "relu":
        return np.maximum(x, 0)
    size = np.minimum(np.abs(x), _FAR)
    return np.maximum(x, 0) - size * tail(size, activation)


def _squeezed(size: Array) -> Array:
    return (size - 4) / (size + 4)


@cache
def _scaled_tail() -> Array:
    """A polynomial in `_squeezed(x)` for the tail times `exp(x^2 / 2)`, good to 1e-12 of it."""
    nodes = (1 - np.cos(np.linspace(0, np.pi, 200))) / 2 * (1 + (_FAR - 4) / (_FAR + 4)) - 1
    sizes = 4 * (1 + nodes) / (1 - nodes)
    values = [math.erfc(x / math.sqrt(2)) / 2 * math.exp(x * x / 2) for x in sizes]
    return np.polyfit(nodes, values, 18)
