"""Sound FP8 matmuls and inputs for them. They share no code with the reference's noise model."""

import numpy as np

from fp8lab.reference import tensor_core_dot


def _with_outliers(x, channels):
    x[:, channels] *= 50
    return x


def _padded(x):
    x[len(x) // 3 :] = x[0]
    return x


INPUTS = {
    "gaussian": lambda rng, n, k: rng.standard_normal((n, k)),
    "uniform": lambda rng, n, k: rng.random((n, k)),
    "slight mean": lambda rng, n, k: rng.standard_normal((n, k)) + 0.2,
    "after relu": lambda rng, n, k: np.maximum(rng.standard_normal((n, k)), 0),
    "heavy tails": lambda rng, n, k: rng.standard_t(2, (n, k)),
    "wide range": lambda rng, n, k: rng.standard_normal((n, k)) * rng.lognormal(0, 2, (n, k)),
    "outlier channels": lambda rng, n, k: _with_outliers(
        rng.standard_normal((n, k)), rng.integers(k, size=3)
    ),
    "sparse": lambda rng, n, k: rng.standard_normal((n, k)) * (rng.random((n, k)) < 0.1),
    "integers": lambda rng, n, k: rng.integers(-3, 4, (n, k)) * 1.0,
    "constant": lambda rng, n, k: np.full((n, k), rng.random() + 0.1),
    "padding tokens": lambda rng, n, k: _padded(rng.standard_normal((n, k))),
    "periodic": lambda rng, n, k: (np.arange(n * k).reshape(n, k) % 7 - 3) * 0.37,
    "ramp": lambda rng, n, k: np.arange(1.0, n * k + 1).reshape(n, k),
    "waves": lambda rng, n, k: np.sin(np.arange(1, k + 1) * rng.random((n, 1)) / 10),
    "tiny": lambda rng, n, k: rng.standard_normal((n, k)) * 1e-12,
}


def matmul(a, b, *, every=128, splits=1, backwards=False, model="hopper"):
    """float32 `a @ b.T` of two `Quantized`. The tensor core sums `every` products at a time, or
    with None all of a split; a model of None sums in float64."""
    depth = a.shape[1]
    sides = [x.blocks.sizes[-1] for x in (a, b) if x.blocks.sizes[-1] != -1]
    step = min([every or -(-depth // (128 * splits)) * 128, *sides])
    descales = [np.broadcast_to(x.blocks.spread(x.descales()), x.shape) for x in (a, b)]
    total = np.zeros((a.shape[0], b.shape[0]), np.float32)
    for start in range(0, depth, step)[:: -1 if backwards else 1]:
        tiles = range(start, min(start + step, depth), 128)[:: -1 if backwards else 1]
        order = np.concatenate([np.arange(t, min(t + 128, start + step, depth)) for t in tiles])
        if model is None:
            part = a.decoded()[:, order].astype(np.float64) @ b.decoded()[:, order].T
        else:
            formats = a.format, b.format
            part = tensor_core_dot(
                a.codes[:, order], b.codes[:, order], formats=formats, model=model
            )
        total += part.astype(np.float32) * descales[0][:, [start]] * descales[1][:, start]
    return total
