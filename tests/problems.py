"""Seeded Gaussian attention problems."""

import numpy as np


def gaussian(queries, keys, *, heads=2, kv_heads=1, dim=32, batch=1, seed=0):
    """[q, k, v, dout] and their options. Lists of lengths give a packed problem."""
    rng, options = np.random.default_rng(seed), {}
    q_rows, k_rows = (batch, queries), (batch, keys)
    if isinstance(queries, list):
        options = {
            "cu_seqlens_q": np.cumsum([0, *queries]).tolist(),
            "cu_seqlens_k": np.cumsum([0, *keys]).tolist(),
        }
        q_rows, k_rows = (sum(queries),), (sum(keys),)
    q_shape, k_shape = (*q_rows, heads, dim), (*k_rows, kv_heads, dim)
    return [rng.standard_normal(shape) for shape in (q_shape, k_shape, k_shape, q_shape)], options
