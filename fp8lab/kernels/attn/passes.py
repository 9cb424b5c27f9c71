"""The forward and the backward pass: allocate, cast, launch, and cast the results."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...reference.ops.attention.options import LSE_AXES
from ..offsets import device_offsets
from .arguments import DkdvArguments, DqArguments, ForwardArguments
from .call import Backward, Forward, Scaled, Tensors
from .cast import make_copies
from .launch import Launcher, in_place
from .padding import Strided
from .plan import Plan
from .results import finish, given_scales, scales_for
from .scheme import TORCH_DTYPES
from .stats import TILE_STATS
from .workspace import Parts, carved, new_workspace

_SAVED_USES = ("q", "k", "v", "q_for_dk", "k_for_dq")
_GRADIENTS = ("dq", "dk", "dv")


def new_forward(plan: Plan, tensors: Tensors) -> Forward:
    call, like = plan.call, tensors.first
    if call.training and plan.recipe.forward_only:
        raise ValueError(
            f"recipe {plan.recipe.name!r} has no backward pass, and q, k or v requires a gradient"
        )
    lse_shape = plan.shape.of("lse", LSE_AXES[plan.options.lse_layout])
    cu_seqlens_q, cu_seqlens_k = (
        like.new_empty(x.shape, dtype=torch.int32) if x is not None and call.training else None
        for x in (tensors.cu_seqlens_q, tensors.cu_seqlens_k)
    )
    lse, amaxes = like.new_empty(lse_shape, dtype=torch.float32), _new_amaxes(plan, like, 2)
    saved = new_workspace(_saved_parts(plan, plan.saves_out), like) if call.training else None
    out, descale = _new_result(plan, like, "out")
    return Forward(out, descale, lse, amaxes[0], amaxes[1], saved, cu_seqlens_q, cu_seqlens_k)


def forward(plan: Plan, tensors: Tensors) -> Forward:
    results = new_forward(plan, tensors)
    saved = (
        {} if results.saved is None else carved(_saved_parts(plan, plan.saves_out), results.saved)
    )
    keeps_float32 = "out" in saved and saved["out"].dtype == torch.float32
    out = saved["out"] if keeps_float32 else _target(plan, "out", results.out)
    if plan.is_empty:
        out.zero_()
        results.lse.fill_(plan.options.empty_lse)
    else:
        hopper = plan.suits_hopper(tensors)
        operands = in_place(plan, tensors, "qk") if hopper and not saved else {}
        uses = [use for use in ("q", "k", "v_for_out") if use not in operands]
        operands |= make_copies(plan, tensors, uses, _saved_copies(saved))
        p_scales = given_scales(tensors.params, "p")
        arguments = ForwardArguments(
            plan.strided(out), results.lse, math.log(2) * plan.options.lse_unit,
            plan.options.empty_lse, saved.get("row_stats"), p_scales and p_scales.scale,
            _as_bits(results.amax_s),
        )  # fmt: skip
        Launcher(plan, tensors, operands, hopper).launch("forward", arguments, results.lse)
    codes, descale = finish(plan, tensors.params, "out", out, Scaled(*results[:2]), results.amax_o)
    if saved and descale is not None:
        saved["out"].copy_(codes)
        saved["out.descale"].copy_(descale)
    if results.cu_seqlens_q is None:
        return results
    return results._replace(cu_seqlens_q=tensors.cu_seqlens_q, cu_seqlens_k=tensors.cu_seqlens_k)


def new_backward(plan: Plan, tensors: Tensors) -> Backward:
    if plan.recipe.forward_only:
        raise ValueError(f"recipe must have a backward pass, got {plan.recipe.name!r}")
    grads: Any = zip(*(_new_result(plan, tensors.first, name) for name in _GRADIENTS), strict=True)
    return Backward(*next(grads), *next(grads), *_new_amaxes(plan, tensors.first, 4))


def backward(plan: Plan, tensors: Tensors) -> Backward:
    results = new_backward(plan, tensors)
    grads = [_target(plan, name, getattr(results, name)) for name in _GRADIENTS]
    if plan.is_empty:
        grads = [x.zero_() for x in grads]
    else:
        _launch_backward(plan, tensors, grads, results.amax_dP)
    if results.amax_dP is not None:
        results.amax_dP.mul_(plan.options.softmax_scale)
    for i, name in enumerate(_GRADIENTS):
        finish(
            plan,
            tensors.params,
            name,
            grads[i],
            Scaled(getattr(results, name), results[3 + i]),
            results[6 + i],
        )
    return results


def _launch_backward(
    plan: Plan, tensors: Tensors, grads: list[Tensor], ds_amax: Tensor | None
) -> None:
    shape, recipe, hopper = plan.shape, plan.recipe, plan.suits_hopper(tensors)
    parts = _saved_parts(plan, "out" not in tensors.inputs)
    saved = {} if tensors.saved is None else carved(parts, tensors.saved)
    operands = _saved_copies(saved)
    operands |= in_place(plan, tensors, ("q", "k", "v", "dout")) if hopper and not saved else {}
    uses = [use for use in (*_SAVED_USES, "dout", "dout_for_dv") if use not in operands]
    launcher = Launcher(plan, tensors, operands | make_copies(plan, tensors, uses, {}), hopper)

    dout, delta, padded = tensors.inputs["dout"].data, tensors.delta, plan.padded("q")
    out, out_descale = tensors.inputs.get("out", (saved.get("out"), saved.get("out.descale")))
    if hopper and out is not None and out.stride(-1) != 1:
        out = out.contiguous()
    query_stats = dout.new_empty((2 * shape.heads, padded), dtype=torch.float32)
    tile_stats = query_stats.new_empty((shape.heads, padded // 64, TILE_STATS.value))
    p_scales, ds_scales = (given_scales(tensors.params, name) for name in ("p", "ds"))
    uncast = recipe.delta_from_uncast_dout and dout.itemsize > 1
    arguments = DqArguments(
        plan.strided(grads[0]), saved.get("row_stats"), tensors.lse,
        1 / (math.log(2) * plan.options.lse_unit), plan.strided(out),
        out_descale if out is not None and out.itemsize == 1 else None,
        plan.strided(dout if uncast else None),
        None if delta is None else Strided(delta, plan.row_strides(delta), 1),
        p_scales and p_scales.scale, ds_scales and ds_scales.scale, plan.ds_factor,
        _as_bits(ds_amax), query_stats, tile_stats,
    )  # fmt: skip
    if ds_scales is None and (rounding := recipe.ds_for_dq).block is None:
        arguments = arguments._replace(ds_scale=query_stats.new_full((), rounding.scale or 1))
        if rounding.scale is None:  # a first run finds the amax of all of dS
            amax = query_stats.new_zeros(())
            launcher.launch("dq", arguments._replace(ds_amax=_as_bits(amax)), tensors.lse)
            amax *= plan.ds_factor
            scales = scales_for(amax, rounding.format, rounding.rule, rounding.amax_floor)
            arguments = arguments._replace(ds_scale=scales.scale)
    launcher.launch("dq", arguments, tensors.lse)
    dk, dv = map(plan.strided, grads[1:])
    launcher.launch("dkdv", DkdvArguments(dk, dv, query_stats, tile_stats), None)


def _saved_parts(plan: Plan, with_out: bool) -> Parts:
    """What the forward keeps for the backward."""
    parts: dict[str, Any] = {"row_stats": ((plan.shape.heads, 2, plan.padded("q")), torch.float32)}
    for use in _SAVED_USES:
        parts[use] = plan.copy(use).shape, plan.copy(use).dtype
        parts[f"{use}.descale"] = (plan.shape.sequences, plan.heads(use)), torch.float32
    if with_out:
        cast = plan.recipe.cast_of("out")
        dtype = TORCH_DTYPES[cast.element] if cast else torch.float32
        parts |= {"out": (plan.shape.of("out"), dtype), "out.descale": ((1,), torch.float32)}
    return parts


def _saved_copies(saved: dict[str, Tensor]) -> dict[str, Scaled]:
    return {use: Scaled(saved[use], saved[f"{use}.descale"]) for use in _SAVED_USES if saved}


def _new_result(plan: Plan, like: Tensor, name: str) -> Scaled:
    cast, shape = plan.recipe.cast_of(name), plan.shape.of(name)
    if cast and plan.call.return_codes:
        codes = like.new_empty(shape, dtype=TORCH_DTYPES[cast.element])
        return Scaled(codes, like.new_empty((), dtype=torch.float32))
    return Scaled(like.new_empty(shape, dtype=plan.call.dtype))


def _new_amaxes(plan: Plan, like: Tensor, count: int) -> list[Any]:
    wanted = plan.call.return_amax
    return [like.new_zeros((), dtype=torch.float32) if wanted else None for _ in range(count)]


def _target(plan: Plan, name: str, result: Tensor) -> Tensor:
    """Where a kernel writes a result: in float32 if the recipe has yet to cast it."""
    return torch.empty_like(result, dtype=torch.float32) if plan.recipe.cast_of(name) else result


def _as_bits(amax: Tensor | None) -> Tensor | None:
    return None if amax is None else amax.view(torch.int32)


def with_device_offsets(plan: Plan, tensors: Tensors) -> Tensors:
    if not plan.shape.packed or tensors.saved is not None:
        return tensors
    check = plan.call.check_seqlens
    offsets: dict[str, Any] = {
        name: device_offsets(
            getattr(tensors, name), plan.tokens(name[-1]), name, plan.device, check
        )
        for name in ("cu_seqlens_q", "cu_seqlens_k")
    }
    return tensors._replace(**offsets)
