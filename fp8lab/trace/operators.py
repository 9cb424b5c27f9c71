"""What the tracer needs to know of torch's operators."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

# Their results are copies of their operands' elements, so they round nothing.
_MOVES = frozenset(
    """_to_copy copy clone contiguous cat stack index _unsafe_index index_select gather take
    embedding index_put _index_put_impl index_copy scatter masked_scatter masked_select masked_fill
    where repeat repeat_interleave flip roll tril triu constant_pad_nd slice_scatter select_scatter
    slice_backward select_backward as_strided_scatter abs neg relu threshold_backward clamp
    clamp_min clamp_max max min amax amin aminmax maximum minimum sort topk zero zeros zeros_like
    new_zeros ones ones_like new_ones round floor ceil trunc sign""".split()  # noqa: SIM905
)
# They use only the shape and the dtype of their first argument.
_SHAPED_LIKE = frozenset(
    """empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_empty_strided
    new_zeros new_ones new_full""".split()  # noqa: SIM905
)
_OVERWRITING = frozenset(("copy", "fill", "zero", "index_put", "_index_put_impl", "index_copy"))
# The positions of the two operands of each matmul.
MATMULS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "convolution", "_grouped_mm"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "addbmm"), (1, 2)),
}
# For each operator that a CPU runs with a narrow running sum, the argument that has its dtype.
RUNNING_SUMS = {"native_layer_norm_backward": 1, "embedding_dense_backward": 0}
STEPS = ("round", "floor", "ceil", "trunc", "bucketize", "searchsorted")
# For each operator that orders elements, the position of its axis among its arguments.
ORDERING = {"topk": 2, "sort": 1, "argmax": 1, "argmin": 1}


@dataclass(frozen=True)
class Operator:
    """`name` leaves out the underscore of an in-place variant. `written` and `unread` hold the
    positions and names of arguments. A `view` changes no value, and one that is `foreign` or
    `composite` is made of other operators."""

    name: str
    view: bool
    foreign: bool
    composite: bool
    moves: bool
    written: frozenset[int | str]
    unread: frozenset[int | str]


@cache
def operator_of(op: Any) -> Operator:
    name, arguments = op.overloadpacket.__name__.removesuffix("_"), op._schema.arguments
    written = [(i, x) for i, x in enumerate(arguments) if x.alias_info and x.alias_info.is_write]
    unread = [(i, x) for i, x in written if x.is_out or name in _OVERWRITING]
    unread += [(0, arguments[0])] if name in _SHAPED_LIKE else []
    foreign = op.namespace != "aten"
    reshapes = torch.Tag.inplace_view in op.tags or name in ("_unsafe_view", "set", "resize")
    return Operator(
        name,
        view=not foreign and (op.is_view or reshapes or name == "record_stream"),
        foreign=foreign,
        composite=op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd),
        moves=name in _MOVES,
        written=frozenset(key for i, x in written for key in (i, x.name)),
        unread=frozenset(key for i, x in unread for key in (i, x.name)),
    )


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """`torch._scaled_mm` in other operators, as it takes no float32. Its scales are for the whole
    tensor, for rows and columns, or for blocks."""
    if scale_result is not None or torch.float32 not in (scale_a.dtype, scale_b.dtype):
        raise NotImplementedError("a scaled result, or swizzled scales")
    out = _descaled(a, scale_a) @ _descaled(b, scale_b)
    return (out if bias is None else out + bias.float()).to(out_dtype or a.dtype)


def _descaled(codes: Tensor, scales: Tensor) -> Tensor:
    for axis in range(2 if scales.numel() > 1 else 0):
        length = codes.shape[axis]
        if scales.shape[axis] not in (1, length):
            scales = scales.repeat_interleave(128, axis).narrow(axis, 0, length)
    return codes.float() * scales
