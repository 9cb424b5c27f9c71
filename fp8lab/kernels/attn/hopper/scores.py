"""Masks, softcap, ALiBi and dropout, on a warpgroup's tile of scores in registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...hopper.ring import ROWS
from ..arguments import Descales, Scores
from ..jobs import Job
from ..masks import Mask, hide
from ..scores import LEAST_FACTOR, capped_and_biased, four_kept, logit_scale
from .tiles import TileRange


@gluon.jit
def logit_factor(scores: Scores, descales: Descales, slot: gl.tensor, group: gl.tensor) -> gl.tuple:
    """Its size, and whether it is negative, as a user's descale may be. A size of 0 would turn a
    masked score into NaN."""
    factor = logit_scale(scores, descales, slot, group)
    return gl.where(gl.abs(factor) < LEAST_FACTOR, LEAST_FACTOR, gl.abs(factor)), factor < 0


@gluon.jit
def _indices(s: gl.tensor) -> gl.tuple:
    """A tile's rows, and its columns in two parts. Bits 1 and 2 of a column come from the thread.
    The rest is fixed, and takes no register."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, s.type.layout))[:, None]
    columns = gl.arange(0, s.shape[1], gl.SliceLayout(0, s.type.layout))[None, :]
    return rows, columns & ~6, columns & 6


@gluon.jit
def with_features(
    s: gl.tensor, to_logit: gl.tensor, scores: Scores, slot: gl.tensor, job: Job, start: gl.tensor
) -> gl.tuple:
    """`capped_and_biased`, for the tile from column `start` on."""
    rows, fixed, own = _indices(s)
    distance = fixed + (own + start - job.row - job.diagonal - rows)
    return capped_and_biased(s, to_logit, scores, slot, distance)


@gluon.jit
def masked(
    s: gl.tensor,
    job: Job,
    tiles: TileRange,
    tile: gl.tensor,
    start: gl.tensor,
    negate: gl.tensor,
    PADDING: gl.constexpr = False,
) -> gl.tensor:
    """The tile from column `start` on, with -inf where a row does not see a column, and with
    `PADDING` in rows past the sequence's end too. Most tiles take one branch past all of this."""
    padded = job.row + ROWS > job.length if PADDING else False
    if (tile < tiles.whole) | (tile >= tiles.ragged) | negate | padded:
        rows, fixed, own = _indices(s)
        rows, origin = job.row + rows, start + own
        if negate:
            s = -s
        if tile < tiles.whole:
            s = gl.where(fixed >= rows + job.low - origin, s, float("-inf"))
        if (start + s.shape[1] > gl.minimum(job.row + job.high + 1, job.columns)) | padded:
            last = gl.minimum(rows + job.high, job.columns - 1)
            if PADDING:
                last = gl.where(rows < job.length, last, -1)
            s = gl.where(fixed <= last - origin, s, float("-inf"))
    return s


@gluon.jit
def with_mask(s: gl.tensor, mask: Mask, job: Job, place: gl.tuple) -> gl.tensor:
    """The tile after `masked`, with -inf where the caller's mask hides a column too. `place` has
    the queries' head, the first column and the warpgroup's flag."""
    if place[2] != 0:
        _, fixed, own = _indices(s)
        rows = gl.arange(0, ROWS, gl.SliceLayout(1, s.type.layout))
        s = hide(s, mask, job, place, (rows, fixed, own))
    return s


@gluon.jit
def dropout_words(scores: Scores, corner: gl.tuple, KEYS: gl.constexpr) -> gl.tensor:
    """The mask of 64 queries from a sequence, head, query and key, with 32 keys in a word. Each
    thread draws whole words, so no random number is drawn twice."""
    sequence, head, query, key = corner
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0])
    words = gl.zeros([ROWS, KEYS // 32], gl.int32, LAYOUT)
    queries = words + query + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    quads = words + key // 4 + 8 * gl.arange(0, KEYS // 32, gl.SliceLayout(0, LAYOUT))[None, :]
    for quad in range(8):
        kept = four_kept(scores, sequence, head, queries, quads + quad)
        for i in gl.static_range(4):
            words |= kept[i].to(gl.int32) << 4 * quad + i
    return words


@gluon.jit
def dropped(x: gl.tensor, words: gl.tensor, ROWS_ARE_KEYS: gl.constexpr = False) -> gl.tensor:
    """`x`, with zeros where `dropout_words` has them."""
    THREAD_BITS: gl.constexpr = 23 if ROWS_ARE_KEYS else 6  # of a key, as in `_indices`
    by_query = x.permute((1, 0)) if ROWS_ARE_KEYS else x
    blocks = by_query.reshape(ROWS, words.shape[1], 32)
    LAYOUT: gl.constexpr = blocks.type.layout
    words = gl.convert_layout(words, gl.SliceLayout(2, LAYOUT))[:, :, None]
    keys = gl.arange(0, 32, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    kept = (words >> (keys & THREAD_BITS) & 1 << (keys & ~THREAD_BITS)) != 0
    by_query = gl.where(kept, blocks, 0.0).reshape(by_query.shape)
    result = by_query.permute((1, 0)) if ROWS_ARE_KEYS else by_query
    return gl.convert_layout(result, x.type.layout, assert_trivial=True)
