"""The product with the bits of a kernel that walks K in order."""

from __future__ import annotations

import numpy as np

from ...cores.models import HOPPER, TensorCore
from ...cores.tensor_core import BlockScales, accumulate
from ...numerics.arrays import Array
from ...numerics.formats import E8M0
from .operands import Operand, step_depth
from .shapes import PROMOTE_EVERY


@np.errstate(all="ignore")
def emulated_product(a: Operand, b: Operand, fast: bool, core: TensorCore = HOPPER) -> Array:
    """float64, as the last descale's product is not rounded yet: a bias joins it in one FMA.

    Descales that do not change along K follow the sum, b's and then a's, or as their float32
    product if b has just one. Otherwise each step's sum is multiplied by the float32 product of
    its two, and added in one FMA, unless the core applies them itself.
    """
    if a.format is None or b.format is None or not a.codes.size:  # no codes, so no tensor core
        return dequantized(a) @ dequantized(b).T
    formats = a.format, b.format
    if not a.block_k and not b.block_k:
        sums = accumulate(a.codes, b.codes, formats, core, None, None if fast else PROMOTE_EVERY)
        if b.shared:
            return sums * (a.descale * b.descale.T).astype(np.float32).astype(np.float64)
        return (sums * b.descale.T.astype(np.float32)) * a.descale
    if core.block_scales and _is_mx(a) and _is_mx(b):
        scales = BlockScales(_descales(a), _descales(b), E8M0)
        return accumulate(a.codes, b.codes, formats, core, scales=scales).astype(np.float64)
    sums = np.zeros_like(a.codes, np.float32, shape=(len(a.codes), len(b.codes)))
    depth = step_depth(a, b)
    for at in range(0, a.codes.shape[1], depth):
        step = slice(at, at + depth)
        part = accumulate(a.codes[:, step], b.codes[:, step], formats, core).astype(np.float64)
        factor = (a.descale_at(at)[:, None] * b.descale_at(at)).astype(np.float32)
        sums = (part * factor + sums).astype(np.float32)
    return sums.astype(np.float64)


def dequantized(x: Operand) -> Array:
    return x.codes * _descales(x)


def _descales(x: Operand) -> Array:
    return np.repeat(x.descale, x.block_k, 1)[:, : x.codes.shape[1]] if x.block_k else x.descale


def _is_mx(x: Operand) -> bool:
    return x.block_k == 32 and bool((np.frexp(x.descale)[0] == 0.5).all())
