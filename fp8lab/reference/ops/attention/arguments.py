"""Check the arguments of the attention references, and make a `Problem` of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np

from ...cores.models import TensorCore, as_core
from ...numerics.arrays import Array, as_floats, as_offsets, dtype_name, is_cupy, on_host
from ...numerics.quantized import Quantized
from .cudnn import read_descales, with_descales
from .dropout import as_seed
from .operands import Operand, copies_of, quantized, read_input
from .options import (
    LSE_AXES,
    Options,
    attention_options,
    check_given,
    check_score_terms,
    check_slopes,
    padded_shape,
)
from .problem import Key, Problem
from .recipes import Recipe, as_recipe
from .shapes import AttentionShape, attention_shape


def attention_problem(
    tensors: Mapping[str, Any],
    forward: Mapping[str, Any],
    /,
    *,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    layout: str | None = None,
    alibi_slopes: Any = None,
    mask: Any = None,
    bias: Any = None,
    sinks: Any = None,
    dlse: Any = None,
    dropout_seed: Any = None,
    dropout_mask: Any = None,
    recipe: Recipe | str = "generic",
    fp8_params: Mapping[str, Any] | None = None,
    return_amax: bool = False,
    sample_heads: int | None = None,
    like: Any = None,
    core: TensorCore | str | None = None,
    **shared: Any,
) -> Problem:
    """`tensors` has q, k, v and dout. For a backward alone, `forward` has out, lse and delta.

    The `shared` keywords are those of `attention_options`.
    """
    recipe = as_recipe(recipe)
    if core is not None:
        recipe = replace(recipe, accumulator=as_core(core))
    if like is not None and not is_cupy(like):
        raise TypeError(f"like must be a CuPy array or None, got {type(like).__name__}")
    if like is None and is_cupy(tensors["q"]):
        like = tensors["q"][:0].copy()
    descales = read_descales(fp8_params, recipe)
    inputs = {
        use: read_input(copy, name, descales.get(name))
        for name, x in tensors.items()
        if x is not None or name != "dout" or forward
        for use, copy in copies_of(x, name).items()
    }
    if recipe.forward_only and "dout" in inputs:
        raise ValueError(f"dout must be None, as the recipe {recipe.name!r} has no backward pass")
    q, k, v = (inputs[name] for name in "qkv")
    shape = attention_shape(q, k, v, inputs.get("dout"), cu_seqlens_q, cu_seqlens_k, layout)
    options = attention_options(shape, **shared)
    given = {name: _read_given(x, name, descales) for name, x in forward.items() if x is not None}
    if forward:
        check_given(shape, options, given.get("out"), given.get("lse"), given.get("delta"))
    offsets_q = as_offsets(cu_seqlens_q, shape.q_tokens, "cu_seqlens_q") if shape.packed else None
    offsets_k = as_offsets(cu_seqlens_k, shape.k_tokens, "cu_seqlens_k") if shape.packed else None
    longest = (
        int(np.diff(offsets_q or (0, shape.q_tokens)).max()),
        int(np.diff(offsets_k or (0, shape.k_tokens)).max()),
    )
    check_score_terms(shape, mask, bias, sinks)
    of_output = tensors["q" if isinstance(v, Quantized) else "v"]
    half = hasattr(of_output, "dtype") and dtype_name(of_output) == "float16"
    recipe = recipe.for_dtypes(half, quantized(inputs))
    return Problem(
        inputs=inputs,
        given=given,
        shape=shape,
        offsets_q=offsets_q,
        offsets_k=offsets_k,
        options=options,
        slopes=None if alibi_slopes is None else _read_slopes(alibi_slopes, shape),
        dropout=_read_dropout(options.dropout_p, dropout_seed, dropout_mask, shape, longest),
        recipe=with_descales(recipe, descales).for_dim(shape.dim),
        half=half,
        return_amax=bool(return_amax),
        like=like,
        sampled=_sampled_units(sample_heads, shape, offsets_q, offsets_k, return_amax),
        mask=None if mask is None else _covering(np.array(on_host(mask)), "mask", longest),
        bias=None if bias is None else _covering(_read_logits(bias, "bias"), "bias", longest),
        sinks=None if sinks is None else _read_logits(sinks, "sinks"),
        dlse=None if dlse is None else _read_dlse(dlse, shape, options, "dout" in inputs),
    )


def _sampled_units(
    count: Any,
    shape: AttentionShape,
    offsets_q: tuple[int, ...] | None,
    offsets_k: tuple[int, ...] | None,
    return_amax: bool,
) -> tuple[Key, ...] | None:
    """The last unit, where offsets are largest, and others drawn with a fixed seed."""
    if count is None:
        return None
    if not isinstance(count, Integral) or int(count) < 1:
        raise ValueError(f"sample_heads must be a positive integer or None, got {count!r}")
    if return_amax:
        raise ValueError("sample_heads must be None with return_amax, as an amax takes every head")
    sequences = list(range(shape.sequences))
    if offsets_q and offsets_k:
        sequences = np.flatnonzero(np.diff(offsets_q) + np.diff(offsets_k)).tolist()
    units = list(product(sequences, range(shape.kv_heads)))
    if int(count) >= len(units):
        return None
    drawn = np.random.default_rng(0).permutation(len(units) - 1)[: int(count) - 1]
    return tuple(units[at] for at in (*sorted(drawn), -1))


def _read_given(x: Any, name: str, descales: Mapping[str, float]) -> Array | Quantized:
    if name != "lse":
        return read_input(x, name, descales.get(name))
    return np.array(as_floats(x, name))  # anything may stand in a row that sees no key


def _read_logits(x: Any, name: str) -> Array:
    values = np.array(as_floats(x, name))
    wrong = ~(values < np.inf)
    if wrong.any():
        raise ValueError(
            f"{name} must be finite or -inf, got {np.count_nonzero(wrong)} NaN or +inf, "
            f"the first at {tuple(np.argwhere(wrong)[0].tolist())}"
        )
    return values


def _covering(x: Array, name: str, longest: tuple[int, int]) -> Array:
    if any(
        size != 1 and size < n for size, n in zip(padded_shape(x.shape)[2:], longest, strict=True)
    ):
        raise ValueError(
            f"{name} must cover the longest sequence's (queries, keys) = {longest}, got {x.shape}"
        )
    return x


def _read_dlse(dlse: Any, shape: AttentionShape, options: Options, has_dout: bool) -> Array:
    if not has_dout:
        raise ValueError("dlse needs dout, which may be zeros, got dout=None")
    if not options.lse_includes_sinks:
        raise ValueError("dlse needs an LSE that includes the sinks, got lse_includes_sinks=False")
    values, wanted = Operand.of(read_input(dlse, "dlse")).values, LSE_AXES[options.lse_layout]
    if values.shape != shape.of("lse", wanted):
        raise ValueError(
            f"dlse must have the LSE's shape {shape.of('lse', wanted)}, got {values.shape}"
        )
    return values


def _read_slopes(alibi_slopes: Any, shape: AttentionShape) -> Array:
    slopes = as_floats(alibi_slopes, "alibi_slopes", integers=True).astype(np.float64)
    check_slopes(slopes, shape)
    if not np.isfinite(slopes).all():
        raise ValueError(f"alibi_slopes must be finite, got {slopes}")
    return np.broadcast_to(slopes, (shape.sequences, shape.heads))


def _read_dropout(
    p: float, seed: Any, mask: Any, shape: AttentionShape, longest: tuple[int, int]
) -> int | Array | None:
    if not p:
        if mask is not None or seed is not None:
            name = "dropout_seed" if mask is None else "dropout_mask"
            raise ValueError(f"{name} needs a dropout_p above 0, got {p}")
        return None
    if (seed is None) == (mask is None):
        raise ValueError(
            "dropout_p needs either dropout_seed, for fp8lab's kernels, or dropout_mask, "
            f"got {'neither' if seed is None else 'both'}"
        )
    if mask is None:
        return as_seed(seed)
    mask, wanted = np.array(on_host(mask)), (shape.sequences, shape.heads, *longest)
    if mask.dtype != bool:
        raise TypeError(f"dropout_mask must be boolean, True where P is kept, got {mask.dtype}")
    padded = shape.packed and mask.ndim == 4 and min(np.subtract(mask.shape[2:], longest)) >= 0
    if (mask.shape[:2] + longest if padded else mask.shape) != wanted:
        raise ValueError(
            f"dropout_mask must have shape (sequences, heads, queries, keys) = {wanted}, "
            f"got {mask.shape}"
        )
    return mask
