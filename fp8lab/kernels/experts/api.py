"""`kernels.moe`: check the arguments, and run the layer's steps as one custom op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...reference.numerics.quantized import Quantized
from ...reference.ops.fused_casts.arguments import as_gating
from ...reference.ops.moe.arguments import check_shapes
from ..device import check_device, check_float_tensor, launching_on
from ..fused_casts.api import swiglu_quantize
from ..launching import planned
from ..matmul.api import is_fast
from ..matmul.launch import multiply
from ..matmul.operands import Operand, read_operand
from ..quantization.api import quantize
from ..quantized import FP8_DTYPES
from ..registry import custom_op, without_gradient
from .routing import sort_by_expert, to_rows, weighted_sum


def moe(
    x: Tensor | Quantized,
    w1: Quantized,
    w2: Quantized,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    interleaved: bool | None = None,
    accumulator: str = "fast",
) -> Tensor:
    """An FP8 mixture of experts, for x (T, H), w1 (E, 2 * I, H) and w2 (E, H, I).

    The arguments are those of `reference.moe`. x and the hidden values are cast to e4m3, with a
    scale for each token and each of the weights' blocks along K. The result has x's dtype, or is
    bf16 if x comes quantized. The same inputs always give the same bits.

    The host never reads `topk_ids`, so a CUDA graph may be replayed with new ones. An id that is no
    expert's is skipped, as -1 is.
    """
    gating = activation, limit, alpha, beta, interleaved
    return _moe(x, w1, w2, topk_weights, topk_ids, gating, accumulator)


@planned
def _moe(x: Any, w1: Any, w2: Any, weights: Any, ids: Any, gating: Any, accumulator: str) -> Tensor:
    if isinstance(x, Quantized) or getattr(x, "dtype", None) in FP8_DTYPES:
        x, descale, block = read_operand(x, "x")
    else:
        check_float_tensor(x, "x")
        descale, block = None, (0, 0)
    first, second = read_operand(w1, "w1"), read_operand(w2, "w2")
    check_float_tensor(weights, "topk_weights", x.device)
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        got = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(f"topk_ids must be a torch tensor of int32 or int64, got {got}")
    for name, tensor in (("w1", first.codes), ("w2", second.codes), ("topk_ids", ids)):
        check_device(tensor, name, x.device)
    check_shapes(x.shape, first.codes.shape, second.codes.shape, weights.shape, ids.shape)
    options = *as_gating(*gating), is_fast(accumulator)
    arguments = x, descale, block, *first, *second, weights, ids, *options
    return without_gradient("moe", lambda *given: (_layer(*given),), *arguments)[0]


def _new_out(x: Tensor, descale: Tensor | None, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=x.dtype if descale is None else torch.bfloat16)


@custom_op("moe", _new_out)
def _layer(
    x: Tensor, x_descale: Tensor | None, x_block: Sequence[int],
    w1: Tensor, w1_descale: Tensor, w1_block: Sequence[int],
    w2: Tensor, w2_descale: Tensor, w2_block: Sequence[int],
    weights: Tensor, ids: Tensor,
    function: str, limit: float, alpha: float, beta: float, interleaved: bool, fast: bool,
) -> Tensor:  # fmt: skip
    """With no `x_descale`, x holds floats. The rows that skipped slots leave over, at the end of
    each sorted matrix, hold garbage that no result depends on."""
    with launching_on(x.device, "fp8lab.kernels.moe"):
        out = _new_out(x, x_descale)
        if not len(x):
            return out
        rows, sizes = sort_by_expert(ids, len(w1))

        def times(a: Operand, *w: Any) -> Tensor:
            return multiply(a, Operand(*w), torch.bfloat16, False, fast, "group_sizes", sizes)[0]

        if x_descale is None:
            tokens = read_operand(quantize(x, "e4m3", block=w1_block[1] or -1), "x")
        else:
            tokens = Operand(x, x_descale, x_block)
        hidden = swiglu_quantize(
            times(to_rows(tokens, rows), w1, w1_descale, w1_block), block=w2_block[1] or -1,
            activation=function, limit=limit, alpha=alpha if function == "silu" else None,
            beta=beta, interleaved=interleaved,
        )  # fmt: skip
        y = times(read_operand(hidden, "hidden"), w2, w2_descale, w2_block)
        weighted_sum(y, rows, weights, out)
        return out
