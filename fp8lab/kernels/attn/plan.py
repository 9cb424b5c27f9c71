"""What a call needs on a device: which copies of its inputs, and which kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ...reference.numerics.formats import FP32
from ...reference.numerics.rounding import InputCast
from ...reference.ops.attention.options import LSE_AXES
from ...reference.ops.attention.problem import of_keys
from ...reference.ops.attention.recipes import FP8LAB, FP8LAB_128
from ..device import has_fnuz
from ..hopper import support
from .call import Call, Tensors
from .padding import PAD, Strided, padded_count, padded_dim
from .scheme import FNUZ_TWINS, TORCH_DTYPES, scheme_of

_FP8_DTYPES = {format.name: dtype for format, dtype in TORCH_DTYPES.items()}
_FNUZ_NAMES = [format.name for format in FNUZ_TWINS]


class Copy(NamedTuple):
    """The padded copy of an input that one matmul reads. An FP8 operand needs its summed axis
    contiguous, so a use such as "k" is (head * padded token, width), and one that is summed over
    tokens, such as "k_for_dq", is (head * width, padded token)."""

    source: str  # the input that it is made from
    cast: InputCast | None  # None if the input has been rounded already
    dtype: torch.dtype
    shape: tuple[int, int]


class Plan:
    """Sizes may be symbolic, as torch.compile makes a plan to learn the results' shapes."""

    def __init__(self, call: Call, device: torch.device) -> None:
        self.call, self.device, self.shape, self.options = call, device, call.shape, call.options
        self.recipe, self.scheme = scheme_of(call.recipe, device)
        self.formats = {use: format for use, format in call.formats if use != "out"}
        self.widths = padded_dim(self.shape.dim), padded_dim(self.shape.v_dim)
        self.wide = self._wide_dtype()
        # What dS is multiplied by before its cast.
        self.ds_factor = (self.recipe.ds_includes_scale and self.options.softmax_scale) or 1.0

    def _wide_dtype(self) -> torch.dtype | None:
        """The 16-bit dtype in which the dots must run, if any.

        FP8 dots need the device's own formats, and descales that are constant along each sum. bf16
        holds a code times a power of two exactly; fp16 holds one times any descale to 11 bits.
        """
        for use, format in self.formats.items():
            if format == "blocks" and self.scheme.block_scaled:
                raise ValueError(
                    f"{use} must have E8M0 scales, or one scale for each head, under an MX recipe"
                )
        formats = set(self.formats.values())
        if "blocks" in formats:
            return torch.float16
        fnuz = has_fnuz(self.device)
        foreign = any((name in _FNUZ_NAMES) != fnuz for name in formats & _FP8_DTYPES.keys())
        return torch.bfloat16 if self.scheme.block_scaled or "e8m0" in formats or foreign else None

    @property
    def is_empty(self) -> bool:
        return self.shape.sequences == 0 or self.shape.q_tokens == 0 or self.shape.k_tokens == 0

    @property
    def saves_out(self) -> bool:
        """Whether the backward's delta needs O in another dtype than the result has."""
        wider = self.recipe.o_format == FP32 and self.call.dtype != torch.float32
        return wider or self.recipe.cast_of("out") is not None

    def tokens(self, use: str) -> int:
        return self.shape.k_tokens if of_keys(use) else self.shape.q_tokens

    def heads(self, use: str) -> int:
        return self.shape.kv_heads if of_keys(use) else self.shape.heads

    def padded(self, use: str, pad: int = PAD.value) -> int:
        return padded_count(self.tokens(use), self.shape.sequences, self.shape.packed, pad)

    def copy(self, use: str) -> Copy:
        name = use.partition("_for_")[0]
        source = use if use in self.formats else name
        cast = self.recipe.cast_of(use) if self.formats[source] == "float" else None
        dtype = self.wide or _FP8_DTYPES[cast.element.name if cast else self.formats[source]]
        heads, padded, width = self.heads(use), self.padded(use), self.widths[name in ("v", "dout")]
        shape = (heads * padded, width) if use == name else (heads * width, padded)
        return Copy(source, cast, dtype, shape)

    def suits_hopper(self, tensors: Tensors) -> bool:
        """fp8lab's own recipes on e4m3, with any mask or packing, but no other feature."""
        return (
            self.recipe in (FP8LAB, FP8LAB_128)
            and self.widths in ((64, 64), (128, 128))
            and {format for _, format in self.call.formats} <= {"float", "e4m3"}
            and not (self.options.softcap or self.options.dropout_p or self.call.return_amax)
            and tensors.alibi_slopes is None
            and tensors.delta is None
            and ("out", "e4m3") not in self.call.formats
            and support.is_supported("attention", self.device)
        )

    def view(self, x: torch.Tensor) -> torch.Tensor:
        """As (batch, token, head, dim). Packed sequences all start from the same memory, so their
        batch stride is 0."""
        if self.shape.packed:
            return x.as_strided((self.shape.sequences, *x.shape), (0, *x.stride()))
        return x.transpose(1, 2) if self.shape.layout == "bhsd" else x

    def strided(self, x: torch.Tensor | None) -> Any:
        return None if x is None else Strided(x, self.view(x).stride(), x.shape[-1])

    def row_strides(self, x: torch.Tensor | None) -> tuple[int, int, int]:
        """Those of an LSE or a delta, by batch, token and head."""
        if x is None:
            return 0, 0, 0
        by_axis = dict(zip(LSE_AXES[self.options.lse_layout], x.stride(), strict=True))
        return by_axis.get("batch", 0), by_axis.get("seq", by_axis.get("token", 0)), by_axis["head"]
