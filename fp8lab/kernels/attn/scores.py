"""What happens to a tile of scores in every kernel: masks, softcap, ALiBi and dropout.

A tile's rows are queries and its columns keys, or the other way round in the dK/dV kernel.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
_FAR = tl.constexpr(2**30)


@triton.jit
def band(
    q_length: tl.tensor,
    k_length: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    TOP_LEFT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Query `m` has key `m + diagonal` for its own, and sees those from `m + low` to `m + high`."""
    diagonal = 0 if TOP_LEFT else k_length - q_length
    low = -_FAR if left is None else diagonal - left
    high = _FAR if right is None else diagonal + right
    return diagonal, low, high


@triton.jit
def tile_bounds(
    first_row: tl.tensor,
    length: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The tiles of columns that some rows see, by number, in three parts. The second part needs
    no mask."""
    stop = tl.cdiv(tl.maximum(tl.minimum(first_row + high + ROWS, length), 0), COLUMNS)
    start = tl.maximum(first_row + low, 0) // COLUMNS
    whole = tl.minimum(tl.cdiv(tl.maximum(first_row + ROWS - 1 + low, 0), COLUMNS), stop)
    ragged = tl.maximum(tl.minimum(first_row + high + 1, length), 0) // COLUMNS
    return start, whole, tl.maximum(ragged, whole), stop


@triton.jit
def visible(
    rows: tl.tensor,
    column: tl.tensor,
    length: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    COLUMNS: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
) -> tl.tensor:
    """The mask of the tile that starts at `column`, on the sides that are asked for."""
    columns = tl.arange(0, COLUMNS)[None, :]
    above = columns >= (rows + low - column)[:, None]
    below = columns <= (tl.minimum(rows + high, length - 1) - column)[:, None]
    return (above & below if HIGH else above) if LOW else below


@triton.jit
def logit_scale(softmax_scale: tl.tensor, q_descale: tl.tensor, k_descale: tl.tensor) -> tl.tensor:
    """Takes a dot of codes to a base-2 logit."""
    return softmax_scale * LOG2_E * (q_descale * k_descale)


@triton.jit
def shaped(
    s: tl.tensor,
    to_logit: tl.tensor,
    softcap: tl.tensor,
    slopes: tl.tensor,
    slot: tl.tensor,
    own_columns: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Scores and the factor that makes base-2 logits of them, and the softcap's derivative.

    `own_columns` is where the diagonal crosses each row, counted from the tile's first column.
    """
    derivative = 1.0
    if softcap is not None:
        # tanh(x) = 1 - 2 / (exp(2x) + 1), which ends at 1 and -1 with no overflow
        tanh = 1.0 - 2.0 / (tl.exp2(s * (2.0 * to_logit / softcap)) + 1.0)
        derivative = tl.fma(tanh, -tanh, 1.0)
        s, to_logit = tanh, softcap * LOG2_E
    if slopes is not None:
        distance = tl.abs(tl.arange(0, s.shape[1])[None, :] - own_columns[:, None])
        s = tl.fma(distance.to(tl.float32), tl.load(slopes + slot) * -LOG2_E, s * to_logit)
        to_logit = 1.0
    return s, to_logit, derivative


@triton.jit
def kept(
    seed: tl.tensor,
    threshold: tl.tensor,
    sequence: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """A (query, key) tile of `reference.dropout_mask`."""
    zeros = tl.zeros([QUERIES, KEYS // 4], tl.int32)
    a, b, c, d = tl.philox(
        tl.load(seed),
        zeros + key // 4 + tl.arange(0, KEYS // 4)[None, :],
        zeros + query + tl.arange(0, QUERIES)[:, None],
        zeros + head,
        zeros + sequence,
    )
    words = tl.join(tl.join(a, c), tl.join(b, d)).reshape(QUERIES, KEYS)
    return (words >> 1).to(tl.int32) >= threshold
