"""The shapes, and random data for them."""

from itertools import accumulate
from typing import NamedTuple

import torch


class Case(NamedTuple):
    """Sequences of unequal lengths are packed."""

    lengths: tuple[int, ...]
    heads: int
    kv_heads: int
    dim: int
    causal: bool = False

    @property
    def packed(self):
        return len(set(self.lengths)) > 1

    @property
    def operations(self):
        """Those of the forward. The backward counts 2.5 times as many."""
        pairs = sum(length**2 for length in self.lengths) / (2 if self.causal else 1)
        return 4 * self.heads * self.dim * pairs

    def offsets(self):
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device="cuda")

    def tensors(self):
        """q, k, v and dout, in bf16."""
        tokens = [sum(self.lengths)] if self.packed else [len(self.lengths), self.lengths[0]]
        return [
            torch.randn(*tokens, heads, self.dim, device="cuda", dtype=torch.bfloat16)
            for heads in (self.heads, self.kv_heads, self.kv_heads, self.heads)
        ]


# Causal, and timed by the host's clock.
FROM_PYTHON = [
    Case((length,) * batch, 16, 16, 128, causal=True)
    for batch, length in ((1, 4096), (4, 1024), (8, 2048), (2, 8192))
]
SHAPES = {
    "8k": Case((8192,) * 2, 16, 16, 128),
    "2k": Case((2048,) * 8, 16, 16, 128),
    "16k": Case((16384,), 16, 16, 128),
    "gqa": Case((8192,), 32, 8, 128),
    "packed": Case((8192, 411, 2900, 6007, 96, 1536, 4750, 1023, 7100, 753), 16, 16, 128),
    "dim64": Case((8192,) * 2, 32, 32, 64),
}
