"""`kernels.paged_attention`: check the arguments, and call its op."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...reference.numerics.quantized import Quantized
from ...reference.ops.attention.options import LSE_AXES, Options
from ...reference.ops.attention.recipes import Recipe
from ...reference.ops.paged.arguments import paged_options, paged_shape
from ..device import launching_on
from ..offsets import device_offsets
from ..quantized import codes_of, descales_of
from ..registry import custom_op, without_gradient
from .call import Scaled
from .inputs import check_out_dtype, checked_inputs, checked_terms
from .scheme import is_foreign
from .splits import MOST_SPLITS, Casts, Pages, launch_splits

_LARGEST_DIMS = 576, 512  # MLA's


def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    seq_lens: Any,
    *,
    cu_seqlens_q: Any = None,
    cache_layout: str = "nhd",
    v_dim: int | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    lse_base: str | int = "e",
    lse_layout: str | None = None,
    lse_includes_sinks: bool = True,
    empty_lse: float = -math.inf,
    recipe: Recipe | str = "bf16",
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    num_splits: int | None = None,
) -> Any:
    """Attention over a paged KV cache, for decode and for prefill mixed with it. No gradient.

    The arguments are those of `reference.paged_attention`. Each of q and the caches is a float
    tensor, an FP8 tensor or a `Quantized`, with any strides. Codes are widened to 16 bits, and
    nothing is cast to FP8. The output has `out_dtype`, by default that of the float inputs, or
    bf16; with `return_lse` the result is `(out, lse)`. `num_splits` programs share the keys of each
    request, by default as many as fill the GPU.

    Nothing waits for the GPU, so its tables are not checked on the host. A length that the table
    cannot hold, or a page number outside the cache, gives that request NaN and is not followed.
    """
    if recipe is not None and getattr(recipe, "name", recipe) != "bf16":
        raise ValueError(
            f"recipe must be 'bf16', as this kernel casts nothing to FP8, got {recipe!r}"
        )
    given = {"q": q, "k_cache": k_cache} | ({} if v_cache is None else {"v_cache": v_cache})
    inputs, device, dtype = checked_inputs(given)
    if len(inputs) > len(given):
        raise TypeError("q must be one tensor or Quantized, got a pair")
    tables = [
        x if x is None or isinstance(x, Tensor) else torch.tensor(x)
        for x in (block_table, seq_lens, cu_seqlens_q)
    ]
    block_table, seq_lens, cu_seqlens_q = tables
    shape = paged_shape(
        q, k_cache, v_cache, block_table, seq_lens, cu_seqlens_q, cache_layout, v_dim
    )
    options = paged_options(
        shape, causal=causal, softmax_scale=softmax_scale, window=window, softcap=softcap,
        lse_base=lse_base, lse_layout=lse_layout, empty_lse=empty_lse,
        lse_includes_sinks=lse_includes_sinks,
    )  # fmt: skip
    if not options.lse_includes_sinks:
        raise ValueError("lse_includes_sinks must be True: the kernels' LSE includes the sinks")
    if shape.dim > _LARGEST_DIMS[0] or shape.v_dim > _LARGEST_DIMS[1]:
        raise ValueError(
            f"q and v_cache must have head dims of at most {_LARGEST_DIMS}, "
            f"got {shape.dim, shape.v_dim}"
        )
    if num_splits is not None and not (type(num_splits) is int and 0 < num_splits <= MOST_SPLITS):
        raise ValueError(f"num_splits must be None or from 1 to {MOST_SPLITS}, got {num_splits!r}")
    check_out_dtype(out_dtype)
    for name, x in zip(("block_table", "seq_lens", "cu_seqlens_q"), tables, strict=True):
        if x is not None and x.device not in (device, torch.device("cpu")):
            raise ValueError(f"{name} must be on the host or on {device}, got {x.device}")
    pairs = [_scaled(x, name) for name, x in inputs.items()]
    pairs += [Scaled(pairs[1].data[..., : shape.v_dim], pairs[1].descale)] * (v_cache is None)
    if dtype is None:
        dtype = pairs[2].data.dtype if pairs[2].data.itemsize > 1 else torch.bfloat16
    out, lse = without_gradient(
        "paged_attention", _paged_attention, [x.data for x in pairs], [x.descale for x in pairs],
        *tables, checked_terms(shape, device, sinks=sinks)[2], [options.left, options.right],
        [options.softmax_scale, options.softcap, options.empty_lse], options.lse_base,
        options.lse_layout, cache_layout, out_dtype or dtype, num_splits,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def _scaled(x: Any, name: str) -> Scaled:
    """With descales that broadcast to the codes."""
    codes = codes_of(x, name) if isinstance(x, Quantized) else x
    if is_foreign(codes.dtype, codes.device):
        raise ValueError(f"{name} must be in an FP8 format that this GPU has, got {codes.dtype}")
    if not isinstance(x, Quantized):
        return Scaled(x)
    counts = x.blocks.scale_shape or (1,) * codes.ndim
    sizes = (*codes.shape[:-1], 1)
    if x.cu_seqlens or any(n not in (1, size) for n, size in zip(counts, sizes, strict=True)):
        raise ValueError(
            f"{name} must have a descale for the tensor, or for each head, page or token, "
            f"got block={x.block}" + (" with cu_seqlens" if x.cu_seqlens else "")
        )
    return Scaled(codes, descales_of(x, name).reshape(counts))


def _new_results(inputs: Sequence[Tensor], *others: Any) -> tuple[Tensor, Tensor]:
    (q, _, v), (*_, lse_layout, _, dtype, _) = inputs, others
    axes = ("batch", "seq", "head") if q.ndim == 4 else ("token", "head")
    lse_shape = [q.shape[axes.index(axis)] for axis in LSE_AXES[lse_layout]]
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=dtype)
    return out, q.new_empty(lse_shape, dtype=torch.float32)


@custom_op("paged_attention", _new_results)
def _paged_attention(
    inputs: Sequence[Tensor],
    descales: Sequence[Tensor | None],
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None,
    sinks: Tensor | None,
    window: Sequence[int],
    numbers: Sequence[float],
    lse_base: str,
    lse_layout: str,
    cache_layout: str,
    dtype: torch.dtype,
    num_splits: int | None,
) -> tuple[Tensor, Tensor]:
    """`numbers` are the softmax scale, the softcap and the empty LSE."""
    out, lse = _new_results(inputs, lse_layout, cache_layout, dtype, num_splits)
    device, (scale, softcap, empty_lse) = out.device, numbers
    options = Options(
        scale, window[0], window[1], "bottom_right", softcap, 0.0, lse_base, lse_layout, empty_lse
    )
    if cu_seqlens_q is not None and cu_seqlens_q.device.type == "cpu":
        cu_seqlens_q = device_offsets(cu_seqlens_q, len(out), "cu_seqlens_q", device, True)
    table, lengths = (x.to(device, non_blocking=True) for x in (block_table, seq_lens))
    pages = Pages(
        table if table.stride(1) == 1 else table.contiguous(), lengths.contiguous(),
        None if cu_seqlens_q is None else cu_seqlens_q.int().contiguous(),
    )  # fmt: skip

    def by_query(x: Tensor) -> Tensor:
        return x if out.ndim == 4 else x.unsqueeze(1 if cu_seqlens_q is None else 0)

    def by_key(x: Tensor) -> Tensor:
        return x.transpose(1, 2) if cache_layout == "hnd" else x

    q, k, v = (
        Scaled(view(x), None if descale is None else view(descale)[..., 0])
        for view, x, descale in zip((by_query, by_key, by_key), inputs, descales, strict=True)
    )
    rows = lse if lse_layout.endswith("h") else lse.transpose(-1, -2)
    with launching_on(device, "fp8lab.kernels.paged_attention"):
        if out.numel():
            results = by_query(out), by_query(rows)
            launch_splits((q, k, v), results, options, sinks, pages, Casts(), num_splits)
    return out, lse
