"""Run a pass: choose the family of kernels, and plan its launches once for each shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..device import launching_on
from ..hopper import support
from ..launching import planned
from ..offsets import device_offsets
from . import passes
from .call import Backward, Call, Forward, Tensors, flat, from_flat
from .chunks import chunks_for
from .plan import Plan

# The two families add float32 numbers in other orders, which makes a few roundings fall otherwise.
_TOLERANCE = 0.02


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
    return _run(passes.backward, call, names, *tensors)


def _with_device_offsets(call: Call, tensors: Tensors) -> Tensors:
    device, shape, check = tensors.first.device, call.shape, call.check_seqlens
    return tensors._replace(
        cu_seqlens_q=device_offsets(
            tensors.cu_seqlens_q, shape.q_tokens, "cu_seqlens_q", device, check
        ),
        cu_seqlens_k=device_offsets(
            tensors.cu_seqlens_k, shape.k_tokens, "cu_seqlens_k", device, check
        ),
    )


@planned
def _run(step: Callable[[Plan, Tensors, bool], Any], call: Call, names: str, *given: Tensor) -> Any:
    tensors = from_flat(names, given)
    device = tensors.first.device
    portable_plan, plan = Plan(call, device), Plan(call, device, retile=True)
    with launching_on(device, "fp8lab.kernels.attention"):
        if plan.is_empty or not support.is_supported("attention", device, plan.hopper_obstacle()):
            return step(portable_plan, tensors, False)
        latest: list[Any] = []

        def comparable(hopper: bool) -> dict[str, Any]:
            latest[:] = [step(plan, tensors, hopper)]
            named = latest[0]._asdict().items()
            return {name: x for name, x in named if x is not None and name != "saved"}

        support.checked_at_first_use(
            "attention", device, _variant(step, plan, tensors), lambda: comparable(True),
            lambda: comparable(False), _TOLERANCE,
        )  # fmt: skip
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
        *features,
    )
