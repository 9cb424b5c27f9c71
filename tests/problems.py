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


def wide_range(seed=0):
    """[q, k, v, dout] for a softmax scale of 1, with a range of 2**40 inside every block of 32:
    over dout's tokens, over P's keys and over v's channels. Gaussian data has too little range for
    the axis of an MX block to matter."""
    (q, k, v, dout), _ = gaussian(96, 96, heads=1, dim=64, seed=seed)
    exponents = -(np.arange(96) * 13 % 41)
    q, k = q / 4, k / 4
    q[..., 0], k[0, :, 0, 0] = 1, exponents * np.log(2)
    return [q, k, v * 2.0 ** exponents[:64], dout * 2.0 ** exponents[:, None, None]]
