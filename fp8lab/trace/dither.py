"""Inject random roundings, so that repeated runs sample the error that a kernel may have."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..reference.cores.models import HOPPER, TensorCore
from ..reference.numerics.formats import Format

# float32 has 23 bits of mantissa. Rounding to fewer also covers the few units in the last place
# that a GPU's exp or division loses, and the error of sums of up to _SHORT_SUM terms.
FLOAT32_BITS, _SHORT_SUM = 18, 512


@dataclass(frozen=True)
class Level:
    """The roundings that a kernel is allowed beside float32's.

    half: any value that depends on the inputs may be rounded to this format of 16 bits or more.
    fp8: so may the operands of matmuls to this one, and a tensor core may sum their products.
    at_ends: the inputs and the results may be rounded to `fp8` too.
    casts: whether the function's own casts round.
    core: the tensor core that sums FP8 products.
    """

    half: Format | None = None
    fp8: Format | None = None
    at_ends: bool = False
    casts: bool = False
    core: TensorCore = HOPPER

    @property
    def narrowest(self) -> Format | None:
        return self.fp8 or self.half


def to_bits(x: Tensor, bits: int, scale: float = 1.0) -> Tensor:
    """`x * scale` rounded to the nearest value with this many bits of mantissa, over `scale`.

    The range is not limited. This is Veltkamp's splitting.
    """
    own = 52 if x.dtype == torch.float64 else 23
    scaled = x * scale
    split = scaled * (2.0 ** (own - bits) + 1)
    rounded = split.sub_(split - scaled).div_(scale)
    return rounded if rounded.sum().isfinite() else torch.where(rounded.isfinite(), rounded, x)


def fits(x: Tensor, bits: int) -> bool:
    """Whether all values have no more than this many bits of mantissa."""
    head = x.flatten()[:64] if x.is_contiguous() else x[(0,) * (x.ndim - 1)]  # settles most
    return all(torch.equal(to_bits(part, bits), part) for part in (head, x))


class Dither:
    """One sample's roundings. Each is at a random scale between 1 and 2, which moves the grid but
    lets equal values err alike, as they really do."""

    def __init__(self, level: Level, sample: int) -> None:
        self.level, self._sign = level, -1 if sample % 2 else 1
        self._rng = np.random.default_rng(sample)
        self._scale_of_codes = self._scale()

    def _scale(self) -> float:
        return float(2 ** self._rng.random())

    def rounded(self, x: Tensor, format: Format) -> Tensor:
        """Values that the format holds already are left as they are."""
        bits = format.mantissa_bits
        return x if not x.numel() or fits(x, bits) else to_bits(x, bits, self._scale())

    def result(self, x: Tensor, from_inputs: bool, own: Format | None, terms: int = 1) -> Tensor:
        """The result of arithmetic that sums this many `terms`. `own` is its narrow format."""
        formats = [self.level.half] if from_inputs else []
        formats += [own] if self.level.casts and own and own.bits > 8 else []
        if known := [format for format in formats if format]:
            return self.rounded(x, min(known, key=lambda format: format.mantissa_bits))
        bits = FLOAT32_BITS - round(math.log2(max(terms / _SHORT_SUM, 1)) / 2)
        moved = to_bits(x, bits, self._scale())
        return moved if from_inputs else torch.where(x == x.round(), x, moved)  # such as indices

    def codes(self, x: Tensor, format: Format) -> Tensor:
        """FP8 values are rounded as they are read, always alike, and not as they are made. So
        those that the function returns stay as they were before their cast."""
        if not self.level.casts or not x.numel() or fits(x, format.mantissa_bits):
            return x
        return to_bits(x, format.mantissa_bits, self._scale_of_codes)

    def operand(self, x: Tensor, coded: bool, terms: int) -> Tensor:
        """An operand of a matmul."""
        if self.level.fp8 and not coded:
            return self._with_one_scale(x, self.level.fp8)
        return (
            self.rounded(x, self.level.half)
            if self.level.half
            else self.result(x, True, None, terms)
        )

    def _with_one_scale(self, x: Tensor, format: Format) -> Tensor:
        """As by a cast whose one scale leaves up to half of the range unused, so that values far
        below the largest lose more bits, or are flushed."""
        if (rounded := self.rounded(x, format)) is x:
            return x
        descale = x.abs().nan_to_num(0, 0, 0).max() / format.max * self._scale()
        step = descale * format.smallest_step
        small = x.abs() < descale * 2.0**format.min_exponent
        return torch.where(small, (x / step).round() * step, rounded)

    def accumulated(self, sums: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """`sums = a @ b` with the error of FP8 products that stay in a tensor core to the end.

        It cuts each product, and each step's sum, toward zero at the last bit of the sum so far.
        So the loss follows the excess of products of one sign. Kernels that add the sums to
        float32 on the way lose less, so each sample takes a random part of it.
        """
        depth = a.shape[-1]
        spread = a.norm(dim=-1, keepdim=True) * b.norm(dim=-2, keepdim=True) / depth**0.5
        unit = (sums**2 / 3 + spread**2 / 2).sqrt() * self.level.core.unit
        outward = sums / (sums.abs() + spread).clamp_min(torch.finfo(sums.dtype).tiny)
        excess = a.sign() @ b.sign() + outward * depth / self.level.core.products
        drift = excess * float(self._rng.random()) / 4
        error = unit * (self._gaussian(sums) * (depth / 6) ** 0.5 - drift)
        return sums + error.nan_to_num(0, 0, 0)

    def softmax_gradient(self, ds: Tensor, dp: Tensor, p: Tensor, axis: int) -> Tensor:
        """`ds = p * (dp - delta)` with the error of flash attention's delta.

        Autograd takes delta as the sum of `p * dp`, so each row of `ds` sums to zero. Kernels take
        it as `dout . out`, from the rounded output. Its terms are not at hand here, but over many
        rows their squares sum to as much as the square of delta does, and a row with few keys has
        terms as large as those of `dp`.
        """
        bits = self.level.narrowest.mantissa_bits if self.level.narrowest else FLOAT32_BITS
        delta, squares = (p * dp).sum(axis, keepdim=True), (dp**2).mean(axis, keepdim=True)
        usual = torch.maximum((delta**2 / squares).nanmean(), (p**2).sum(axis, keepdim=True))
        deviation = torch.maximum(delta**2, usual * squares).sqrt() * 2.0**-bits / 12**0.5
        return ds + (p * deviation * self._gaussian(delta)).nan_to_num(0, 0, 0)

    def _gaussian(self, like: Tensor) -> Tensor:
        generator = torch.Generator(like.device).manual_seed(int(self._rng.integers(1 << 62)))
        return torch.randn(like.shape, generator=generator, device=like.device)

    def off_ties(self, x: Tensor, ordering: int | None = None) -> Tensor:
        """`x`, moved so that ties fall one way in even samples and the other way in odd ones: ties
        between two integers, or with an axis for `ordering`, between equal elements."""
        shift: Tensor | float = self._sign * 2.0**-FLOAT32_BITS
        if ordering is not None and x.ndim:
            ramp = torch.linspace(0, 16, x.shape[ordering], dtype=x.dtype, device=x.device)
            shift = shift * ramp.reshape(-1, *[1] * (x.ndim - 1 - ordering % x.ndim))
        sizes = x.abs() if ordering is None else x.abs().clamp_min(1e-30)  # zeros can tie too
        return x + (sizes * shift).nan_to_num(0, 0, 0)
