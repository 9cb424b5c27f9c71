"""What is fixed when a matmul kernel is compiled, and the table of its tiles."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiles:
    """A program computes `rows` by `columns` outputs at a time. None of this changes a bit."""

    rows: int
    columns: int
    stages: int
    band: int = 16  # tiles are visited down a band of this many, then across: b stays in L2
    # The rest is for the Hopper kernel.
    width: int = 128  # the columns of one tensor-core instruction
    store_buffers: int = 1  # pieces of the output that may be on their way at once
    batch: int = 1  # the steps whose block descales are loaded together


@dataclass(frozen=True)
class Plan:
    """`form` is "dense", or the name of the argument that gives the groups.

    `high` rows and `deep` values of K share a descale, with 0 for all of them. A step
    multiplies `depth` values of K; if `promoted`, its sum is then added in float32.
    """

    form: str
    a_high: int
    a_deep: int
    b_high: int
    b_deep: int
    blockwise: bool  # whether a descale changes along K
    depth: int
    promoted: bool
    activation: str | None
    tiles: Tiles


def hopper_tiles(
    rows: int, columns: int, promoted: bool, column_descales: bool, processors: int
) -> Tiles:
    """`column_descales` says that each step has a descale for each column, which takes the
    registers of half a tile."""
    down = -(-rows // 128)
    if down * -(-columns // 64) <= processors:
        return Tiles(128, 64, stages=8, width=64, batch=8)
    if down * -(-columns // 128) <= processors or column_descales:
        return Tiles(128, 128, stages=6, batch=4)
    return Tiles(128, 256, stages=3, width=128 if promoted else 256, store_buffers=2)


def portable_tiles(rows: int, columns: int) -> Tiles:
    """Never under 64 rows, where Triton would leave Hopper's FP8 instruction."""
    return Tiles(64 if rows <= 64 else 128, 64 if columns <= 64 else 128, stages=3)
