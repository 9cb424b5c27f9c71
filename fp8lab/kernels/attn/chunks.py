"""When the backward stores dS, and how it keeps that to a bounded workspace.

If one cast of dS serves both dK and dQ, the dK/dV kernel can store its codes, and dQ is a plain
matmul of them. That makes five matmuls where computing dS twice makes seven. dS takes a byte for
each query and key, so the heads and sequences are worked through in chunks.
"""

import torch

from ..device import processor_count
from .arguments import StoredDs
from .jobs import Chunk
from .plan import Plan

MOST_BYTES = 2**30
_TILE = 64


def _bytes_of_one(plan: Plan) -> int:
    """The codes of one sequence and KV head."""
    sequences = plan.shape.sequences
    return plan.shape.group * (plan.padded("q") // sequences) * (plan.padded("k") // sequences)


def chunks_for(plan: Plan, masked: bool = False) -> list[Chunk]:
    """Chunks of KV heads and sequences, the largest first. Empty if dS is computed twice instead:
    the host knows neither the lengths in a packed batch nor the tiles that a mask leaves, and a
    chunk must keep the GPU busy."""
    scheme, heads, sequences = plan.scheme, plan.shape.kv_heads, plan.shape.sequences
    if masked or plan.shape.packed or plan.wide or scheme.ds_for_dq != scheme.ds_for_dk:
        return []
    fitting = MOST_BYTES // _bytes_of_one(plan)
    jobs = fitting * plan.padded("k") // sequences // 128
    if fitting < heads * sequences and jobs < 1.5 * processor_count(plan.device):
        return []
    head_step, sequence_step = (
        _even_step(heads, fitting // sequences),
        _even_step(sequences, fitting),
    )
    return [
        Chunk(head, min(head_step, heads - head), first, min(sequence_step, sequences - first))
        for head in range(0, heads, head_step)
        for first in range(0, sequences, sequence_step)
    ]


def _even_step(count: int, most: int) -> int:
    """The size of the fewest nearly equal parts of at most `most`, or of 1."""
    parts = -(-count // max(most, 1))
    return -(-count // parts)


def new_stored_ds(plan: Plan, chunk: Chunk, like: torch.Tensor) -> StoredDs:
    tiles = chunk.heads * chunk.sequences * _bytes_of_one(plan) // _TILE**2
    words = like.new_empty((tiles * _TILE, _TILE // 4), dtype=torch.int32)
    return StoredDs(words, like.new_empty(tiles, dtype=torch.float32))
