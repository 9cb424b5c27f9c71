"""What a matmul kernel is told: a `Plan` when it is compiled, and a `Problem` when it runs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl


class Descales(NamedTuple):
    """An operand's descales, and their strides from group to group, row to row and along K."""

    tensor: tl.tensor
    group_stride: tl.tensor
    row_stride: tl.tensor
    depth_stride: tl.tensor


class Problem(NamedTuple):
    """`grouping` holds the groups' sizes or ids, and `amax` a float32's bits. They may be None, as
    may `bias` and `out_scale`. `rows`, `columns` and `depth` are M, N and K."""

    a_descales: Descales
    b_descales: Descales
    grouping: tl.tensor
    bias: tl.tensor
    out_scale: tl.tensor
    amax: tl.tensor
    groups: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    depth: tl.tensor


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
    a_loaded: int = 64  # the rows of a that one load brings
    overlap: bool = False  # a fast step starts before the last has ended, which holds one more slot

    def portable_options(self) -> dict[str, int]:
        warps = 8 if self.rows * self.columns >= 128 * 128 else 4
        return {"num_warps": warps, "num_stages": self.stages, "enable_fp_fusion": False}


@dataclass(frozen=True)
class Plan:
    """`form` is "dense", or the name of the argument that gives the groups. In a, `a_rows` rows and
    `a_depth` values of K share a descale, with 0 for all of them; in b likewise."""

    form: str
    a_rows: int
    a_depth: int
    b_rows: int
    b_depth: int
    fast: bool
    activation: str | None
    tiles: Tiles

    @property
    def blockwise(self) -> bool:
        """Whether a descale changes along K."""
        return bool(self.a_depth or self.b_depth)

    @property
    def step(self) -> int:
        """How many values of K are multiplied at a time."""
        return math.gcd(128, self.a_depth, self.b_depth)

    @property
    def promoted(self) -> bool:
        """Whether each step's sum leaves the tensor core, to be added in float32."""
        return self.blockwise or not self.fast


def hopper_tiles(plan: Plan, groups: int, rows: int, columns: int, processors: int) -> Tiles:
    """The narrowest tiles that give no processor a second one, or else the widest."""
    down = max(-(-rows // 128), min(groups, rows))  # no tile holds rows of two groups
    # A descale for each column and step takes the registers of half a wide tile.
    column_descales = plan.blockwise and plan.b_rows % 128 != 0
    if down * -(-columns // 64) <= processors:
        # TMA takes as long over a row past the end as over one that it loads.
        a_loaded = next((count for count in (16, 32) if rows <= count), 64)
        return Tiles(128, 64, stages=8, width=64, batch=8, a_loaded=a_loaded, overlap=True)
    if down * -(-columns // 128) <= processors or column_descales:
        return Tiles(128, 128, stages=6, batch=4, overlap=True)
    band = 8 if plan.form == "dense" and not plan.blockwise else 16
    width = 128 if plan.promoted else 256
    return Tiles(128, 256, stages=3, band=band, width=width, store_buffers=2)


def portable_tiles(rows: int, columns: int) -> Tiles:
    """Never under 64 rows, where Triton would leave Hopper's FP8 instruction."""
    return Tiles(64 if rows <= 64 else 128, 64 if columns <= 64 else 128, stages=3)
