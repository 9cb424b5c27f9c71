"""One call of attention: what it asks for, and its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, dtype

from ...reference.ops.attention.options import Options
from ...reference.ops.attention.shapes import AttentionShape


@dataclass(frozen=True)
class Call:
    """All but the tensors. It has no reference to them, so it may serve many calls."""

    shape: AttentionShape
    options: Options
    recipe: str  # the recipe's `text`
    dtype: dtype  # of the results
    # Each input's use, and how it arrived: as "float", as codes of the FP8 format so named, or
    # restored to floats from blocks with "e8m0" scales or from other "blocks".
    formats: tuple[tuple[str, str], ...]
    training: bool  # the forward saves what the backward needs
    return_amax: bool
    return_codes: bool  # results that the recipe casts to FP8 are not restored to `dtype`
    check_seqlens: bool
    differentiable_lse: bool = False
    dbias: bool = False  # the backward finds the gradient of the bias
    dsinks: bool = False


class Scaled(NamedTuple):
    """Floats come with a descale if `fp8_params` fixes the one that they must be cast with."""

    data: Tensor
    descale: Tensor | None = None


class Tensors(NamedTuple):
    inputs: dict[str, Scaled]  # q, k, v, dout and out, and any second copies, by use
    params: dict[str, Tensor]  # `fp8_params`
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    alibi_slopes: Tensor | None = None
    dropout_seed: Tensor | None = None
    lse: Tensor | None = None
    delta: Tensor | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    sinks: Tensor | None = None
    dlse: Tensor | None = None
    saved: Tensor | None = None  # what a forward pass has kept for its backward

    @property
    def first(self) -> Tensor:
        """Any input, for its device."""
        return next(iter(self.inputs.values())).data


_SINGLE = Tensors._fields[2:]  # those that are one tensor or None


def flat(tensors: Tensors) -> tuple[str, list[Tensor]]:
    """Names and a list, as autograd and the custom ops take tensors."""
    named = {name: x for name, x in zip(_SINGLE, tensors[2:], strict=True) if x is not None}
    for use, (data, descale) in tensors.inputs.items():
        named[f"input.{use}"] = data
        if descale is not None:
            named[f"descale.{use}"] = descale
    named.update({f"param.{name}": x for name, x in tensors.params.items()})
    return " ".join(named.keys()), list(named.values())


def from_flat(names: str, tensors: Sequence[Tensor]) -> Tensors:
    kinds: dict[str, dict[str, Tensor]] = {"": {}, "input": {}, "descale": {}, "param": {}}
    for path, x in zip(names.split(), tensors, strict=True):
        kind, _, name = path.rpartition(".")
        kinds[kind][name] = x
    inputs = {use: Scaled(x, kinds["descale"].get(use)) for use, x in kinds["input"].items()}
    return Tensors(inputs, kinds["param"], **kinds[""])


class Forward(NamedTuple):
    """The results of a forward pass, with None for those that the call does not ask for."""

    out: Tensor
    descale: Tensor | None
    lse: Tensor
    amax_s: Tensor | None
    amax_o: Tensor | None
    saved: Tensor | None
    cu_seqlens_q: Tensor | None  # copies on the device, so that the backward sees the same
    cu_seqlens_k: Tensor | None


class Backward(NamedTuple):
    """The results of a backward pass. The amaxes have cuDNN's names."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dq_descale: Tensor | None
    dk_descale: Tensor | None
    dv_descale: Tensor | None
    amax_dQ: Tensor | None
    amax_dK: Tensor | None
    amax_dV: Tensor | None
    amax_dP: Tensor | None
    dbias: Tensor | None
    dsinks: Tensor | None
