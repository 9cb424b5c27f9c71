"""`kernels.scaled_matmul` and `kernels.grouped_matmul`: check the arguments, and call the ops."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch

from ...reference.numerics.arrays import check_choice
from ...reference.numerics.formats import Format, as_format
from ...reference.numerics.quantized import Quantized
from ...reference.ops.matmul.shapes import (
    ACCUMULATORS,
    PADDINGS,
    check_dense,
    check_epilogue,
    check_grouped,
    grouping,
)
from ..device import check_device, check_float_tensor
from ..launching import planned
from ..quantized import OCP_DTYPES
from ..registry import without_gradient
from .launch import matmul
from .lists import matmul_lists
from .operands import Operand, read_operand

_OUT_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32} | OCP_DTYPES

Input = Quantized | torch.Tensor


def scaled_matmul(
    a: Input,
    b: Input,
    *,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    out_format: Format | str | None = None,
    out_scale: torch.Tensor | float | None = None,
    accumulator: str = "promoted",
    return_amax: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`activation(a @ b.T + bias) * out_scale` in one kernel, for a (M, K) and b (N, K).

    The arguments are those of `reference.scaled_matmul`. a and b are e4m3 or e5m2: `Quantized`, or
    FP8 tensors. `out_format` is bf16 unless given, and an FP8 output saturates. With `return_amax`
    the result is `(out, amax)`; the amax is float32, and taken before `out_scale`.
    """
    return _scaled_matmul(a, b, bias, activation, out_format, out_scale, accumulator, return_amax)


@planned
def _scaled_matmul(
    a: Input, b: Input, bias: Any, activation: str | None, out_format: Any, out_scale: Any,
    accumulator: str, return_amax: bool,
) -> Any:  # fmt: skip
    left, right = read_operand(a, "a"), read_operand(b, "b")
    device = left.codes.device
    check_dense(left.codes.shape, right.codes.shape)
    check_device(right.codes, "b", device)
    if isinstance(out_scale, Real):
        out_scale = torch.full((), float(out_scale), dtype=torch.float32, device=device)
    bias_shape, scale_shape = _shape(bias, "bias", device), _shape(out_scale, "out_scale", device)
    check_epilogue(right.codes.shape[0], bias_shape, activation, scale_shape)
    out, amax = without_gradient(
        "scaled_matmul", matmul,
        *left, *right, _dtype(out_format), bool(return_amax), is_fast(accumulator),
        "dense", None, False, bias, activation, out_scale,
    )  # fmt: skip
    return (out, amax) if return_amax else out


def grouped_matmul(
    a: Input | Sequence[Input],
    b: Input | Sequence[Input],
    *,
    group_sizes: Any = None,
    valid_rows: Any = None,
    group_ids: Any = None,
    padding: str = "ignore",
    accumulator: str = "promoted",
    out_format: Format | str | None = None,
    return_amax: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor] | list[torch.Tensor]:
    """Each group's rows of a times its own `b[g].T`, in one launch. Lists give a list.

    The arguments are those of `reference.grouped_matmul`. Sizes and ids on the host are checked.
    Those on the GPU are never read by the host, so a CUDA graph may be replayed with new ones:
    sizes are clamped to the rows that there are, and an id of no group pads. Rows of padding are
    left unwritten, or are zeros with `padding="zero"`.
    """
    form, index = grouping(a, b, group_sizes, valid_rows, group_ids)
    if isinstance(index, (list, tuple)):  # or each new list of values would get a plan
        index = torch.as_tensor(index, device="cpu")
    return _grouped_matmul(a, b, form, index, padding, accumulator, out_format, return_amax)


@planned
def _grouped_matmul(
    a: Any, b: Any, form: str, index: Any, padding: str, accumulator: str, out_format: Any,
    return_amax: bool,
) -> Any:  # fmt: skip
    check_choice(padding, PADDINGS, "padding")
    dtype, fast = _dtype(out_format), is_fast(accumulator)
    if form == "lists":
        if return_amax:
            raise ValueError("return_amax must be False when a and b are lists")
        lefts = [read_operand(x, f"a[{g}]") for g, x in enumerate(a)]
        rights = [read_operand(x, f"b[{g}]") for g, x in enumerate(b)]
        return multiply_lists(lefts, rights, dtype, fast, ("a", "b"))
    left, right = read_operand(a, "a"), read_operand(b, "b")
    out, amax = multiply_groups(
        left,
        right,
        index,
        form,
        ("a", "b", form),
        dtype,
        fast,
        padding == "zero",
        bool(return_amax),
    )
    return (out, amax) if return_amax else out


def multiply_groups(
    a: Operand, b: Operand, index: Any, form: str, names: Sequence[str],
    dtype: torch.dtype, fast: bool, zero_padding: bool, return_amax: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    """`names` are those of a, b and `index`, the sizes or ids, for the errors."""
    device = a.codes.device
    if not isinstance(index, torch.Tensor):
        index = torch.as_tensor(index, device="cpu")
    check_grouped(a.codes.shape, b.codes.shape, index.shape, form, names)
    check_device(b.codes, names[1], device)
    if index.device.type != "cpu" and index.device != device:
        raise ValueError(f"{names[2]} must be on the host or on {device}, got {index.device}")
    if index.dtype not in (torch.int32, torch.int64) and index.numel():
        raise TypeError(f"{names[2]} must hold int32 or int64 integers, got {index.dtype}")
    options = (dtype, return_amax, fast, form, index, zero_padding, None, None, None)
    return without_gradient("grouped_matmul", matmul, *a, *b, *options)


def multiply_lists(
    a: Sequence[Operand], b: Sequence[Operand], dtype: torch.dtype, fast: bool, names: Sequence[str]
) -> list[torch.Tensor]:
    for g in range(len(a)):
        check_dense(a[g].codes.shape, b[g].codes.shape, [f"{name}[{g}]" for name in names])
    arguments: list[Any] = []
    for name, operands in ((names[0], a), (names[1], b)):
        for g, x in enumerate(operands):
            check_device(x.codes, f"{name}[{g}]", a[0].codes.device)
            if _kind(x) != _kind(operands[0]):
                raise ValueError(
                    f"{name}[{g}] must have the format, the descale's dtype and the block of "
                    f"{name}[0], {_kind(operands[0])}, got {_kind(x)}"
                )
        arguments += [[x.codes for x in operands], [x.descale for x in operands], operands[0].block]
    return list(without_gradient("grouped_matmul", matmul_lists, *arguments, dtype, fast))


def _shape(x: Any, name: str, device: torch.device) -> Sequence[int] | None:
    """That of an optional tensor of floats, which is checked."""
    if x is not None:
        check_float_tensor(x, name, device)
    return None if x is None else x.shape


def _kind(x: Operand) -> tuple[Any, ...]:
    return x.codes.dtype, x.descale.dtype, (x.block[0] or -1, x.block[1] or -1)


def is_fast(accumulator: str) -> bool:
    check_choice(accumulator, ACCUMULATORS, "accumulator")
    return accumulator == "fast"


def _dtype(out_format: Format | str | None) -> torch.dtype:
    name = "bf16" if out_format is None else as_format(out_format, "out_format").name
    check_choice(name, tuple(_OUT_DTYPES), "out_format")
    return _OUT_DTYPES[name]
