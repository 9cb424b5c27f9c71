"""Seeded Gaussian attention problems."""

import numpy as np


def gaussian(queries, keys, *, heads=2, kv_heads=1, dim=32, batch=1, seed=0, v_dim=None):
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
    shapes = q_shape, k_shape, (*k_shape[:-1], v_dim or dim), (*q_shape[:-1], v_dim or dim)
    return [rng.standard_normal(shape) for shape in shapes], options


def wide_range(axis, length=96, dim=64, seed=0):
    """[q, k, v, dout] whose v and dout span 2**40 inside every 32 tokens (`axis` 1) or channels
    (`axis` 3), and are level along the other. The wrong block axis flushes most of them to zero."""
    (q, k, v, dout), _ = gaussian(length, length, heads=1, dim=dim, seed=seed)
    sizes = 2.0 ** -(np.arange(v.shape[axis]) * 13 % 41)
    sizes = sizes.reshape([-1 if i == axis else 1 for i in range(4)])
    return [q, k, v * sizes, dout * sizes]
