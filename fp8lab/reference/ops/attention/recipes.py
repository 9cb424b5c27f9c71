"""Recipes: what an attention kernel rounds, where and how."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import Any

from ...cores.models import HOPPER, TensorCore
from ...numerics.arrays import check_choice
from ...numerics.formats import BF16, E4M3, E4M3FNUZ, E5M2, FP16, FP32, Format, as_format
from ...numerics.rounding import InputCast, Rounding

# Each place where a tensor may be cast, and the one whose cast it has unless it has its own.
# "q", "k", "v" and "dout" feed the two matmuls that sum over channels, S and dP.
USES = {
    **dict.fromkeys(("q", "k", "v", "dout"), "inputs"),
    "v_for_out": "v",
    "q_for_dk": "q",
    "k_for_dq": "k",
    "dout_for_dv": "dout",
    "out_for_delta": "out",
    **dict.fromkeys(("out", "dq", "dk", "dv"), None),
}
OUTPUTS = ("out", "dq", "dk", "dv")
ROUNDINGS = ("p_forward", "p_backward", "ds_for_dq", "ds_for_dk")


@dataclass(frozen=True)
class Recipe:
    """The roundings of one attention kernel, or of a family of them.

    `inputs` casts q, k, v and dout; `casts` holds the exceptions, and is made by `with_casts`.
    `p_forward` rounds `exp(S - running max)`, `p_backward` the normalised P for dV, and `ds_for_dq`
    and `ds_for_dk` round dS, times the softmax scale if `ds_includes_scale`. The forward and dQ
    promote their sums to float32 after each `key_tile`, dK and dV after each `query_tile`, or never
    with `fast_accumulator`. Delta is taken from O in `o_format`, and from dout after its cast
    unless `delta_from_uncast_dout`. With `admits_rounded_sum`, the softmax denominator may sum the
    rounded P. With `consistent_delta`, delta is the mean of the backward's own dP under its own P,
    and O is not used. `preconditions` centres, balances and rotates float inputs before their
    casts. With `keys_backward`, the forward walks its tiles from the last to the first.
    `key_tiles` pairs head dims with the tile that they have unless `key_tile` is changed. With
    an `operand_format`, q, k, v and dout may each be scaled and rounded to it on their way into a
    matmul. With a `score_format`, the scores and dP are stored in it between the steps. `text`
    is all of this as JSON.
    """

    name: str
    inputs: InputCast | None
    p_forward: Rounding
    p_backward: Rounding
    ds_for_dq: Rounding
    ds_for_dk: Rounding
    accumulator: TensorCore = HOPPER
    query_tile: int = 64
    key_tile: int = 128
    o_format: Format = BF16
    admits_rounded_sum: bool = False
    casts: tuple[tuple[str, InputCast], ...] = ()
    ds_includes_scale: bool = False
    fast_accumulator: bool = False
    delta_from_uncast_dout: bool = False
    forward_only: bool = False
    consistent_delta: bool = False
    preconditions: bool = False
    keys_backward: bool = False
    key_tiles: tuple[tuple[int, int], ...] = ()
    operand_format: Format | None = None
    score_format: Format | None = None
    # Made here, as torch.compile can read an attribute but cannot trace the making of it.
    text: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name, tile in (("query_tile", self.query_tile), ("key_tile", self.key_tile)):
            if not isinstance(tile, int) or tile < 1:
                raise ValueError(f"{name} must be a positive integer, got {tile!r}")
        for use, cast in self.casts:
            check_choice(use, USES, "casts' names")
            if not isinstance(cast, InputCast):
                raise TypeError(f"the cast of {use} must be an InputCast, got {cast!r}")
            if use in OUTPUTS and cast.block:
                raise ValueError(f"the cast of {use} must have block=None, got {cast.block}")
        if self.fast_accumulator and any(getattr(self, name).block for name in ROUNDINGS):
            raise ValueError("fast_accumulator needs P and dS with no blocks: a sum has one scale")
        object.__setattr__(self, "text", json.dumps(self, default=_as_json))

    def cast_of(self, use: str) -> InputCast | None:
        for name, cast in self.casts:
            if name == use:
                return cast
        fallback = USES[use]
        if fallback is None:
            return None
        return self.inputs if fallback == "inputs" else self.cast_of(fallback)

    def for_dim(self, dim: int) -> Recipe:
        """This recipe with the `key_tile` of that head dim."""
        tile = dict(self.key_tiles).get(dim) if self.key_tile == Recipe.key_tile else None
        return replace(self, key_tile=tile) if tile else self

    def for_dtypes(self, half: bool, quantized: Collection[str]) -> Recipe:
        """What a 16-bit recipe means for one call. With `half`, P and dS may have float16's range.
        The FP8 tensor core is used only if both operands of S or of dP are among the `quantized`
        inputs."""
        if self.operand_format is None:
            return self
        fp8 = {name for name in ("q", "k", "v", "dout") if name in quantized or self.cast_of(name)}
        changes: dict[str, Any] = {}
        if not (fp8 >= {"q", "k"} or fp8 >= {"dout", "v"}):
            changes["accumulator"] = self.accumulator.half
        if half:
            changes["ds_includes_scale"] = True  # in which case more of it underflows
            changes |= {name: _IN_FP16 for name in ROUNDINGS if getattr(self, name) == _IN_BF16}
        return replace(self, **changes)

    def with_inputs(self, inputs: InputCast | None) -> Recipe:
        """This recipe, for a kernel that casts all its inputs in another way."""
        kept = tuple(pair for pair in self.casts if pair[0] in (*OUTPUTS, "out_for_delta"))
        return replace(self, inputs=inputs, casts=kept)

    def with_casts(self, **casts: InputCast | None) -> Recipe:
        """This recipe with casts for single uses, such as `v_for_out`. None removes one."""
        for use in casts:
            check_choice(use, USES, "with_casts' keywords")
        merged = dict(self.casts) | casts
        return replace(self, casts=tuple((use, c) for use in USES if (c := merged.get(use))))

    def with_formats(
        self, forward: Format | str | None = None, gradients: Format | str | None = None
    ) -> Recipe:
        """This recipe in other FP8 formats. `gradients`, which is `forward` unless given, is that
        of dout, dS, dq, dk and dv."""
        first = None if forward is None else as_format(forward, "forward")
        second = first if gradients is None else as_format(gradients, "gradients")

        def changed(part: Any, name: str) -> Any:
            format = second if name.startswith("d") else first
            return replace(part, format=format) if part and format else part

        inputs = changed(self.inputs, "inputs")
        casts = {use: changed(cast, use) for use, cast in self.casts}
        if (dout := changed(self.cast_of("dout"), "dout")) != inputs:
            casts["dout"] = dout
        roundings = {name: changed(getattr(self, name), name) for name in ROUNDINGS}
        return replace(self, inputs=inputs, **roundings).with_casts(**casts)


def _as_json(part: Any) -> Any:
    if hasattr(part, "item"):  # a numpy scalar
        return part.item()
    return {type(part).__name__: [getattr(part, f.name) for f in fields(part) if f.init]}


@lru_cache(64)
def from_text(text: str) -> Recipe:
    kinds = {kind.__name__: kind for kind in (Recipe, InputCast, Rounding, Format, TensorCore)}

    def built(value: Any) -> Any:
        if isinstance(value, dict):
            ((kind, arguments),) = value.items()
            return kinds[kind](*built(arguments))
        return tuple(map(built, value)) if isinstance(value, list) else value

    return built(json.loads(text))


PER_HEAD = (-1, 1, -1)  # the block of an input that has one scale for each sequence and head
_ANY_P = Rounding(scale=256, headroom=2)
_ANY_DS = Rounding(admits=(E5M2,), headroom=2)  # twice the amax, as delayed scaling leaves
GENERIC = Recipe("generic", None, _ANY_P, _ANY_P, _ANY_DS, _ANY_DS, admits_rounded_sum=True)

# Nothing is cast to FP8 that does not arrive so. The headroom lets values under 1e-31 be lost, as
# float32 flushes an exponential to zero before bf16 would.
_IN_BF16 = Rounding(BF16, scale=1, headroom=2.0**30)
_IN_FP16 = Rounding(FP16, scale=1, admits=(BF16,))
_ALL_IN_BF16: dict[str, Any] = dict.fromkeys(ROUNDINGS, _IN_BF16)
BF16_RECIPE = replace(GENERIC, name="bf16", operand_format=BF16, **_ALL_IN_BF16)
# Attention written as separate torch operations on 16-bit tensors, as Hugging Face's "eager" is.
BF16_EAGER = replace(BF16_RECIPE, name="bf16_eager", score_format=BF16)

FP8LAB = Recipe(
    "fp8lab",
    inputs=InputCast(E4M3, PER_HEAD, "pow2"),
    p_forward=Rounding(scale=256),
    p_backward=Rounding(block=(64, -1)),
    ds_for_dq=Rounding(block=(1, 128)),
    ds_for_dk=Rounding(block=(64, -1)),
)

# dK and dV are promoted half as often, which makes the backward faster on Hopper.
_STRIP = Rounding(block=(128, -1))
FP8LAB_128 = replace(FP8LAB, name="fp8lab_128", p_backward=_STRIP, ds_for_dk=_STRIP, query_tile=128)

# One cast of dS serves dK and dQ, so a kernel can store it and need not compute it twice.
_TILE = Rounding(block=(64, 64))
FP8LAB_FAST = replace(
    FP8LAB, name="fp8lab_fast", p_backward=Rounding(scale=256), ds_for_dq=_TILE, ds_for_dk=_TILE
)
FP8LAB_TRAIN = replace(
    FP8LAB_FAST,
    name="fp8lab_train",
    p_backward=FP8LAB.p_backward,
    consistent_delta=True,
    preconditions=True,
)

# ROCm autotunes the forward's tiles, and shifts the backward's on the causal diagonal.
_ROCM_TILE = Rounding(E4M3FNUZ, amax_floor=1e-9, any_tiling=True)
ROCM = Recipe(
    "rocm",
    inputs=InputCast(E4M3FNUZ, PER_HEAD, amax_floor=1e-9),
    p_forward=replace(_ROCM_TILE, block=(64, 64)),
    p_backward=replace(_ROCM_TILE, block=(32, 128)),
    ds_for_dq=replace(_ROCM_TILE, block=(128, 32)),
    ds_for_dk=replace(_ROCM_TILE, block=(32, 128)),
    o_format=FP32,
)

# ROCm's main branch has since stopped scaling P in its forward.
ROCM_MAIN = replace(
    ROCM, name="rocm_main", p_forward=Rounding(E4M3FNUZ, scale=1), key_tile=64, forward_only=True
)

# cuDNN's caller gives every scale. These stand in for those that `fp8_params` leaves out.
_PER_TENSOR = InputCast(rule="pow2")
CUDNN = Recipe(
    "cudnn",
    inputs=_PER_TENSOR,
    p_forward=Rounding(scale=256),
    p_backward=Rounding(scale=256),
    ds_for_dq=Rounding(rule="pow2"),
    ds_for_dk=Rounding(rule="pow2"),
    key_tile=256,
    o_format=FP32,
    ds_includes_scale=True,
    fast_accumulator=True,
).with_casts(**dict.fromkeys(OUTPUTS, _PER_TENSOR))

FA3 = replace(
    CUDNN,
    name="fa3",
    inputs=InputCast(E4M3, PER_HEAD, per_kv_head=True),
    casts=(),
    key_tile=128,
    o_format=BF16,
    forward_only=True,
    keys_backward=True,
    key_tiles=((64, 160), (128, 224)),
)

_MX_CHANNELS, _MX_TOKENS, _MX_SQUARE = (
    InputCast(E4M3, block, "mx_rceil") for block in ((1, 1, 32), (32, 1, 1), (32, 1, 32))
)
_MX_KEYS, _MX_QUERIES = (Rounding(block=block, rule="mx_rceil") for block in ((1, 32), (32, 1)))
MXFP8 = Recipe("mxfp8", _MX_SQUARE, _MX_KEYS, _MX_QUERIES, _MX_KEYS, _MX_QUERIES).with_casts(
    v=_MX_CHANNELS, v_for_out=_MX_TOKENS, out_for_delta=_MX_CHANNELS
)
CUDNN_MXFP8 = Recipe(
    "cudnn_mxfp8",
    inputs=_MX_CHANNELS,
    p_forward=Rounding(scale=16),
    p_backward=Rounding(scale=256),
    ds_for_dq=_MX_KEYS,
    ds_for_dk=_MX_QUERIES,
    ds_includes_scale=True,
    delta_from_uncast_dout=True,
).with_casts(**dict.fromkeys(("v_for_out", "q_for_dk", "k_for_dq", "dout_for_dv"), _MX_TOKENS))

_OURS = GENERIC, FP8LAB, FP8LAB_128, FP8LAB_FAST, FP8LAB_TRAIN, BF16_RECIPE, BF16_EAGER
_PRESETS = *_OURS, FA3, ROCM, ROCM_MAIN, CUDNN, MXFP8, CUDNN_MXFP8
RECIPES = {recipe.name: recipe for recipe in _PRESETS}


def as_recipe(recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, str) and recipe in RECIPES:
        return RECIPES[recipe]
    raise ValueError(f"recipe must be a Recipe or one of {', '.join(RECIPES)}, got {recipe!r}")
