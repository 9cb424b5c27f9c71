"""Arguments for paged attention, built without the sweep's help."""

import numpy as np

from fp8lab import reference

BLOCKS = {"tensor": None, "head": (-1, -1, 1, -1), "token": -1, "page": (1, -1, -1, -1)}
BLOCKS["channels"] = 16


def call(lengths=(70, 16, 41), size=16, scaling="tensor", rows=(3,), heads=(4, 2), dim=32, seed=0):
    """[q, k_cache, v_cache, block_table, seq_lens], with q as (*rows, head, dim)."""
    rng, width = np.random.default_rng(seed), max(lengths) // size + 2
    pages = len(lengths) * width + 1
    table = rng.permutation(pages)[1:].reshape(-1, width).astype(np.int32)
    caches = [
        rng.standard_normal((pages, size, heads[1], dim)) * 2 ** rng.uniform(-1, 1, (heads[1], 1))
        for _ in "kv"
    ]
    if scaling:
        caches = [reference.quantize(x, "e4m3", block=BLOCKS[scaling]) for x in caches]
    q = reference.decode(
        reference.encode(rng.standard_normal((*rows, heads[0], dim)), "bf16"), "bf16"
    )
    return [q, *caches, table, np.array(lengths, np.int32)]


def unused_slots(k_cache, table, lengths):
    unused = np.ones(k_cache.shape[:2], bool)
    for row, length in zip(table, lengths, strict=True):
        entries, slots = np.divmod(np.arange(length), k_cache.shape[1])
        unused[row[entries], slots] = False
    return unused
