"""What a call needs on a device: which copies of its inputs, and which kernels."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...reference.numerics.formats import FP32
from ...reference.numerics.rounding import InputCast
from ...reference.ops.attention.options import LSE_AXES
from ...reference.ops.attention.problem import of_keys
from ...reference.ops.attention.recipes import Recipe
from ..device import has_fnuz
from .call import Call
from .padding import PAD, Strided, padded_count, padded_dim
from .scheme import FNUZ_TWINS, TORCH_DTYPES, scheme_of

_FP8_DTYPES = {format.name: dtype for format, dtype in TORCH_DTYPES.items()}
_FNUZ_NAMES = [format.name for format in FNUZ_TWINS]
_SCALED_DS = (("row", "strip"), ("tile", "tile"))  # the kinds for dQ and dK that Hopper has


class Copy(NamedTuple):
    """The padded copy of an input that one matmul reads. An FP8 operand needs its summed axis
    contiguous, so a use such as "k" is (head * padded token, width), and one that is summed over
    tokens, such as "k_for_dq", is (head * width, padded token)."""

    source: str  # the input that it is made from
    cast: InputCast | None  # None if the input has been rounded already
    dtype: torch.dtype
    shape: tuple[int, int]


def saves_out(recipe: Recipe, dtype: torch.dtype) -> bool:
    """Whether the backward's delta needs O in another dtype than the result has."""
    wider = recipe.o_format == FP32 and dtype != torch.float32
    return wider or recipe.cast_of("out") is not None


class Plan:
    """Sizes may be symbolic, as torch.compile makes a plan to learn the results' shapes."""

    def __init__(self, call: Call, device: torch.device, retile: bool = False) -> None:
        self.call, self.device, self.shape, self.options = call, device, call.shape, call.options
        self.recipe, self.scheme = scheme_of(call.recipe, device, retile)
        self.formats = {use: format for use, format in call.formats if use != "out"}
        self.widths = padded_dim(self.shape.dim), padded_dim(self.shape.v_dim)
        self.wide, self.saves_out = self._wide_dtype(), saves_out(self.recipe, call.dtype)
        are_floats = all(self.formats[name] == "float" for name in "qkv")
        self.preconditions = self.recipe.preconditions and are_floats
        # What dS is multiplied by before its cast.
        self.ds_factor = (self.recipe.ds_includes_scale and self.options.softmax_scale) or 1.0

    def _wide_dtype(self) -> torch.dtype | None:
        """The 16-bit dtype in which the dots must run, if any.

        FP8 dots need the device's own formats, and descales that are constant along each sum. bf16
        holds a code times a power of two exactly; fp16 holds one times any descale to 11 bits.
        """
        if self.recipe.operand_format is not None:
            return torch.bfloat16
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

    def hopper_obstacle(self) -> str | None:
        """Why the Hopper kernels cannot take this call, if they cannot."""
        scheme, (width, v_width) = self.scheme, self.widths
        if width != v_width or width not in (64, 128):
            return (
                "the fast kernels need head dims of q and v both from 33 to 64, or from 65 to 128"
            )
        if self.wide and not scheme.block_scaled:
            return "the fast kernels need inputs with one scale for each head, in the GPU's formats"
        unblocked = ("fixed", "mx") if self.wide else ("fixed",)
        kinds = scheme.ds_for_dq.kind, scheme.ds_for_dk.kind
        known = (
            scheme.p_forward.kind in unblocked
            and scheme.p_backward.kind in (unblocked if self.wide else ("fixed", "strip"))
            and (set(kinds) <= set(unblocked) or (kinds in _SCALED_DS and not self.wide))
            and scheme.forward_tile[1] == 128
            and scheme.dq_tile[1] == (64 if kinds[0] == "tile" else 128)
            and scheme.dkdv_tile == (64, scheme.dq_tile[0])
            and (scheme.dq_tile[0] == 64 or kinds[1] == "strip")
        )
        return None if known else f"the fast kernels lack the tiles of recipe {self.recipe.name!r}"

    def view(self, x: torch.Tensor) -> torch.Tensor:
        """As (batch, token, head, dim). Packed sequences all start from the same memory, so their
        batch stride is 0."""
        if self.shape.packed:
            return x.as_strided((self.shape.sequences, *x.shape), (0, *x.stride()))
        return x.transpose(1, 2) if self.shape.layout == "bhsd" else x

    def strided(self, x: torch.Tensor | None) -> Strided:
        if x is None:
            return Strided(None, (0,), None)
        return Strided(x, self.view(x).stride()[: 3 if x.stride(-1) == 1 else 4], x.shape[-1])

    def row_strides(self, x: torch.Tensor | None) -> tuple[int, int, int]:
        """Those of an LSE or a delta, by batch, token and head."""
        if x is None:
            return 0, 0, 0
        by_axis = dict(zip(LSE_AXES[self.options.lse_layout], x.stride(), strict=True))
        return by_axis.get("batch", 0), by_axis.get("seq", by_axis.get("token", 0)), by_axis["head"]
