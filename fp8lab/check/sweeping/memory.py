"""Hand a kernel its inputs with NaN around them, and NaN in every buffer that it allocates."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

import numpy as np

from ...interop.arrays import need_torch
from ...reference.numerics.arrays import Array
from ...reference.numerics.formats import DTYPE_FORMATS
from ...reference.numerics.quantized import Quantized

_MARGIN_ROWS, _ALIGNMENT = 256, 256
_DTYPE_NAMES = {format: name for name, format in DTYPE_FORMATS.items()}


def torch_module() -> Any:
    return need_torch("sweep", '. Or pass device="numpy"')


def default_device() -> str:
    """Under pytest-xdist, the workers take the GPUs in turn."""
    cuda = torch_module().cuda
    if not cuda.is_available():
        return "cpu"
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    return f"cuda:{int(worker.removeprefix('gw')) % cuda.device_count()}" if worker else "cuda"


def placed(x: Any, device: str, dtype: str, strided: bool = False, padding: float = np.nan) -> Any:
    """An argument on the device. float64 arrays take `dtype`, if there is one."""
    if isinstance(x, Quantized):
        code = x.format.nan_code if padding else 0
        codes = _within(x.codes, device, _DTYPE_NAMES[x.format], strided, code)
        return replace(x, codes=codes, descale=placed(np.asarray(x.descale), device, ""))
    if not isinstance(x, np.ndarray):
        return x
    if x.dtype == np.float64 and x.ndim and dtype:
        return _within(x, device, dtype, strided, padding)
    return x.copy() if device == "numpy" else torch_module().tensor(x, device=device)


def _within(x: Array, device: str, dtype: str, strided: bool, fill: Any) -> Any:
    """A view into a larger buffer. A `strided` one skips part of each row, or a head."""
    axis = x.ndim - (2 if x.dtype.kind == "f" and x.ndim > 2 else 1)
    wide = list(x.shape)
    wide[axis] += strided * (1 if axis < x.ndim - 1 else 16 + -wide[axis] % 16)
    margin = -(-_MARGIN_ROWS * int(np.prod(wide[axis:])) // _ALIGNMENT) * _ALIGNMENT
    inside, part = slice(margin, -margin), (*[slice(None)] * axis, slice(x.shape[axis]))
    buffer: Any = np.full(2 * margin + int(np.prod(wide)), fill, x.dtype)
    buffer[inside].reshape(wide)[part] = x
    if device == "numpy":
        buffer = buffer.astype(dtype) if x.dtype.kind == "f" else buffer
    else:
        torch = torch_module()
        buffer, kind = torch.from_numpy(buffer), getattr(torch, dtype)
        buffer = (buffer.to(kind) if x.dtype.kind == "f" else buffer.view(kind)).to(device)
    return buffer[inside].reshape(wide)[part]


@contextmanager
def same_draws(device: str, seed: int) -> Iterator[None]:
    """Inside, torch's generators start from `seed`, so a kernel that rounds stochastically gives
    the same result in each run, and is not taken for one that races. Their state is kept."""
    if device == "numpy":
        yield
        return
    torch = torch_module()
    with torch.random.fork_rng([torch.device(device)] if device.startswith("cuda") else []):
        torch.default_generator.manual_seed(seed)
        if device.startswith("cuda"):
            torch.cuda.manual_seed(seed)
        yield


@contextmanager
def fresh_buffers(fill: float) -> Iterator[None]:
    """Inside, `empty` and its kin give floats that hold `fill`, and bytes of FP8's NaN or 0."""
    from unittest import mock  # only now, as it is slow to import

    def filling(make: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(make)
        def made(*args: Any, **kwargs: Any) -> Any:
            x = make(*args, **kwargs)
            name = str(x.dtype)
            if "float" in name or "uint8" in name:
                value = fill if "float" in name else 255 * bool(fill)
                x.fill(value) if isinstance(x, np.ndarray) else x.detach().fill_(value)
            return x

        return made

    makers: list[tuple[Any, str]] = [(np, "empty"), (np, "empty_like")]
    if torch := sys.modules.get("torch"):
        makers += [(torch, name) for name in ("empty", "empty_like", "empty_strided")]
        makers.append((torch.Tensor, "new_empty"))
    with ExitStack() as stack:
        for owner, name in makers:
            stack.enter_context(mock.patch.object(owner, name, filling(getattr(owner, name))))
        yield
