"""Recognise codes and their descales among a reference's outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ...reference.numerics.blocks import Blocks
from ...reference.numerics.formats import Format
from ...reference.numerics.quantized import Quantized
from ...trace.program import Program, Run
from ...trace.shadows import NARROW

# A block's largest code is above this share of the format's range, if its scale was made for it.
_FILLED = 0.25


@dataclass(frozen=True)
class Pair:
    descale: str
    format: Format
    blocks: Blocks


@dataclass(frozen=True)
class Pairs:
    """The outputs that hold codes, by name."""

    scales: Mapping[str, Pair]

    def joined(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        """With each pair as one `Quantized`, under the name of its codes."""
        found = dict(parts)
        for name, pair in self.scales.items():
            codes, shape = found.get(name), pair.blocks.scale_shape
            if isinstance(codes, torch.Tensor):
                if pair.descale not in found:
                    raise ValueError(f"impl must give the codes in {name} with their descales")
                descale = torch.as_tensor(found.pop(pair.descale))
                if codes.shape != pair.blocks.shape or descale.numel() != np.prod(shape):
                    raise ValueError(
                        f"impl must give {name} and {pair.descale} the shapes {pair.blocks.shape} "
                        f"and {shape}, got {tuple(codes.shape)} and {tuple(descale.shape)}"
                    )
                format = NARROW.get(codes.dtype, pair.format)
                found[name] = Quantized(codes, descale.reshape(shape), format, pair.blocks.block)
        return found


def pairs_of(program: Program, plain: Run) -> Pairs:
    """FP8 codes pair with a neighbouring output that has one positive number for each block.

    That may be a scale to divide by, and not a descale. Such a one shrinks when the inputs grow.
    It is not paired, but judged as any other output.
    """
    names, found = list(plain.results), dict[str, Pair]()
    neighbours = [*pairwise(names), *pairwise(reversed(names))]
    for name, other in neighbours:
        codes, scales = plain.results[name], plain.results[other]
        is_codes = codes.format in NARROW.values() and codes.format and codes.format.bits == 8
        taken = name in found or other in {pair.descale for pair in found.values()}
        if not is_codes or taken or codes.blocks or not scales.format or (scales.codes < 0).any():
            continue
        assert codes.format is not None
        blocks = _blocks(codes.codes.shape, scales.codes.shape)
        if blocks and np.median(blocks.reduce(np.abs(codes.codes))) > _FILLED * codes.format.max:
            found[name] = Pair(other, codes.format, blocks)
    if not found:
        return Pairs({})
    larger = program.run(change=lambda name, x: x * 2).results
    return Pairs(
        {
            name: pair
            for name, pair in found.items()
            if np.median(larger[pair.descale].codes)
            > 0.75 * np.median(plain.results[pair.descale].codes)
        }
    )


def _blocks(shape: tuple[int, ...], counts: tuple[int, ...]) -> Blocks | None:
    """Blocks that cut `shape` into `counts`, which may lack the last axes. Where the last block is
    partial, the size is taken to be a power of two."""
    if np.prod(counts) == 1 and np.prod(shape) > 1:
        return Blocks(shape, None)
    if len(counts) > len(shape) or not 0 < np.prod(counts) < np.prod(shape):
        return None
    sizes = []
    for length, count in zip(shape, (*counts, *[1] * len(shape)), strict=False):
        least = -(-length // count)
        fitting = [n for n in (1 << (least - 1).bit_length(), least) if -(-length // n) == count]
        if not fitting:
            return None
        sizes.append(-1 if count == 1 else fitting[0])
    return Blocks(shape, tuple(sizes))
