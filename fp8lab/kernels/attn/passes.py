"""The forward and the backward pass: allocate, cast, launch, and cast the results."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...reference.ops.attention.options import LSE_AXES
from .arguments import DkdvArguments, ForwardArguments, RowArguments, StoredDqArguments
from .call import Backward, Forward, Scaled, Tensors
from .cast import make_copies
from .chunks import chunks_for, new_stored_ds
from .launch import Launcher, in_place
from .padding import Strided
from .plan import Plan
from .precondition import changes_for
from .results import Scale, as_bits, cast_result, given_scale, target_for
from .saved import USES, Saved, new_saved
from .scheme import TORCH_DTYPES
from .stats import TILE_STATS

_GRADIENTS = ("dq", "dk", "dv")


def new_forward(plan: Plan, tensors: Tensors) -> Forward:
    call, like = plan.call, tensors.first
    if call.training and plan.recipe.forward_only:
        raise ValueError(
            f"recipe {plan.recipe.name!r} has no backward pass, and q, k or v requires a gradient"
        )
    lse_shape = plan.shape.of("lse", LSE_AXES[plan.options.lse_layout])
    lse, amaxes = like.new_empty(lse_shape, dtype=torch.float32), _new_amaxes(plan, like, 2)
    out, descale = _new_result(plan, like, "out")
    saved = new_saved(plan, like) if call.training else None
    return Forward(out, descale, lse, amaxes[0], amaxes[1], saved, None, None)


def forward(plan: Plan, tensors: Tensors, hopper: bool) -> Forward:
    results = new_forward(plan, tensors)
    saved = Saved(plan, results.saved, plan.saves_out)
    out = target_for(plan, "out", results.out, results.amax_o)
    if saved.out and not plan.recipe.cast_of("out"):
        out = out._replace(copy=saved.out.data)
    if plan.is_empty:
        out.base.zero_()
        _fill_empty_lse(plan, tensors, results.lse)
    else:
        ready = in_place(plan, tensors, "qk") if hopper and not saved.copies else {}
        launcher = _with_copies(plan, tensors, ("q", "k", "v_for_out"), ready, saved.copies, hopper)
        arguments = ForwardArguments(
            out, results.lse, math.log(2) * plan.options.lse_unit, plan.options.empty_lse,
            saved.row_stats, given_scale(tensors.params, "p"), as_bits(results.amax_s),
        )  # fmt: skip
        launcher.launch("forward", arguments)
    cast_result(plan, tensors.params, "out", out, Scaled(*results[:2]), results.amax_o, saved.out)
    return results


def _by_head(plan: Plan, rows: Tensor) -> Tensor:
    """An LSE or its gradient, with the heads last."""
    return rows if plan.options.lse_layout.endswith("h") else rows.transpose(-1, -2)


def _fill_empty_lse(plan: Plan, tensors: Tensors, lse: Tensor) -> None:
    lse.fill_(plan.options.empty_lse)
    if tensors.sinks is not None:
        sinks, lse = tensors.sinks.float() * plan.options.lse_unit, _by_head(plan, lse)
        lse.copy_(sinks.where(sinks != -math.inf, lse))


def new_backward(plan: Plan, tensors: Tensors) -> Backward:
    if plan.recipe.forward_only:
        raise ValueError(f"recipe must have a backward pass, got {plan.recipe.name!r}")
    grads: Any = zip(*(_new_result(plan, tensors.first, name) for name in _GRADIENTS), strict=True)
    terms: Any = (tensors.bias, plan.call.dbias), (tensors.sinks, plan.call.dsinks)
    others = [x.new_empty(x.shape) if wanted else None for x, wanted in terms]
    return Backward(*next(grads), *next(grads), *_new_amaxes(plan, tensors.first, 4), *others)


def backward(plan: Plan, tensors: Tensors, hopper: bool) -> Backward:
    """Its `dsinks` comes in parts, as (head, part), which have yet to be summed."""
    results = new_backward(plan, tensors)
    if results.dsinks is not None:
        size = plan.shape.heads, plan.padded("q") // 64
        results = results._replace(dsinks=tensors.first.new_zeros(size, dtype=torch.float32))
    grads = [Scaled(getattr(results, name), results[3 + i]) for i, name in enumerate(_GRADIENTS)]
    found = list(zip(_GRADIENTS, grads, results[6:9], strict=True))
    targets = [target_for(plan, name, grad.data, amax) for name, grad, amax in found]
    if plan.is_empty:
        for target in targets:
            target.base.zero_()
        if results.dbias is not None:
            results.dbias.zero_()
        if plan.call.dsinks and tensors.dlse is not None:  # the LSE is the sink
            assert tensors.sinks is not None
            parts = _by_head(plan, tensors.dlse).where(tensors.sinks != -math.inf, 0)
            results = results._replace(dsinks=parts.flatten(0, -2).T * plan.options.lse_unit)
    else:
        saved = Saved(plan, tensors.saved, "out" not in tensors.inputs)
        inputs = "q", "k", "v", "dout"
        ready = saved.copies or (in_place(plan, tensors, inputs) if hopper else {})
        launcher = _with_copies(plan, tensors, (*USES, "dout", "dout_for_dv"), ready, {}, hopper)
        rows = _row_arguments(launcher, saved, results.dsinks)
        _launch_backward(launcher, rows, targets, results.amax_dP)
        if results.dbias is not None:
            launcher.launch_dbias(results.dbias, rows)
    for (name, grad, amax), target in zip(found, targets, strict=True):
        cast_result(plan, tensors.params, name, target, grad, amax)
    return results


def _with_copies(
    plan: Plan,
    tensors: Tensors,
    uses: Iterable[str],
    ready: dict[str, Scaled],
    rooms: dict[str, Scaled],
    hopper: bool,
) -> Launcher:
    """Make the operands that are not `ready`, and those that have `rooms` in what is saved."""
    offsets, changes = None, {}
    if plan.preconditions and "q" not in ready:
        offsets = tensors.first.new_empty((plan.shape.heads, plan.padded("q")), dtype=torch.float32)
        changes = changes_for(plan, tensors, offsets)
    copies = make_copies(plan, tensors, [use for use in uses if use not in ready], rooms, changes)
    return Launcher(plan, tensors, ready | copies, offsets, hopper, [])


def _row_arguments(launcher: Launcher, saved: Saved, dsinks: Tensor | None) -> RowArguments:
    plan, tensors = launcher.plan, launcher.tensors
    heads, padded, delta = plan.shape.heads, plan.padded("q"), tensors.delta
    dlse = tensors.dlse
    dout, given_out = tensors.inputs["dout"].data, saved.out or tensors.inputs.get("out")
    out, out_descale = given_out or (None, None)
    uncast = dout if plan.recipe.delta_from_uncast_dout and dout.itemsize > 1 else None
    stats = dout.new_empty((2 * heads, padded), dtype=torch.float32)
    return RowArguments(
        dq=plan.strided(None),
        row_stats=saved.row_stats,
        lse=tensors.lse,
        lse_factor=1 / (math.log(2) * plan.options.lse_unit),
        out=plan.strided(out),
        out_descale=out_descale if out is not None and out.itemsize == 1 else None,
        dout=plan.strided(uncast),
        delta=Strided(delta, plan.row_strides(delta), 1),
        own_delta=stats.new_empty((heads, padded))
        if plan.recipe.consistent_delta and delta is None
        else None,
        p_scale=given_scale(tensors.params, "p"),
        ds_scale=given_scale(tensors.params, "ds"),
        ds_factor=plan.ds_factor,
        ds_amax=None,
        query_stats=stats,
        tile_stats=stats.new_empty((heads, padded // 64, TILE_STATS.value)),
        dlse=Strided(dlse, None if dlse is None else plan.row_strides(dlse), None),
        dsinks=dsinks,
    )


def _launch_backward(
    launcher: Launcher, rows: RowArguments, targets: list[Strided], ds_amax: Tensor | None
) -> None:
    plan, (dq, dk, dv) = launcher.plan, targets
    wanted = None if ds_amax is None else (as_bits(ds_amax), plan.options.softmax_scale)
    has_stats = rows.own_delta is not None and rows.dlse.base is None
    if rows.own_delta is not None:
        launcher.launch("delta", rows)
    rounding = plan.recipe.ds_for_dq
    if all(x is None for x in (*rows.ds_scale, rounding.block, rounding.scale)):
        amax = rows.query_stats.new_zeros((), dtype=torch.int32)
        launcher.launch("amax", rows._replace(ds_amax=(amax, plan.ds_factor)))
        rows, has_stats = rows._replace(ds_scale=Scale(amax=amax)), False

    stats = rows.query_stats, rows.tile_stats
    chunks = chunks_for(plan, launcher.tensors.mask is not None) if launcher.hopper else []
    if not chunks:
        launcher.launch("dq", rows._replace(dq=dq, ds_amax=wanted))
        launcher.launch("dkdv", DkdvArguments(dk, dv, *stats, None, None))
        return
    if not has_stats:
        lacks_p_amax = plan.scheme.p_backward.kind == "strip" and rows.row_stats is None
        launcher.launch("amax" if lacks_p_amax else "stats", rows)
    stored, group = new_stored_ds(plan, chunks[0], rows.query_stats), plan.shape.group
    for chunk in chunks:
        launcher.launch("dkdv", DkdvArguments(dk, dv, *stats, wanted, stored), chunk)
        of_queries = chunk._replace(first_head=chunk.first_head * group, heads=chunk.heads * group)
        launcher.launch("stored_dq", StoredDqArguments(dq, rows.tile_stats, stored), of_queries)


def _new_result(plan: Plan, like: Tensor, name: str) -> Scaled:
    cast, shape = plan.recipe.cast_of(name), plan.shape.of(name)
    if cast and plan.call.return_codes:
        codes = like.new_empty(shape, dtype=TORCH_DTYPES[cast.element])
        return Scaled(codes, like.new_empty((), dtype=torch.float32))
    return Scaled(like.new_empty(shape, dtype=plan.call.dtype))


def _new_amaxes(plan: Plan, like: Tensor, count: int) -> list[Any]:
    wanted = plan.call.return_amax
    return [like.new_zeros((), dtype=torch.float32) if wanted else None for _ in range(count)]
