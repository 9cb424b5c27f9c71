"""Faults in the descales of a cache: how often they are applied, and where they are read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ....contract.fault import Fault
from ....numerics.arrays import Array
from ...attention.exact import Strip, Unit
from ...attention.faults.rerun import fault, with_keys
from ...attention.operands import Operand
from ...attention.problem import Key, Problem
from ..cache import Address
from ..problem import PagedProblem
from .addresses import in_other_layout

# From the numbers of some keys, their address and a query head: where their descales are read.
Misreading = Callable[[Array, Address, int], Address]
WHOSE = {"kv": "K and V", "k": "K", "v": "V"}


def faults(paged: PagedProblem) -> Iterator[Fault]:
    """Attention's own faults have the descales of q and K that are never applied."""
    problem = paged.packed
    coded = {name for name, use in (("k", "k"), ("v", "v_for_out")) if problem.operands[use].format}
    for tensors, whose in WHOSE.items():
        if not coded >= set(tensors):
            continue
        kind = "gain" if tensors == "v" else "softmax_scale"
        message = f"the descale of {whose} is applied twice: multiply by it once"
        yield fault(problem, kind, f"twice_{tensors}", message, partial(_raised, tensors, 2))
        message = f"the codes of {whose} are divided by their descale: multiply by it"
        yield fault(problem, kind, f"divided_{tensors}", message, partial(_raised, tensors, -1))
        varying = set.union(*(paged.caches[name].descales_vary_by for name in tensors))
        for variety, how, misreading in _misreadings(paged, varying):
            edit = partial(_misread, paged, tensors, misreading)
            message = f"the descales of {whose} are {how}"
            yield fault(problem, "scale_layout", f"{variety}_{tensors}", message, edit)
    if "v" in coded:
        message = "the descale of V is not applied: multiply by it"
        yield fault(problem, "gain", "descale_v", message, partial(_raised, "v", 0))
    if coded == {"k", "v"}:
        for variety, how, sources in (
            ("swapped", "K and V have each other's descales", {"k": "v_for_out", "v": "k"}),
            ("k_for_v", "V has the descale of K", {"v": "k"}),
            ("v_for_k", "K has the descale of V", {"k": "v_for_out"}),
        ):
            message = f"{how}: check the order of the arguments"
            yield fault(problem, "scale_layout", variety, message, partial(_borrowed, sources))


def _misreadings(paged: PagedProblem, varying: set[str]) -> Iterator[tuple[str, str, Misreading]]:
    shape = paged.shape

    def first(*axes: str) -> Misreading:
        return lambda keys, at, _: at._replace(**dict.fromkeys(axes, np.zeros_like(keys)))

    def by_query_head(bounded: Callable[[int], int]) -> Misreading:
        return lambda keys, at, head: at._replace(head=np.full_like(keys, bounded(head)))

    def in_order(keys: Array, at: Address, head: int) -> Address:
        return at._replace(page=keys // shape.page_size % shape.pages)

    for axis in sorted(varying):
        yield f"first_{axis}", f"those of {axis} 0 for every {axis}: add its stride", first(axis)
    if len(varying) > 1:
        yield "first", "all read from element 0, as for one descale a tensor", first(*varying)
    if "head" in varying and shape.group > 1:
        how = f"indexed by the query head h: they go by the KV head, h // {shape.group}"
        yield "query_head", how, by_query_head(lambda head: head % shape.kv_heads)
        yield "query_head", how, by_query_head(lambda head: min(head, shape.kv_heads - 1))
    if "page" in varying:
        yield "no_table", "indexed by a key's place in its request: use the table", in_order
    if varying >= {"slot", "head"}:
        how = "read with their slot and head axes swapped: use their strides"
        yield "other_layout", how, lambda keys, at, _: in_other_layout(shape, at)


def _raised(tensors: str, power: int, unit: Unit, problem: Problem, key: Key) -> Unit:
    def values(use: str, x: Array) -> Array:
        descale = unit.operands[use].descale.astype(np.float64)
        return x * descale ** (power - 1) if use[0] in tensors else x

    return with_keys(unit, values)


def _borrowed(sources: dict[str, str], unit: Unit, problem: Problem, key: Key) -> Unit:
    def values(use: str, x: Array) -> Array:
        other = unit.operands[sources.get(use[0], use)].descale[:, :1]
        return x / unit.operands[use].descale * other if use[0] in sources else x

    return with_keys(unit, values)


@dataclass(frozen=True)
class _KeysByHead(Unit):
    """Each query head of the group has K and V of its own, by use."""

    keys_of_head: Callable[[int], dict[str, Operand]]

    def strip(self, head: int, rows: slice, keys: slice) -> Strip:
        own = replace(self, operands={**self.operands, **self.keys_of_head(head)})
        return Strip(own, head, rows, keys)


def _misread(
    paged: PagedProblem,
    tensors: str,
    misreading: Misreading,
    unit: Unit,
    problem: Problem,
    key: Key,
) -> Unit:
    keys = np.arange(unit.sizes[2])
    at = paged.address(key, keys)

    def keys_of_head(head: int) -> dict[str, Operand]:
        descales_at = misreading(keys, at, key[1] * paged.shape.group + head)
        return {
            use: Operand.of(paged.caches[use[0]].values(at, descales_at))
            for use in ("k", "v_for_out")
            if use[0] in tensors
        }

    return _KeysByHead(**vars(unit), keys_of_head=keys_of_head)
