"""The forward and the backward pass: allocate, cast, launch, and cast the results."""

from __future__ import annotations

import torch

from ...reference.numerics.formats import FP32
from ...reference.ops.attention.options import LSE_AXES
from ..offsets import device_offsets
from .call import Call
from .choice import in_place, in_place_backward, suits_hopper
from .dkdv import backward_dkdv
from .dq import Handed, backward_dq
from .forward import forward
from .operands import operands, wide_dtype
from .padding import Tokens
from .plan import Plan
from .scaling import amax_of, cast_result, given_scales, scales_for
from .scheme import scheme_of

Named = dict[str, torch.Tensor]

_FORWARD_USES = ("q", "k", "v_for_out")
_BACKWARD_USES = ("q", "k", "v", "q_for_dk", "k_for_dq")
_DOUT_USES = ("dout", "dout_for_dv")
# What the forward keeps for the backward.
SAVED = (
    *(f"saved.{use}{ending}" for use in _BACKWARD_USES for ending in ("", ".descale")),
    *("row_stats", "cu_seqlens_q", "cu_seqlens_k", "saved.out"),
)


def plan_of(call: Call, dry: bool) -> Plan:
    tensors, shape = call.tensors, call.shape
    device = next(iter(tensors.values())).device
    scheme = scheme_of(call.recipe, device)

    def tokens(name: str, count: int) -> Tokens:
        offsets = tensors.get(name)
        if offsets is not None and dry:
            offsets = torch.empty(offsets.shape, dtype=torch.int32, device=device)
        elif offsets is not None and "row_stats" not in tensors:
            offsets = device_offsets(offsets, count, name, device, "check" in call.flags)
        return Tokens(offsets, count, shape.sequences)

    wide = wide_dtype(tensors, scheme)
    if "saved.q" in tensors and tensors["saved.q"].dtype.itemsize == 2:
        wide = tensors["saved.q"].dtype
    queries, keys = tokens("cu_seqlens_q", shape.q_tokens), tokens("cu_seqlens_k", shape.k_tokens)
    return Plan(call, scheme, queries, keys, wide, dry)


def forward_pass(plan: Plan) -> Named:
    """out, "out.descale", lse, amax_s and amax_o as far as they are asked for, and `SAVED`."""
    call, recipe, shape = plan.call, plan.scheme.recipe, plan.call.shape
    training, like = "training" in call.flags, next(iter(call.tensors.values()))
    if training and recipe.forward_only:
        raise ValueError(
            f"recipe {recipe.name!r} has no backward pass, and q, k or v requires a gradient"
        )
    precise = recipe.cast_of("out") or (training and recipe.o_format == FP32)
    out = like.new_empty(shape.of("out"), dtype=torch.float32 if precise else call.dtype)
    lse_shape = shape.of("lse", LSE_AXES[call.options.lse_layout])
    results = {"lse": like.new_empty(lse_shape, dtype=torch.float32)}
    if "amax" in call.flags:
        results["amax_s"] = like.new_zeros((), dtype=torch.float32)
    if _is_empty(plan):
        results["lse"].fill_(call.options.empty_lse)
        return results | _finished(plan, "out", out.zero_(), None)

    hopper, uses = suits_hopper(plan), dict.fromkeys(_FORWARD_USES + _BACKWARD_USES * training)
    made = in_place(plan) if hopper and not training else {}
    made |= operands(plan, [use for use in uses if use not in made])
    stats_shape = (shape.heads, 2, plan.queries.padded)
    row_stats = like.new_empty(stats_shape, dtype=torch.float32) if training else None
    p_scales = given_scales(plan, "p")
    if hopper:
        from .hopper import launch

        launch.forward(plan, made, out, results["lse"], row_stats)
    elif not plan.dry:
        p_scale = p_scales.scale if p_scales else None
        forward(plan, made, p_scale, out, results["lse"], row_stats, results.get("amax_s"))
    results |= _finished(plan, "out", out, "p")
    if row_stats is not None:
        for use in _BACKWARD_USES:  # an op's results must not share memory
            descale = made[f"{use}.descale"]
            shared = "_for_" in use
            results |= {f"saved.{use}": made[use]}
            results |= {f"saved.{use}.descale": descale.clone() if shared else descale}
        results["row_stats"] = row_stats
        if precise and ("out.codes" in results or out is not results["out"]):
            results["saved.out"] = results.get("out.codes", out)
        if plan.queries.cu_seqlens is not None and plan.keys.cu_seqlens is not None:
            results["cu_seqlens_q"] = plan.queries.cu_seqlens
            results["cu_seqlens_k"] = plan.keys.cu_seqlens
    return results


def backward_pass(plan: Plan) -> Named:
    """dq, dk and dv, with their descales and the four amaxes as far as they are asked for."""
    call, recipe, tensors = plan.call, plan.scheme.recipe, plan.call.tensors
    if recipe.forward_only:
        raise ValueError(f"recipe must have a backward pass, got {recipe.name!r}")
    like = next(iter(tensors.values()))
    grads = {
        name: like.new_empty(
            call.shape.of(name), dtype=torch.float32 if recipe.cast_of(name) else call.dtype
        )
        for name in ("dq", "dk", "dv")
    }
    ds_amax = like.new_zeros((), dtype=torch.float32) if "amax" in call.flags else None
    if _is_empty(plan):
        grads = {name: grad.zero_() for name, grad in grads.items()}
    elif not plan.dry:
        _launch_backward(plan, grads, ds_amax)
    results = {} if ds_amax is None else {"amax_dP": ds_amax * call.options.softmax_scale}
    for name, grad in grads.items():
        results |= _finished(plan, name, grad, "p" if name == "dv" else "ds")
    return results


def _launch_backward(plan: Plan, grads: Named, ds_amax: torch.Tensor | None) -> None:
    tensors, recipe = plan.call.tensors, plan.scheme.recipe
    made = {name.removeprefix("saved."): x for name, x in tensors.items() if "saved." in name}
    hopper, uses = suits_hopper(plan), _DOUT_USES + (() if made else _BACKWARD_USES)
    made |= in_place_backward(plan) if hopper else {}
    made |= operands(plan, [use for use in uses if use not in made])
    dout = tensors.get("dout")
    handed = Handed(
        tensors.get("row_stats"),
        tensors.get("lse"),
        made.get("out", tensors.get("out")),
        tensors.get("out.descale"),
        dout if recipe.delta_from_uncast_dout and dout is not None and dout.itemsize > 1 else None,
        tensors.get("delta"),
    )
    if hopper:
        from .hopper import launch

        launch.backward(plan, made, handed, grads)
        return
    p_scales, ds_scales, rounding = (
        given_scales(plan, "p"),
        given_scales(plan, "ds"),
        recipe.ds_for_dq,
    )
    p_scale, ds_scale = (scales.scale if scales else None for scales in (p_scales, ds_scales))
    if ds_scale is None and rounding.block is None:
        ds_scale = grads["dq"].new_full((), rounding.scale or 1, dtype=torch.float32)
        if rounding.scale is None:  # a first run finds the amax of all of dS
            amax = torch.zeros_like(ds_scale)
            backward_dq(plan, made, handed, (p_scale, ds_scale), grads["dq"], amax)
            amax *= plan.ds_factor
            ds_scale = scales_for(amax, rounding.format, rounding.rule, rounding.amax_floor).scale
    stats = backward_dq(plan, made, handed, (p_scale, ds_scale), grads["dq"], ds_amax)
    backward_dkdv(plan, made, stats, grads["dk"], grads["dv"])


def _finished(plan: Plan, name: str, x: torch.Tensor, factor: str | None) -> Named:
    """A result as the caller gets it. `factor` names the tensor whose scale the kernel undid."""
    call, cast = plan.call, plan.scheme.recipe.cast_of(name)
    if factor and (scales := given_scales(plan, factor)):
        x *= scales.scale * scales.descale
    results = {f"{name}.amax": amax_of(x)} if cast or "amax" in call.flags else {}
    if cast is None:
        return results | {name: x.to(call.dtype)}
    codes, descale = cast_result(plan, name, x, cast, results[f"{name}.amax"])
    if "codes" in call.flags:
        return results | {name: codes, f"{name}.descale": descale}
    restored = (codes.float() * descale).to(call.dtype)
    return results | {name: restored, f"{name}.codes": codes, f"{name}.descale": descale}


def _is_empty(plan: Plan) -> bool:
    shape = plan.call.shape
    return shape.sequences == 0 or shape.q_tokens == 0 or shape.k_tokens == 0
