"""The faulty kernels that the stored reproducers import. Keep this module's path and its names."""

import numpy as np

from fp8lab import reference


def attention_with_doubled_scale(q, k, v, **options):
    options["softmax_scale"] = 2 * options.get("softmax_scale", q.shape[-1] ** -0.5)
    return reference.attention(q, k, v, **options)["out"].exact.astype(np.float32)


def matmul_without_its_last_row(a, b, **options):
    out = reference.scaled_matmul(a, b, **options)["out"].exact.astype(np.float32)
    out[-1] = 0
    return out


def quantize(x, **options):
    """Correct, until `functools.partial` gives it another rounding than the reference's."""
    return reference.quantize(x, **options)
