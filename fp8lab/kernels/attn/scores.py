"""What happens to a tile of scores in every kernel: masks, softcap, bias, sinks and dropout."""

import triton
import triton.language as tl

from .arguments import Bias, Descales, Scores, descale_at
from .jobs import Job
from .mask_bits import HIDING
from .masks import Mask, hide

LOG2_E = tl.constexpr(1.4426950408889634)
LEAST_FACTOR = tl.constexpr(2.0**-100)  # a factor of 0 would turn a masked score into NaN


@triton.jit
def visible(job: Job, column: tl.tensor, CONFIG: tl.constexpr, AFTER: tl.constexpr) -> tl.tensor:
    """The mask of the tile that starts at `column`. Its far side is masked only with `AFTER`."""
    rows, columns = job.row + tl.arange(0, CONFIG.rows), tl.arange(0, CONFIG.columns)[None, :]
    above = columns >= (rows + job.low - column)[:, None]
    below = columns <= (tl.minimum(rows + job.high, job.columns - 1) - column)[:, None]
    return (above & below if AFTER else above) if CONFIG.masks_before else below


@triton.jit
def distances(job: Job, column: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Of the tile that starts at `column`, from each row's own column."""
    own = job.row + job.diagonal - column + tl.arange(0, CONFIG.rows)
    return tl.arange(0, CONFIG.columns)[None, :] - own[:, None]


@triton.jit
def logit_scale(scores: Scores, descales: Descales, slot: tl.tensor, group: tl.tensor) -> tl.tensor:
    """Takes a dot of codes to a base-2 logit. `slot` is that of the queries."""
    both = descale_at(descales.q, slot) * descale_at(descales.k, slot // group)
    return scores.softmax_scale * LOG2_E * both


@triton.jit
def capped_and_biased(
    s: tl.tensor, to_logit: tl.tensor, scores: Scores, slot: tl.tensor, distance: tl.tensor
) -> tl.tuple:
    """A tile after softcap and ALiBi, the factor that makes base-2 logits of it, and the softcap's
    derivative. `distance` is from each row's own column."""
    derivative = 1.0
    if scores.softcap is not None:
        # tanh(x) = 1 - 2 / (exp(2x) + 1), which ends at 1 and -1 with no overflow
        tanh = 1.0 - 2.0 / (tl.exp2(s * (2.0 * to_logit / scores.softcap)) + 1.0)
        derivative = tl.fma(tanh, -tanh, 1.0)
        s, to_logit = tanh, scores.softcap * LOG2_E
    if scores.slopes is not None:
        slope = tl.load(scores.slopes[0] + slot % scores.slopes[1]).to(tl.float32)
        s = tl.fma(tl.abs(distance).to(tl.float32), slope * -LOG2_E, s * to_logit)
        to_logit = 1.0
    return s, to_logit, derivative


@triton.jit
def with_bias(
    s: tl.tensor, factor: tl.tensor, bias: Bias, job: Job, place: tl.tuple, CONFIG: tl.constexpr
) -> tl.tuple:
    """A tile and its factor after the bias. `place` has the queries' head and the first column."""
    rows = job.row + tl.arange(0, CONFIG.rows)[:, None]
    columns = place[1] + tl.arange(0, CONFIG.columns)[None, :]
    base = bias.base + job.sequence.to(tl.int64) * bias.strides[0]
    base += place[0].to(tl.int64) * bias.strides[1] + rows.to(tl.int64) * bias.strides[2]
    inside = (rows < bias.rows) & (columns < bias.columns)
    values = tl.load(base + columns.to(tl.int64) * bias.strides[3], inside, 0.0).to(tl.float32)
    # In a packed batch, anything may stand in the rows past a sequence's end.
    hidden = (values < HIDING) | (rows >= job.length)
    return tl.where(hidden, float("-inf"), tl.fma(values, LOG2_E, s * factor)), 1.0


@triton.jit
def with_mask(
    s: tl.tensor, factor: tl.tensor, mask: Mask, job: Job, place: tl.tuple, CONFIG: tl.constexpr
) -> tl.tuple:
    """A tile with -inf where a row does not see a column, and a factor that keeps it so. `place`
    has the queries' head, the first column and the tile's flags."""
    head, start, flags = place
    if flags != 0:
        indices = tl.arange(0, CONFIG.rows), tl.arange(0, CONFIG.columns)[None, :], 0
        s = tl.where(visible(job, start, CONFIG, True), s, float("-inf"))
        s = hide(s, mask, job, (head, start), indices)
    return s, tl.where(factor < LEAST_FACTOR, LEAST_FACTOR, factor)


@triton.jit
def with_sinks(total: tl.tensor, shift: tl.tensor, sinks: tl.tensor) -> tl.tuple:
    """Add base-2 `sinks` to each row's `total` of `exp2(logit + shift)`. Returns the new total and
    shift, and the factor that this change of shift puts on the row's other sums."""
    new_shift = tl.minimum(shift, -sinks)
    rescale = tl.exp2(new_shift - shift)
    return tl.fma(total, rescale, tl.exp2(sinks + new_shift)), new_shift, rescale


@triton.jit
def kept(scores: Scores, corner: tl.tuple, QUERIES: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """A (query, key) tile of `reference.dropout_mask`, from a sequence, head, query and key."""
    sequence, head, query, key = corner
    zeros = tl.zeros([QUERIES, KEYS // 4], tl.int32)
    quads = zeros + key // 4 + tl.arange(0, KEYS // 4)[None, :]
    a, b, c, d = four_kept(
        scores, sequence, head, zeros + query + tl.arange(0, QUERIES)[:, None], quads
    )
    return tl.join(tl.join(a, c), tl.join(b, d)).reshape(QUERIES, KEYS)


@triton.jit
def four_kept(
    scores: Scores, sequence: tl.tensor, head: tl.tensor, queries: tl.tensor, quads: tl.tensor
) -> tl.tuple:
    """Whether dropout keeps each of the keys from `4 * quads` on."""
    words = tl.philox(tl.load(scores.seed), quads, queries, 0 * quads + head, 0 * quads + sequence)
    found: tl.tuple = ()
    for i in tl.static_range(4):
        found += ((words[i] >> 1).to(tl.int32) >= scores.dropout_threshold,)
    return found
