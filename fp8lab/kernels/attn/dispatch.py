"""Run a pass: choose the family of kernels, and plan its launches once for each shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...reference.ops.attention.options import padded_shape
from ..device import launching_on, may_wait
from ..hopper import support
from ..launching import planned
from ..offsets import device_offsets, read_offsets
from . import passes
from .call import Backward, Call, Forward, Tensors, flat, from_flat
from .chunks import chunks_for
from .plan import Plan
from .splits import decode, decode_casts

# The two families add float32 numbers in other orders, which makes a few roundings fall otherwise.
_TOLERANCE = 0.02
# The split-KV kernel casts P against other running maxima, so all of those roundings differ.
_DECODE_TOLERANCE = 0.1


def forward(call: Call, names: str, tensors: Sequence[Tensor]) -> Forward:
    if not call.shape.packed:
        return _run(passes.forward, call, names, *tensors)
    moved = _with_device_offsets(call, from_flat(names, tensors))
    names, tensors = flat(moved)
    results = _run(passes.forward, call, names, *tensors)
    return results._replace(cu_seqlens_q=moved.cu_seqlens_q, cu_seqlens_k=moved.cu_seqlens_k)


def backward(call: Call, names: str, tensors: Sequence[Tensor]) -> Backward:
    if call.shape.packed and "saved" not in names:  # or the forward has moved them
        names, tensors = flat(_with_device_offsets(call, from_flat(names, tensors)))
    results = _run(passes.backward, call, names, *tensors)
    if not call.dsinks:
        return results
    sinks = from_flat(names, tensors).sinks
    assert sinks is not None
    return results._replace(dsinks=results.dsinks.sum(1).to(sinks.dtype))


def _with_device_offsets(call: Call, tensors: Tensors) -> Tensors:
    device, shape, check = tensors.first.device, call.shape, call.check_seqlens
    _check_coverage(call, tensors)
    return tensors._replace(
        cu_seqlens_q=device_offsets(
            tensors.cu_seqlens_q, shape.q_tokens, "cu_seqlens_q", device, check
        ),
        cu_seqlens_k=device_offsets(
            tensors.cu_seqlens_k, shape.k_tokens, "cu_seqlens_k", device, check
        ),
    )


def _check_coverage(call: Call, tensors: Tensors) -> None:
    """A mask or a bias must cover the longest sequence, where `device_offsets` reads them too."""
    offsets = tensors.cu_seqlens_q, tensors.cu_seqlens_k
    totals = call.shape.q_tokens, call.shape.k_tokens
    for name, x in (("mask", tensors.mask), ("bias", tensors.bias)):
        if x is None:
            continue
        sides = zip("qk", padded_shape(x.shape)[2:], offsets, totals, strict=True)
        for side, size, cu_seqlens, total in sides:
            assert cu_seqlens is not None
            readable = cu_seqlens.is_cpu or (call.check_seqlens and may_wait(cu_seqlens.device))
            found = read_offsets(cu_seqlens, total, f"cu_seqlens_{side}") if readable else (0, 0)
            longest = max(stop - start for start, stop in pairwise(found))
            if size != 1 and size < longest:
                raise ValueError(
                    f"{name} must cover the longest sequence, which has {longest} tokens in "
                    f"cu_seqlens_{side}, got the shape {tuple(x.shape)}"
                )


@planned
def _run(step: Callable[[Plan, Tensors, bool], Any], call: Call, names: str, *given: Tensor) -> Any:
    tensors = from_flat(names, given)
    device = tensors.first.device
    portable_plan, plan = Plan(call, device), Plan(call, device, retile=True)
    with launching_on(device, "fp8lab.kernels.attention"):
        if step is passes.forward and (casts := decode_casts(portable_plan, tensors)):
            split = partial(decode, portable_plan, tensors, casts)
            variant = decode, casts, *_variant(step, portable_plan, tensors)
            portable = partial(step, portable_plan, tensors, False)
            return _checked(device, variant, split, portable, _DECODE_TOLERANCE)
        obstacle = plan.hopper_obstacle()
        if tensors.bias is not None:
            obstacle = "the fast kernels take no bias or float mask. A boolean mask is faster"
        if plan.is_empty or not support.is_supported("attention", device, obstacle):
            return step(portable_plan, tensors, False)
        hopper, portable = (partial(step, plan, tensors, is_fast) for is_fast in (True, False))
        variant = _variant(step, plan, tensors)
        return _checked(device, variant, hopper, portable, _TOLERANCE)


def _checked(
    device: torch.device,
    variant: tuple[Any, ...],
    fast: Callable[[], Any],
    portable: Callable[[], Any],
    tolerance: float,
) -> Any:
    """The results of `fast`, or those of `portable` if the two disagree at their first use."""
    latest: list[Any] = []

    def by_name(run: Callable[[], Any]) -> dict[str, Any]:
        latest[:] = [run()]
        named = {name: x for name, x in latest[0]._asdict().items() if x is not None}
        named.pop("saved", None)
        if "dsinks" in named:  # the families cut it into other parts
            named["dsinks"] = named["dsinks"].sum(1)
        return named

    runs = partial(by_name, fast), partial(by_name, portable)
    support.checked_at_first_use("attention", device, variant, *runs, tolerance)
    return latest[0]


def _variant(step: Any, plan: Plan, tensors: Tensors) -> tuple[Any, ...]:
    """What decides which kernels are compiled, apart from strides."""
    given = [x is not None for x in tensors[2:]]
    features = bool(plan.options.softcap), bool(chunks_for(plan)), *given, *tensors.params
    call = plan.call
    return (
        step,
        plan.widths,
        call.recipe,
        call.dtype,
        call.formats,
        call.return_amax,
        call.training,
        call.dsinks,
        *features,
    )
