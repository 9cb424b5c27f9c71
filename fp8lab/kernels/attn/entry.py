"""The arguments of every kernel. Each family compiles this one function, with a BODY of its own."""

from typing import Any

import triton.language as tl

from .jobs import Chunk, Sizes
from .padding import Axis

# These are taken one by one. Inside a tuple, Triton would compile anew for each length that is, or
# is not, a multiple of 16.
_SIZES = ["row_count", "column_count", "rows_padded", "columns_padded", "sequences", "heads"]
_SIZES += ["group", "before", "after", "from_end", "lse_batch", "lse_token", "lse_head"]
_SIZES += ["jobs_per_head", "heads_together", "first_head", "chunk_heads", "first_sequence"]
_SIZES += ["chunk_sequences"]


def _entry(
    own_0: tl.tensor_descriptor,
    own_1: tl.tensor_descriptor,
    streamed_0: tl.tensor_descriptor,
    streamed_1: tl.tensor_descriptor,
    streamed_2: tl.tensor_descriptor,
    streamed_3: tl.tensor_descriptor,
    arguments: tl.tuple,
    row_offsets: tl.tensor,
    column_offsets: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    rows_padded: tl.tensor,
    columns_padded: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    from_end: tl.tensor,
    lse_batch: tl.tensor,
    lse_token: tl.tensor,
    lse_head: tl.tensor,
    CONFIG: tl.constexpr,
    BODY: tl.constexpr,
    query_stats: tl.tensor_descriptor = None,
    counter: tl.tensor = None,
    jobs_per_head: tl.tensor = None,
    heads_together: tl.tensor = None,
    first_head: tl.tensor = None,
    chunk_heads: tl.tensor = None,
    first_sequence: tl.tensor = None,
    chunk_sequences: tl.tensor = None,
) -> None:
    """The first six are the tiles of `launch.OPERANDS`, or None. Those after BODY are Hopper's."""
    arguments = arguments  # Triton 3.6 mistypes constants in nested tuples until they are assigned
    rows = Axis(row_offsets, row_count, rows_padded)
    sizes = Sizes(
        rows, Axis(column_offsets, column_count, columns_padded), sequences, heads, group,
        before, after, from_end, (lse_batch, lse_token, lse_head),
    )  # fmt: skip
    own: tl.tuple = ()
    streamed: tl.tuple = ()
    tiles = own_0, own_1, streamed_0, streamed_1, streamed_2, streamed_3, query_stats, query_stats
    for i in tl.static_range(8):
        if tiles[i] is not None:
            if i < 2:
                own += (tiles[i],)
            else:
                streamed += (tiles[i],)
    chunk = Chunk(first_head, chunk_heads, first_sequence, chunk_sequences)
    BODY(own, streamed, sizes, arguments, (counter, jobs_per_head, heads_together, chunk), CONFIG)


def compiled_by(jit: Any, family: str) -> Any:
    def name(kernel: Any) -> str:  # in a profile
        return f"{family}_{kernel.constants['CONFIG'].kernel}"

    return jit(do_not_specialize=_SIZES, repr=name)(_entry)
