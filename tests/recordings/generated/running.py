"""Turn cases into kernels, and run them on a GPU or in the simulator."""

import importlib.util
import tempfile
import warnings
import zlib
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

from fp8lab import simulate
from fp8lab.sim import SimulationError, SimulationWarning

from .dtypes import EVERY, bits_of, draw, from_bits, is_float
from .helpers import ROOM

# A case's words: its three operands, room for `p`, and its result.
WORDS = 6 * ROOM.value
_RESULT = 4 * ROOM.value
_HEADER = f"""
import triton
import triton.language as tl
from triton.language.extra import libdevice
from {__package__}.helpers import *
"""


def operands(case):
    rng = np.random.RandomState(zlib.crc32(case.name.encode()))  # numpy's frozen generator
    return [draw(rng, x, np.prod(case.shape), case.data).reshape(case.shape) for x in case.dtypes]


def words_of(cases):
    words = np.zeros((len(cases), 6, ROOM.value), np.uint64)
    for case, own in zip(cases, words, strict=True):
        for operand, row in zip(operands(case), own, strict=False):
            row[: operand.size] = bits_of(operand).ravel()
    return torch.from_numpy(words.reshape(len(cases), WORDS))


def result_in(words):
    """The dtype, the size and the bits that `helpers.keep` has stored."""
    return words[_RESULT : _RESULT + 2 + int(words[_RESULT + 1])]


def values_of(result):
    return from_bits(result[2:], EVERY[result[0]])


@contextmanager
def kernels_of(cases):
    """A module with the kernel `case_N` of each, and `batch`, which runs them all. Compiling one
    kernel for many cases is far cheaper than one for each."""
    lines = [_HEADER]
    for number, case in enumerate(cases):
        (rows, columns), (*statements, result) = case.shape, _statements(case.source)
        used = [(n, x) for n, x in enumerate("xyz") if x in case.source or not n]
        body = [
            f"i = tl.arange(0, {rows})[:, None] * {columns} + tl.arange(0, {columns})",
            *(f"{x} = loaded(words + {n} * ROOM + i, tl.{case.dtypes[n]})" for n, x in used),
            "p = (words + 3 * ROOM).to(tl.pointer_type(x.dtype))",
            *statements,
            f"keep(words + {_RESULT}, {result})",
        ]
        lines.append("\n    ".join([f"@triton.jit\ndef case_{number}(words):", *body]))
    calls = [f"case_{number}(words + {number * WORDS})" for number in range(len(cases))]
    lines.append("\n    ".join(["@triton.jit\ndef batch(words):", *calls]))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "generated_kernels.py")
        path.write_text("\n".join(lines) + "\n")
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        yield module


def _statements(source):
    return [source] if "inline_asm" in source else source.split("; ")


def simulated(cases):
    """For each case, its result, or "refused" or "undefined" if the simulator says so."""
    with kernels_of(cases) as module, simulate():
        for number, words in enumerate(words_of(cases)):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    getattr(module, f"case_{number}")[1,](words, enable_fp_fusion=True)
                except SimulationError:
                    yield "refused"
                    continue
            undefined = any(
                x.category is SimulationWarning and "undefined" in str(x.message) for x in caught
            )
            yield "undefined" if undefined else result_in(words.numpy())


@np.errstate(all="ignore")
def difference(case, got, wanted):
    """Words for how two arrays differ, or None. Any NaN equals any other."""
    if (got.dtype, got.size) != (wanted.dtype, wanted.size):
        return f"{got.size} of {got.dtype}, and not {wanted.size} of {wanted.dtype}"
    same = bits_of(got) == bits_of(wanted)
    if is_float(got.dtype.name):
        a, b, info = got.astype(float), wanted.astype(float), ml_dtypes.finfo(got.dtype)
        same |= np.isnan(a) & np.isnan(b)
        if case.approximate:  # near a zero of the function, the error is absolute
            is_dot = "tl.dot" in case.source  # bf16x3 keeps 16 bits of each of its products
            share, floor = (2.0**-14, 50) if is_dot else (64 * float(info.eps), 0.05)
            room = share * (np.abs(b) + floor)
            if "fast_tanf" in case.source:  # it divides by a cosine whose error is 2^-21, absolute
                room += 2.0**-21 * b**2
            same |= np.abs(a - b) <= room
    if same.all():
        return None
    at = np.flatnonzero(~same)[:3]
    given = [x.ravel()[at] for x in operands(case)] if got.size == np.prod(case.shape) else "?"
    return f"{np.count_nonzero(~same)} differ, such as {got[at]} for {wanted[at]}, from {given}"
