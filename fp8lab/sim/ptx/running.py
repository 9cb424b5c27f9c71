"""Run the text of a `tl.inline_asm_elementwise`."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from triton.runtime.interpreter import TensorHandle

from ...reference.numerics.arrays import Array
from ...reference.numerics.formats import FP32, FP64
from ..access import size_of
from ..errors import SimulationError, kernel_line
from ..tracer import TRACER
from ..values import NAMES, Codes, codes_of, narrow_format, storage_of
from . import floats, integers
from .registers import Register, Unsupported, holding, packed

# These order or hasten things, and change no value.
_IGNORED = {"", "bar", "barrier", "fence", "membar", "griddepcontrol", "prefetch", "nanosleep"}
_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"} | {
    name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


@dataclass(frozen=True)
class _Statement:
    """Such as `@guard opcode.modifiers target, sources`. The types are among the modifiers."""

    text: str
    guard: str | None
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]


def run(
    text: str, constraints: str, inputs: Sequence[Any], types: Sequence[Any], pack: int
) -> list[Any]:
    """The results' handles. Each run of the assembly takes `pack` neighbouring elements."""
    shape = tuple(types[0].shape) if types[0].is_block() else (1,)
    kinds = [x.strip() for x in constraints.split(",") if x.strip() and "~" not in x]
    given = [register for x in inputs for register in _to_registers(x, pack)]
    outputs = [pack // _per_register(x.scalar, pack) for x in types]
    if [x[0] == "=" for x in kinds] != [True] * sum(outputs) + [False] * len(given):
        raise SimulationError(
            f"{kernel_line()}: constraints must list {sum(outputs)} outputs and then "
            f"{len(given)} inputs for these types and pack={pack}, got {constraints!r}"
        )
    values = [Register(np.zeros(1, np.uint64))] * sum(outputs) + given
    registers = {f"${number}": x for number, x in enumerate(values)}
    registers |= {f"${kind}": x for kind, x in zip(kinds, values, strict=True) if kind.isdigit()}
    for statement in _parsed(text):
        try:
            _execute(statement, registers)
        except (Unsupported, TypeError, IndexError, ValueError) as error:
            raise Unsupported(f"inline assembly with `{statement.text}`") from error
    results = (registers[f"${number}"] for number in range(sum(outputs)))
    return [_to_handle(results, type.scalar, pack, shape) for type in types]


@cache
def _parsed(text: str) -> list[_Statement]:
    text = re.sub(r"\$\{(\d+)(:\w)?\}", r"$\1", re.sub(r"//.*|/\*(?s:.*?)\*/", "", text))
    statements = []
    for part in text.split(";"):
        part = " ".join(part.split()).lstrip("{} ")
        found = re.fullmatch(r"(?:@(\S+) )?(\S*) ?(.*)", part)
        assert found
        opcode, *modifiers = found[2].split(".")
        operands = re.findall(r"\{.*?\}|[^,\s]+", found[3])
        if opcode not in _IGNORED:  # declarations have no opcode
            statements.append(_Statement(part, found[1], opcode, (*modifiers,), (*operands,)))
    return statements


def _execute(statement: _Statement, registers: dict[str, Register]) -> None:
    active = np.ones(1, bool)
    if guard := statement.guard:
        active = (_read(guard.lstrip("!"), "pred", registers).bits != 0) ^ guard.startswith("!")
    if statement.opcode == "trap":
        if active.any():
            raise SimulationError(f"{kernel_line()}: the kernel's inline assembly traps")
        return
    (*modifiers, type), (target, *names) = statement.modifiers, statement.operands
    sources = [_read(name, type, registers) for name in names]
    if statement.opcode == "mov" and not modifiers:
        (result,) = sources
    elif statement.opcode == "cvt":
        result = floats.convert(modifiers[:-1], modifiers[-1], type, *sources)
    elif statement.opcode == "selp":
        result = _selected(sources[2].bits != 0, *sources[:2])
    elif statement.opcode == "setp":
        result = Register(_compared(modifiers, type, sources).astype(np.uint64))
    elif floats.layout_of(type)[0] and statement.opcode in floats.OPCODES:
        result = floats.compute(statement.opcode, modifiers, type, *sources)
    else:
        result = integers.compute(statement.opcode, modifiers, type, *sources)
    targets = re.findall(r"[^{},\s]+", target)
    for number, name in enumerate(targets):
        width = integers.layout_of(type)[0] // len(targets) if len(targets) > 1 else 64
        part = result.part(number * width, width)
        registers[name] = _selected(active, part, registers.get(name, part)) if guard else part


def _read(operand: str, type: str, registers: dict[str, Register]) -> Register:
    if operand in registers:
        return registers[operand]
    if operand.startswith("{"):
        parts = [_read(name, type, registers) for name in re.findall(r"[^{},\s]+", operand)]
        return packed(parts, integers.layout_of(type)[0] // len(parts))
    if found := re.fullmatch(r"0[fFdD]([0-9a-fA-F]+)", operand):
        return Register(np.array([int(found[1], 16)], np.uint64))
    if type in ("f32", "f64"):
        return holding(np.array([float(operand)], f"float{type[1:]}"))
    return Register(np.array([int(operand.rstrip("U"), 0) % 2**64], np.uint64))


def _selected(condition: Array, first: Register, second: Register) -> Register:
    formats = [{at: x[0] for at, x in register.floats.items()} for register in (first, second)]
    kept = formats[0] | formats[1]
    if list(kept) != [0]:
        return Register(np.where(condition, first.as_integers(64), second.as_integers(64)))
    values = np.where(condition, first.as_floats(kept[0]), second.as_floats(kept[0]))
    return Register(np.where(condition, first.bits, second.bits), {0: (kept[0], values)})


def _compared(modifiers: Sequence[str], type: str, sources: Sequence[Register]) -> Array:
    """`setp`. A comparison of floats that ends in u also holds for a NaN."""
    name, *rest = modifiers
    if floats.layout_of(type)[0]:
        (x,), (y,) = (floats.unpacked(source, type, rest) for source in sources)
    else:
        x, y = (source.as_integers(*integers.layout_of(type)) for source in sources)
    unordered = np.isnan(x) | np.isnan(y)
    if name in ("nan", "num"):
        return unordered ^ (name == "num")
    if name[:2] not in _COMPARISONS:
        raise Unsupported
    return np.where(unordered, name.endswith("u"), getattr(operator, _COMPARISONS[name[:2]])(x, y))


def _per_register(dtype: Any, pack: int) -> int:
    return min(max(4 // size_of(dtype), 1), pack)


def _to_registers(handle: Any, pack: int) -> list[Register]:
    data, format = handle.data.ravel(), narrow_format(handle.dtype)
    lanes = np.resize(data, (-(-data.size // pack), pack)).T
    if format and TRACER.get():
        parts = [holding(codes_of(x, format), format, x) for x in lanes]
    else:
        parts = [holding(x, {"fp32": FP32, "fp64": FP64}.get(handle.dtype.name)) for x in lanes]
    each, width = _per_register(handle.dtype, pack), 8 * size_of(handle.dtype)
    return [packed(parts[at : at + each], width) for at in range(0, pack, each)]


def _to_handle(results: Iterator[Register], dtype: Any, pack: int, shape: tuple[int, ...]) -> Any:
    def joined(lanes: list[Array]) -> Array:
        count = math.prod(shape)
        groups = [np.broadcast_to(x, -(-count // pack)) for x in lanes]
        return np.stack(groups, 1).ravel()[:count].reshape(shape)

    each, size, format = _per_register(dtype, pack), size_of(dtype), narrow_format(dtype)
    registers = [next(results) for _ in range(pack // each)]
    parts = [x.part(8 * size * number, 8 * size) for x in registers for number in range(each)]
    if format and TRACER.get():
        return TensorHandle(joined([x.as_floats(format) for x in parts]), dtype)
    if dtype.is_floating() and not format:
        return TensorHandle(
            joined([x.as_floats(FP32 if size == 4 else FP64) for x in parts]), dtype
        )
    codes = joined([x.bits for x in parts]).astype(f"u{size}").view(storage_of(dtype))
    inside = parts[0].floats.get(0, (FP32,))[0]
    if inside in NAMES and all(0 in x.floats for x in parts):
        return Codes(codes, dtype, inside, joined([x.as_floats(inside) for x in parts]))
    for part in parts:
        part.as_integers(8 * size)  # which tells a tracer of what is lost
    return TensorHandle(codes, dtype)
