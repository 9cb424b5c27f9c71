"""Reductions, scans and maps, which apply a jitted function of scalars to whole tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from ..reference.numerics.arrays import Array
from .errors import SimulationError, kernel_line
from .plans import with_handle
from .values import Divergence, narrow_format

# Triton's own combining functions that numpy has. Narrow floats are rounded at each step instead.
_IN_NUMPY: dict[Any, Any] = {
    tl.standard._sum_combine.fn: np.add,
    tl.standard._prod_combine.fn: np.multiply,
    tl.standard._xor_combine.fn: np.bitwise_xor,
    tl.standard._or_combine.fn: np.bitwise_or,
    tl.standard._elementwise_max.fn: np.fmax,
    tl.standard._elementwise_min.fn: np.fmin,
}


def reduce(language: Any, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False) -> Any:
    """Neighbours are combined, then neighbouring pairs, and so on."""
    tensors, axis = _checked(input, language.unwrap(axis))
    arrays = [x.handle.data for x in tensors]
    shape = [1 if axis in (None, i) else n for i, n in enumerate(arrays[0].shape)]
    if axis is None:
        arrays = [x.ravel() for x in arrays]
    if ufunc := _ufunc(language, combine_fn, tensors):
        arrays = [ufunc.reduce(arrays[0], axis or 0, arrays[0].dtype, keepdims=True)]
    else:
        arrays = [np.moveaxis(x, axis or 0, 0) for x in arrays]
        while len(arrays[0]) > 1:
            halves = [x[::2] for x in arrays] + [x[1::2] for x in arrays]
            arrays = _combined(language, combine_fn, halves, tensors)
    if not keep_dims:
        shape = [] if axis is None else shape[:axis] + shape[axis + 1 :]
    results = [_tensor(x, like.dtype, shape) for x, like in zip(arrays, tensors, strict=True)]
    return results[0] if type(input) is tl.tensor else tuple(results)


def reduce_with_indices(
    language: Any, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False
) -> Any:
    _, axis = _checked(input, language.unwrap(axis))
    if axis is None:
        raise SimulationError(f"{kernel_line()}: a reduction with indices needs an axis")
    shape = input.handle.data.shape
    indices = _tensor(np.indices(shape, np.int32)[axis], tl.int32, shape)
    return reduce(language, (input, indices), axis, combine_fn, keep_dims)


def scan(language: Any, input: Any, axis: Any, combine_fn: Any, reverse: Any = False) -> Any:
    tensors, axis = _checked(input, language.unwrap(axis))
    order = slice(None, None, -1 if reverse else 1)
    arrays = [np.moveaxis(x.handle.data, axis or 0, 0)[order] for x in tensors]
    if ufunc := _ufunc(language, combine_fn, tensors):
        arrays = [ufunc.accumulate(arrays[0], 0, arrays[0].dtype)]
    else:
        for gap in 2 ** np.arange(len(arrays[0]).bit_length() - 1):
            pairs = [x[:-gap] for x in arrays] + [x[gap:] for x in arrays]
            sums = _combined(language, combine_fn, pairs, tensors)
            arrays = [np.concatenate([x[:gap], y]) for x, y in zip(arrays, sums, strict=True)]
    results = [
        with_handle(like, TensorHandle(np.moveaxis(x[order], 0, axis or 0), like.dtype))
        for x, like in zip(arrays, tensors, strict=True)
    ]
    return results[0] if type(input) is tl.tensor else tuple(results)


def map_elementwise(language: Any, scalar_fn: Any, *args: Any, pack: Any = 1) -> Any:
    pack, arrays = language.unwrap(pack), np.broadcast_arrays(*(x.handle.data for x in args))
    shape = arrays[0].shape if any(x.type.is_block() for x in args) else ()
    operands = [
        TensorHandle(lane, x.dtype)
        for x, array in zip(args, arrays, strict=True)
        for lane in array.reshape(-1, pack).T
    ]
    lanes = _applied(language, scalar_fn, operands)
    results = [
        _tensor(np.stack([x.data for x in lanes[at : at + pack]], 1), lanes[at].dtype, shape)
        for at in range(0, len(lanes), pack)
    ]
    return results[0] if len(lanes) == 1 else tuple(results)


def _checked(input: Any, axis: int | None) -> tuple[list[Any], int | None]:
    tensors = [input] if type(input) is tl.tensor else list(input)
    rank = len(tensors[0].shape)
    if axis is not None and not -rank <= axis < rank:
        raise SimulationError(f"{kernel_line()}: axis must be within rank {rank}, got {axis}")
    if len({x.handle.data.shape for x in tensors}) > 1:
        raise SimulationError(f"{kernel_line()}: tensors that are combined must have one shape")
    return tensors, None if axis is None else axis % rank


def _ufunc(language: Any, combine_fn: Any, tensors: Sequence[Any]) -> Any:
    dtype = tensors[0].dtype
    if narrow_format(dtype) or dtype.is_bool():
        return None
    return _IN_NUMPY.get(language.unwrap(combine_fn).fn)


def _combined(language: Any, combine_fn: Any, arrays: list[Array], like: list[Any]) -> list[Array]:
    dtypes = [x.dtype for x in like]
    results = _applied(language, combine_fn, list(map(TensorHandle, arrays, dtypes * 2)))
    if [x.dtype for x in results] != dtypes:
        raise SimulationError(
            f"{kernel_line()}: combine_fn must return its operands' types {dtypes}, "
            f"got {[x.dtype for x in results]}"
        )
    return [x.data for x in results]


def _applied(language: Any, function: Any, operands: list[Any]) -> list[Any]:
    """The function takes whole arrays for its scalars, unless they branch in different ways."""

    def call(handles: list[Any]) -> list[Any]:
        scalars = [with_handle(_like(x.dtype, ()), x) for x in handles]
        results = language.assigned(language.call(function, *scalars))
        return [x.handle for x in ([results] if type(results) is tl.tensor else results)]

    shape = operands[0].data.shape
    try:
        return [TensorHandle(np.broadcast_to(x.data, shape), x.dtype) for x in call(operands)]
    except Divergence:
        each = [
            call([TensorHandle(x.data[index].reshape(1), x.dtype) for x in operands])
            for index in np.ndindex(shape)
        ]
        return [
            TensorHandle(np.reshape([x.data for x in parts], shape), parts[0].dtype)
            for parts in zip(*each, strict=True)
        ]


def _tensor(data: Array, dtype: Any, shape: Sequence[int]) -> Any:
    return with_handle(_like(dtype, tuple(shape)), TensorHandle(data.reshape(shape or 1), dtype))


@cache
def _like(dtype: Any, shape: tuple[int, ...]) -> Any:
    return tl.tensor(None, tl.block_type(dtype, list(shape)) if shape else dtype)
