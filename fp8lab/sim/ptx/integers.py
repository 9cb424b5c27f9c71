"""PTX's instructions on integers and bits. They compute in 64 bits, and the result is cut."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...reference.numerics.arrays import Array
from ..arithmetic import permuted_bytes
from .registers import Register, Unsupported


def _lop3(a: Array, b: Array, c: Array, table: Array) -> Array:
    rows = [(a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in range(8)]
    return np.asarray(sum(row * (table >> n & 1) for n, row in enumerate(rows)))


def _mask(length: Array) -> Array:
    return (np.ones_like(length) << (length & 0xFF)) - 1


def _bfi(field: Array, base: Array, start: Array, length: Array) -> Array:
    mask = _mask(length) << (start & 0xFF)
    return np.asarray(base & ~mask | field << (start & 0xFF) & mask)


# By opcode and modifiers.
_INSTRUCTIONS: dict[str, Callable[..., Any]] = {
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum,
    "neg": np.negative, "abs": np.abs,
    "mul.lo": np.multiply, "mad.lo": lambda a, b, c: a * b + c,
    "shl": np.left_shift, "shr": np.right_shift, "lop3": _lop3, "bfi": _bfi,
}  # fmt: skip
# These are only for 32 bits.
_ON_WORDS: dict[str, Callable[..., Any]] = {
    "prmt": permuted_bytes, "mul.hi": lambda a, b: a * b >> 32,
    "shf.l.wrap": lambda low, high, n: (high << 32 | low) << (n & 31) >> 32,
    "shf.r.wrap": lambda low, high, n: (high << 32 | low) >> (n & 31),
    "shf.l.clamp": lambda low, high, n: (high << 32 | low) << np.minimum(n, 32) >> 32,
    "shf.r.clamp": lambda low, high, n: (high << 32 | low) >> np.minimum(n, 32),
}  # fmt: skip


def layout_of(type: str) -> tuple[int, bool]:
    """A type's width, and whether it has a sign."""
    if type != "pred" and not (type[0] in "bsu" and type[1:].isdigit()):
        raise Unsupported
    return 1 if type == "pred" else int(type[1:]), type[0] == "s"


def compute(opcode: str, modifiers: Sequence[str], type: str, *sources: Register) -> Register:
    name, (width, signed) = ".".join([opcode, *modifiers]), layout_of(type)
    function = _INSTRUCTIONS.get(name, _ON_WORDS.get(name) if width == 32 else None)
    if name == "bfe" and not signed:
        function = lambda x, start, length: x >> (start & 0xFF) & _mask(length)  # noqa: E731
    if function is None or getattr(function, "nin", len(sources)) != len(sources):
        raise Unsupported
    operands = [x.as_integers(width, signed) for x in sources]
    if name in ("shl", "shr"):  # the count is always u32
        operands[1] = sources[1].as_integers(32).astype(operands[0].dtype)
    return Register(function(*operands).astype(np.uint64)).part(0, width)
