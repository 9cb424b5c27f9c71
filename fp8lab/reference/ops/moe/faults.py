"""A mixture of experts computed in the other ways that kernels compute it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ...contract.common_values import tile_words, tiles_by_effect
from ...contract.expected import Expected
from ...contract.fault import Catalogue, Fault, Sample
from ...contract.limits import FEW_ROWS
from ...numerics.arrays import Array
from ...numerics.blocks import Blocks
from ...numerics.quantized import Quantized
from ..fused_casts.arguments import Gating
from ..fused_casts.steps import other_gatings
from ..matmul.emulate import dequantized
from ..matmul.faults import misread_operands
from ..quantize.misreadings import reordered
from .exact import Layer, Route
from .fitting import expert_gains, experts_used
from .noise import Budget
from .rerun import Changed, OtherExperts, ScaledHidden, ScaledInputs

_BOTH = (("w1",), ("w2",), ("w1", "w2"))
_ABSENT = 0.1  # an expert whose fitted gain is under this is not in the output


@dataclass(eq=False)
class MoeFaults(Catalogue):
    """`right` is the layer's output, and `quantized` has those of x, w1 and w2 that came so."""

    budget: Budget
    right: Expected
    gating: Gating
    quantized: Mapping[str, Quantized]
    outputs = ("out",)

    def conventions(self) -> Iterator[Fault]:
        return (fault for fault in self._of_gating() if fault.fix)

    def faults(self, sample: Sample | None) -> Iterator[Fault]:
        yield from self._of_routing_weights()
        yield from self._of_slots()
        yield from (fault for fault in self._of_gating() if not fault.fix)
        yield from self._of_other_experts()
        yield from self._of_misread_operands()
        yield from self._of_activation_scales()
        yield from self._of_tails()
        yield from self._fitted(sample.actual["out"]) if sample else ()

    @property
    def layer(self) -> Layer:
        return self.budget.layer

    def _run(self, form: Any = Layer, **changes: Any) -> Changed:
        """The layer as a subclass, `form`, and with other fields."""
        return Changed(replace(self.budget, layer=form(**vars(self.layer) | changes)))

    def _fault(self, kind: str, message: str, form: Any = Layer, **changes: Any) -> Fault:
        return Fault(kind, message, self._run(form, **changes), {"variety": message})

    def _of_gating(self) -> Iterator[Fault]:
        for other in other_gatings(self.gating, self.layer.w1.codes.shape[1]):
            yield other.fault(self._run(swiglu=other.step))

    def _of_routing_weights(self) -> Iterator[Fault]:
        own, fault = self.layer.weights, partial(self._fault, "routing_weight")
        advice = "apply it once, after the activation"
        yield fault(f"the routing weight is applied twice: {advice}", weights=own**2)
        yield fault(f"the routing weight is not applied: {advice}", weights=np.ones_like(own))

        def weight(route: Route) -> Array:
            return own[route.tokens, route.slots, None]

        message = f"the routing weight is applied before the activation, as in Llama 4: {advice}"
        yield fault(message, ScaledInputs, factor=weight, weights=np.ones_like(own))
        message = f"the routing weight is applied before the activation and after it: {advice}"
        yield fault(message, ScaledInputs, factor=weight)
        total = np.sum(own, 1, where=self.layer.ids >= 0, keepdims=True)
        message = "the routing weights are renormalised to a sum of 1: take them as they come"
        yield fault(message, weights=own / np.where(total == 0, 1, total))
        advice = "check the index into topk_weights"
        by_expert = np.empty(own.size)
        by_expert[self._sorted_slots] = own.ravel()
        for words, moved in (
            (
                "every slot takes its token's first routing weight",
                own[:, :1].repeat(own.shape[1], 1),
            ),
            ("a token's routing weights are read in reverse", own[:, ::-1]),
            ("the routing weights are read transposed", own.reshape(own.shape[::-1]).T),
            ("the routing weights are not sorted with the tokens", by_expert.reshape(own.shape)),
        ):
            yield fault(f"{words}: {advice}", weights=moved)

    def _of_slots(self) -> Iterator[Fault]:
        ids, slots = self.layer.ids, np.arange(self.layer.ids.shape[1])
        if (ids < 0).any():
            for which, expert in (("first", 0), ("last", len(self.layer.w1.codes) - 1)):
                message = f"an id of -1 is taken for the {which} expert: skip that slot"
                yield self._fault("group_mapping", message, ids=np.where(ids < 0, expert, ids))
        active = np.unique(ids[ids >= 0])
        if len(active) <= active.max(initial=-1):
            message = "the experts after an empty one take earlier experts' weights: count it too"
            moved = np.where(ids < 0, -1, np.searchsorted(active, ids))
            yield self._fault("group_mapping", message, ids=moved)
        if len(slots) > 1:
            message = "each token's last slot is left out of the sum: add all of its top k"
            yield self._fault("tail", message, ids=np.where(slots < slots[-1], ids, -1))
            advice = "add each term to the sum"
            for which, kept in (
                ("first slot", slots == 0),
                ("last slot", slots == slots[-1]),
                ("highest expert", ids == ids.max(1, keepdims=True)),
            ):
                message = f"only the term of each token's {which} is kept: {advice}"
                yield self._fault("accumulator", message, ids=np.where(kept, ids, -1))

    def _of_other_experts(self) -> Iterator[Fault]:
        layer, own = self.layer, np.arange(len(self.layer.w1.codes))
        others = (("first", 0 * own), ("previous", np.roll(own, 1)), ("next", np.roll(own, -1)))
        for which, other in others if len(own) > 1 else ():
            for names in _BOTH:
                words, advice = " and ".join(names), "check the expert's offset"
                operands = {name: getattr(layer, name) for name in names}
                if all(w.format for w in operands.values()):
                    moved = {n: replace(w, descale=w.descale[other]) for n, w in operands.items()}
                    message = f"the descales of {words} are the {which} expert's: {advice}"
                    yield self._fault("group_mapping", message, **moved)
                sources = {f"of_{name}": other if name in names else own for name in ("w1", "w2")}
                message = f"each expert reads the {which} expert's {words}: {advice}"
                yield self._fault("group_mapping", message, OtherExperts, **sources)

    def _of_misread_operands(self) -> Iterator[Fault]:
        layer, swiglu = self.layer, self.layer.swiglu
        operands = {name: getattr(layer, name) for name in self.quantized}
        for kind, message, misread in misread_operands(self.quantized, operands):
            yield self._fault(kind, message, **misread)
        if layer.w1.format and not layer.w1.shared:
            descale = np.array(layer.w1.descale)
            descale[:, swiglu.up] = descale[:, swiglu.gate]
            message = "up takes the gate's descales of w1: add up's offset to their index"
            yield self._fault("scale_layout", message, w1=replace(layer.w1, descale=descale))

    def _of_activation_scales(self) -> Iterator[Fault]:
        """The kernel's own descales, read from other places. Their blocks are taken to go with
        the weights', and the hidden values to lie by token and slot, or else by expert."""
        layer, (count, top_k) = self.layer, self.layer.ids.shape

        def factor(ratio: Array, blocks: Blocks, by_slot: bool, route: Route) -> Array:
            return blocks.spread(
                ratio[route.tokens * top_k + route.slots if by_slot else route.tokens]
            )

        if layer.casts_x:
            blocks = Blocks(layer.x.codes.shape, (layer.w1.block_k or -1,))
            own = blocks.reduce(np.abs(dequantized(layer.x)))
            for words, moved in reordered(own):
                scale = partial(factor, _ratio(moved, own), blocks, False)
                yield self._fault(
                    "scale_layout", f"the descales of x {words}", ScaledInputs, factor=scale
                )
        blocks = Blocks((count * top_k, layer.w2.codes.shape[2]), (layer.w2.block_k or -1,))
        own, order = np.zeros(blocks.scale_shape), self._sorted_slots
        for route in layer.routes():
            hidden = np.abs(layer.hidden(route, np.float32))
            own[route.tokens * top_k + route.slots] = replace(blocks, shape=hidden.shape).reduce(
                hidden
            )
        by_token = ("are indexed by the token: add the slot", own[np.arange(len(own)) // top_k])
        by_expert = (
            (w, x[np.argsort(order)]) for w, x in reordered(own[order]) if "last axis" not in w
        )
        for words, moved in (*reordered(own), by_token, *by_expert):
            scale = partial(factor, _ratio(moved, own), blocks, True)
            message = f"the descales of the hidden values {words}"
            yield self._fault("scale_layout", message, ScaledHidden, factor=scale)

    def _of_tails(self) -> Iterator[Fault]:
        ids, advice = self.layer.ids, "round the count of tiles up, and mask the last"

        def tail(what: str, tiles: tuple[int, ...], form: Any = Layer, **changes: Any) -> Fault:
            message = f"the last partial tile of {what} is skipped ({tile_words(tiles)}): {advice}"
            return Fault(
                "tail", message, self._run(form, **changes), {"variety": what, "tiles": tiles}
            )

        def before(kept: int, depth: int, route: Route) -> Array:
            return np.arange(depth) < kept

        counts = self._token_counts
        rank = np.argsort(self._sorted_slots).reshape(ids.shape) - (counts.cumsum() - counts)[ids]
        for tiles in tiles_by_effect(lambda tile: tuple(counts % tile)):
            if (whole := counts // tiles[0] * tiles[0]).any():
                yield tail("each expert's tokens", tiles, ids=np.where(rank < whole[ids], ids, -1))
        for name, form, w in (
            ("w1", ScaledInputs, self.layer.w1),
            ("w2", ScaledHidden, self.layer.w2),
        ):
            depth = w.codes.shape[2]
            for tiles in tiles_by_effect(depth.__mod__):
                if 0 < (kept := depth // tiles[0] * tiles[0]) < depth:
                    yield tail(f"{name}'s K", tiles, form, factor=partial(before, kept, depth))

    def _fitted(self, actual: Array) -> Iterator[Fault]:
        """Faults of single experts."""
        layer, (gains, slack) = self.layer, expert_gains(self.layer, self.right, actual)
        used = experts_used(layer, self.right, actual, gains < 0.5)
        if moves := [f"{other} for {e}" for e, other in enumerate(used) if other != e]:
            message = (
                f"tokens go to another expert ({_listed(moves)}): check the experts' offsets, and "
                "the empty ones"
            )
            run = self._run(OtherExperts, of_w1=used, of_w2=used)
            yield Fault("group_mapping", message, run, {"variety": "matrices"})
        wrong, counts = np.flatnonzero(np.abs(gains - 1) > slack), self._token_counts
        reach = slack * np.maximum(np.abs(gains), 1)
        if not len(wrong) or (gains - reach)[counts > 0].max() < (gains + reach)[counts > 0].min():
            return  # one gain for all experts is found without a catalogue
        if (np.abs(gains[wrong]) < _ABSENT).all():
            message = (
                f"the sum has no term from expert {_listed(wrong)}: check the experts' offsets"
            )
            run = self._run(ids=np.where(np.isin(layer.ids, wrong), -1, layer.ids))
            yield Fault("group_mapping", message, run, {"variety": "left out"})
        elif counts[wrong].min() > FEW_ROWS:  # or the factors might be the tokens' own
            factors = _listed([f"{gains[e]:.3g} for expert {e}" for e in wrong])
            message = f"an expert's terms are right but for a factor ({factors}): check its scales"
            run = self._run(
                weights=layer.weights * np.where(np.isin(layer.ids, wrong), gains[layer.ids], 1)
            )
            yield Fault("gain", message, run, {"variety": "by expert"})

    @property
    def _token_counts(self) -> Array:
        ids = self.layer.ids
        return np.bincount(ids[ids >= 0], minlength=len(self.layer.w1.codes))

    @property
    def _sorted_slots(self) -> Array:
        """The flat indices of `topk_ids`, sorted by expert, with -1 last."""
        return np.argsort(self.layer.ids.ravel().astype(np.uint64), kind="stable")


@np.errstate(all="ignore")
def _ratio(moved: Array, own: Array) -> Array:
    return np.where(own > 0, moved / own, 1)


def _listed(items: Any) -> str:
    return ", ".join(map(str, items if len(items) <= 4 else [*items[:4], "..."]))
