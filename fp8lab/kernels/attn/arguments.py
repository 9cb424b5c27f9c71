"""What the kernels take beside their operands. Both families take the same."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from .padding import Strided
from .scheme import Scheme


@dataclass(frozen=True)
class Config:
    """What one kernel is compiled for."""

    kernel: str  # a key of `launch.OPERANDS`
    scheme: Scheme
    rows: int  # of one job
    columns: int  # of one tile
    width: int  # the padded head dim of q and k
    v_width: int  # and of v and dout
    channels: int  # how many of each one program writes
    v_channels: int
    stages: int
    masks_before: bool  # some columns are too far before a row's own to be seen
    masks_after: bool
    promotes: bool  # each tile's product is added in float32, and not in the tensor core
    # Which of the three ranges of `tile_bounds` a portable kernel walks. A mask's list of tiles
    # stands in for the middle one.
    first_part: int = 0
    parts: int = 3
    summed: tuple[bool, ...] = ()  # for "dbias": the axes along which the bias is broadcast


class Descales(NamedTuple):
    """Each is a pointer and a stride by sequence and head, which is 0 if one descale serves all."""

    q: tl.tuple
    k: tl.tuple
    v: tl.tuple
    dout: tl.tuple
    v_for_out: tl.tuple
    q_for_dk: tl.tuple
    k_for_dq: tl.tuple
    dout_for_dv: tl.tuple


@triton.jit
def descale_at(descales: tl.tuple, slot: tl.tensor) -> tl.tensor:
    return tl.load(descales[0] + slot * descales[1])


class Bias(NamedTuple):
    base: tl.tensor
    strides: tl.tuple  # by sequence, head, row and column
    rows: tl.tensor  # what lies beyond these is not read
    columns: tl.tensor


class Scores(NamedTuple):
    """What turns the dots of q and k into P. A feature that is off is None."""

    softmax_scale: tl.tensor
    softcap: tl.tensor
    slopes: tl.tuple = None  # a pointer and a count: those of one sequence may serve all
    seed: tl.tensor = None
    dropout_threshold: tl.tensor = None
    dropout_gain: tl.tensor = None
    offsets: tl.tensor = None  # what centring K took from each dot, as (head, padded query)
    sinks: tl.tensor = None
    mask: tl.tuple = None  # a `masks.Mask`. There is always one with a bias
    bias: tl.tuple = None  # a `Bias`


class ForwardArguments(NamedTuple):
    out: Strided
    lse: tl.tensor
    lse_factor: tl.tensor  # takes a base-2 LSE to the caller's base
    empty_lse: tl.tensor
    row_stats: tl.tensor  # for the backward, if there is one: each row's base-2 LSE and largest P
    p_scale: tl.tuple  # a `Scale`
    p_amax: tl.tensor  # if the caller wants it


class RowArguments(NamedTuple):
    """Those of the backward's kernels whose rows are queries, which `stats` describes.

    There is `row_stats` or `lse`, which sinks need in any case. Delta is `own_delta` or `delta`, or
    else comes from `out`.
    """

    dq: Strided
    row_stats: tl.tensor
    lse: tl.tensor
    lse_factor: tl.tensor  # takes the caller's LSE to base 2
    out: Strided
    out_descale: tl.tensor
    dout: Strided  # if delta takes it uncast
    delta: Strided
    own_delta: tl.tensor  # as the "delta" kernel leaves it: (head, padded query), in units of codes
    p_scale: tl.tuple
    ds_scale: tl.tuple  # a `Scale`, like P's
    ds_factor: tl.tensor  # what the recipe multiplies dS by before its cast
    ds_amax: tl.tuple  # if it is wanted: a pointer, and a factor
    query_stats: tl.tensor
    tile_stats: tl.tensor
    dlse: Strided
    dsinks: tl.tensor  # if it is wanted: each job's part, as (head, padded query // 64)


class StoredDs(NamedTuple):
    """dS as the dK/dV kernel casts it, in tiles of 64 keys by 64 queries: see `hopper.stored`."""

    words: tl.tensor
    descales: tl.tensor


class DkdvArguments(NamedTuple):
    dk: Strided
    dv: Strided
    query_stats: tl.tensor
    tile_stats: tl.tensor
    ds_amax: tl.tuple
    stored: tl.tuple  # a `StoredDs` to fill, or None


class DbiasArguments(NamedTuple):
    dbias: tl.tensor  # contiguous
    sizes: tl.tuple  # its heads, queries and keys
    query_stats: tl.tensor
    tile_stats: tl.tensor


class StoredDqArguments(NamedTuple):
    dq: Strided
    tile_stats: tl.tensor
    stored: StoredDs
