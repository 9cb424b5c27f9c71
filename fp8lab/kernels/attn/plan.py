"""What the forward and backward launches share, and how they are tuned."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ...reference.ops.attention.dropout import threshold
from ...reference.ops.attention.options import LSE_AXES
from .call import Call
from .padding import Tokens, padded_dim
from .scheme import Scheme

# A wider accumulator and its unpromoted part would not fit in registers, so programs share out a
# wider head's output channels.
_MOST_CHANNELS = 128

# Pipeline stages by the bytes in one token's operand: as many as shared memory and speed allow.
_STAGES = {
    "forward": {128: 3, 256: 2, 512: 1},
    "dq": {128: 2, 256: 1, 512: 1},
    "dkdv": {128: 2, 256: 2, 512: 1},
}

# Left unspecialised, so that a new length or window never compiles a new kernel.
SIZES = ["q_count", "k_count", "q_padded", "k_padded", "sequences", "group", "left", "right"]
SIZES += ["dropout_threshold"]


@dataclass(frozen=True)
class Plan:
    """`wide` is the 16-bit dtype of the operands, if they are not FP8. A `dry` plan allocates
    everything and launches nothing, which gives torch.compile the results' shapes."""

    call: Call
    scheme: Scheme
    queries: Tokens
    keys: Tokens
    wide: torch.dtype | None
    dry: bool

    @property
    def widths(self) -> tuple[int, int]:
        """The padded head dims of q and k, and of v and dout."""
        return padded_dim(self.call.shape.dim), padded_dim(self.call.shape.v_dim)

    @property
    def channels(self) -> tuple[int, int]:
        """How many of each one program writes."""
        return min(self.widths[0], _MOST_CHANNELS), min(self.widths[1], _MOST_CHANNELS)

    @property
    def ds_factor(self) -> float:
        """What dS is multiplied by before its cast."""
        return (self.scheme.recipe.ds_includes_scale and self.call.options.softmax_scale) or 1.0

    def tuning(self, kernel: str) -> dict[str, int]:
        """Tiles and launch options, measured on Hopper."""
        scheme, size = self.scheme, max(128, *self.widths) * (2 if self.wide else 1)
        rows, columns = getattr(scheme, f"{kernel}_tile")
        if kernel == "dkdv" and size == 256 and not self.wide:
            rows = 128
        if kernel != "dkdv" and size == 512:
            columns = min(columns, 64)  # or shared memory would not hold one stage
        if kernel == "dkdv" and size > 128 and scheme.p_backward.kind == "strip":
            columns = min(columns, 64)
        stages = _STAGES[kernel][size]
        return {"ROWS": rows, "COLUMNS": columns, "num_warps": rows // 16, "num_stages": stages}

    def view(self, x: torch.Tensor) -> torch.Tensor:
        """As (batch, token, head, dim). Packed sequences all start from the same memory, so their
        batch stride is 0."""
        if self.call.shape.packed:
            return x.as_strided((self.queries.sequences, *x.shape), (0, *x.stride()))
        return x.transpose(1, 2) if self.call.shape.layout == "bhsd" else x

    def row_strides(self, x: torch.Tensor | None) -> tuple[int, int, int]:
        """Those of an LSE or a delta, by batch, token and head."""
        if x is None:
            return 0, 0, 0
        by_axis = dict(zip(LSE_AXES[self.call.options.lse_layout], x.stride(), strict=True))
        return by_axis.get("batch", 0), by_axis.get("seq", by_axis.get("token", 0)), by_axis["head"]

    def arguments(self) -> dict[str, Any]:
        """The arguments that all three kernels take."""
        shape, options, tensors = self.call.shape, self.call.options, self.call.tensors
        slopes = tensors.get("alibi_slopes")
        if slopes is not None:
            slopes = slopes.float().expand(shape.sequences, shape.heads).contiguous()
        return {
            "cu_seqlens_q": self.queries.cu_seqlens,
            "cu_seqlens_k": self.keys.cu_seqlens,
            "q_count": self.queries.count,
            "k_count": self.keys.count,
            "q_padded": self.queries.padded,
            "k_padded": self.keys.padded,
            "sequences": shape.sequences,
            "group": shape.group,
            "softmax_scale": options.softmax_scale,
            "left": None if options.left < 0 else options.left,
            "right": None if options.right < 0 else options.right,
            "softcap": options.softcap or None,
            "slopes": slopes,
            "seed": tensors.get("dropout_seed"),
            "dropout_threshold": threshold(options.dropout_p),
            "boost": 1 / (1 - options.dropout_p),
            "TOP_LEFT": options.causal_align == "top_left",
            "FAST": self.scheme.recipe.fast_accumulator,
            "enable_fp_fusion": False,  # every FMA is spelt out, so bits do not vary by compiler
        }
