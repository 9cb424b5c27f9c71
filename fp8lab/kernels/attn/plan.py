"""What the forward and backward launches share, and how they are tuned."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from ...reference.recipes import FP8LAB
from .cast import padded_dim
from .padding import PAD, Tokens

# Part of the recipe, not tuning: scales and promotions follow these tiles.
QUERY_TILE = tl.constexpr(FP8LAB.query_tile)
KEY_TILE = tl.constexpr(FP8LAB.key_tile)

# A wider accumulator and its unpromoted part would not fit in registers, so programs share out a
# wider head's output channels.
_MOST_CHANNELS = 128

_NARROW = {
    "forward": {"ROWS": 64, "num_warps": 4, "num_stages": 3},
    "dq": {"num_warps": 4, "num_stages": 2},
    "dkdv": {"ROWS": 64, "num_warps": 4, "num_stages": 2},
}
_WIDE = {
    "forward": {"ROWS": 64, "num_warps": 4, "num_stages": 2},
    "dq": {"num_warps": 4, "num_stages": 1},
    "dkdv": {"ROWS": 128, "num_warps": 8, "num_stages": 2},
}

# Left unspecialised, so that a new length never compiles a new kernel.
SIZES = ["q_count", "k_count", "q_padded", "k_padded", "sequences", "group"]


@dataclass(frozen=True)
class Plan:
    queries: Tokens
    keys: Tokens
    heads: int
    kv_heads: int
    dim: int
    softmax_scale: float
    causal_align: str | None  # None if not causal

    @property
    def width(self) -> int:
        return padded_dim(self.dim)

    @property
    def channels(self) -> int:
        """How many output channels one program writes."""
        return min(self.width, _MOST_CHANNELS)

    def tuning(self, kernel: str) -> dict[str, int]:
        """Launch options, measured on Hopper. They do not change the results."""
        return (_WIDE if self.width > _MOST_CHANNELS else _NARROW)[kernel]

    def grid(self, tokens: Tokens, rows: int, heads: int) -> tuple[int, int, int]:
        return tokens.padded // rows, heads, self.width // self.channels

    def arguments(self) -> dict[str, Any]:
        """The arguments that all three kernels take."""
        return {
            "cu_seqlens_q": self.queries.cu_seqlens,
            "cu_seqlens_k": self.keys.cu_seqlens,
            "q_count": self.queries.count,
            "k_count": self.keys.count,
            "q_padded": self.queries.padded,
            "k_padded": self.keys.padded,
            "sequences": self.queries.sequences,
            "group": self.heads // self.kv_heads,
            "softmax_scale": self.softmax_scale,
            "CAUSAL": self.causal_align,
            "DIM": self.dim,
            "WIDTH": self.width,
            "CHANNELS": self.channels,
            "enable_fp_fusion": False,  # every FMA is spelt out, so bits do not vary by compiler
        }


@triton.jit
def diagonal(q_length: tl.tensor, k_length: tl.tensor, CAUSAL: tl.constexpr) -> tl.tensor:
    """Query `m` sees the keys up to `m + diagonal`."""
    if CAUSAL is None:
        offset = k_length + PAD  # past the padding too
    elif CAUSAL == "top_left":
        offset = 0
    else:
        offset = k_length - q_length
    return offset


@triton.jit
def key_bounds(
    first_query: tl.tensor, ROWS: tl.constexpr, k_length: tl.tensor, offset: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a tile of queries: key tiles need no mask from the first bound to the second, and need
    one from there to the third."""
    seen_by_all = tl.maximum(tl.minimum(first_query + offset + 1, k_length), 0)
    return 0, seen_by_all // KEY_TILE * KEY_TILE, tl.minimum(first_query + offset + ROWS, k_length)


@triton.jit
def visible(
    queries: tl.tensor, key: tl.tensor, k_length: tl.tensor, offset: tl.tensor
) -> tl.tensor:
    """The mask of the tile of keys that starts at `key`."""
    last = tl.minimum(queries + offset, k_length - 1) - key
    return tl.arange(0, KEY_TILE)[None, :] <= last[:, None]


@triton.jit
def logit_scale(softmax_scale: tl.tensor, q_descale: tl.tensor, k_descale: tl.tensor) -> tl.tensor:
    """Takes a dot of codes to a base-2 logit."""
    return softmax_scale * 1.4426950408889634 * (q_descale * k_descale)
