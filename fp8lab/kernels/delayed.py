"""Attention under delayed scaling: cast with the scales that earlier steps' amaxes call for."""

from __future__ import annotations

from typing import Any

import torch

from ..reference.numerics.delayed import DelayedScaling
from ..reference.ops.attention.cudnn import BACKWARD_AMAXES, SUFFIXES, check_params
from ..reference.ops.attention.recipes import Recipe, as_recipe
from .attn.api import attention
from .device import check_float_tensor

# P keeps the recipe's scale. The forward casts it before normalising, where its amax is always 1,
# so a scale from `amax_s`, which is that of the normalised P, would clip it.
TENSORS = ("q", "k", "v", "out", "dout", "dq", "dk", "dv", "ds")
_OF_FORWARD = 4


class DelayedScalingAttention(torch.nn.Module):
    """`attention` for training, with cuDNN's `fp8_params` kept up to date on the device.

    Each call, and its backward, notes its amaxes. Call `update()` after each optimizer step to
    turn them into the next scales, by the rule of `reference.DelayedScaling`. Until an update
    has found every amax positive and finite, each tensor is scaled by its own, and `update` waits
    for the device. `scale`, `amax` and `history` go by `TENSORS` on
    their last axis.
    """

    scale: torch.Tensor
    forward_amax: torch.Tensor
    backward_amax: torch.Tensor
    history: torch.Tensor
    top: torch.Tensor

    def __init__(
        self,
        recipe: Recipe | str = "cudnn",
        *,
        history_length: int = 1024,
        margin: float = 0,
        algorithm: str = "max",
    ) -> None:
        super().__init__()
        self.recipe = as_recipe(recipe)
        check_params({}, self.recipe)
        self.rule = DelayedScaling(
            history_length=history_length, margin=margin, algorithm=algorithm
        )
        casts = [None if name == "ds" else self.recipe.cast_of(name) for name in TENSORS]
        formats = [cast.element if cast else self.recipe.ds_for_dq.format for cast in casts]
        self.register_buffer("top", torch.tensor([f.max for f in formats]), persistent=False)
        self.register_buffer("scale", torch.ones(len(TENSORS)))
        self.register_buffer("forward_amax", torch.zeros(_OF_FORWARD))
        self.register_buffer("backward_amax", torch.zeros(len(TENSORS) - _OF_FORWARD))
        self.register_buffer("history", torch.zeros(history_length, len(TENSORS)))
        self.calibrated = False

    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> Any:
        """The options are those of `attention`. In eval mode nothing is noted."""
        for name, x in (("q", q), ("k", k), ("v", v)):
            check_float_tensor(x, name)
            if x.device != self.scale.device:
                raise ValueError(
                    f"{name} must be on the module's {self.scale.device}, got {x.device}"
                )
        params = self.fp8_params()
        if not self.training:
            return attention(q, k, v, recipe=self.recipe, fp8_params=params, **options)
        learning = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
        if learning:
            placeholders = _Placeholders.apply(q, k, v, self.backward_amax)
            params.update(zip(BACKWARD_AMAXES, placeholders[1:], strict=True))
        wanted = options.pop("return_amax", False)
        out, *rest = attention(
            q, k, v, recipe=self.recipe, fp8_params=params, return_amax=True, **options
        )
        amaxes = torch.stack([*map(_amax_of, (q, k, v)), rest[-1]])
        _raise_to(self.forward_amax, amaxes)
        out = out + 0 * amaxes.amax()  # the casts clip an Inf, which must not go unseen
        out = _WithAmaxOfGradient.apply(out, placeholders[0]) if learning else out
        results = out, *(rest if wanted else rest[:-2])
        return results if len(results) > 1 else out

    @property
    def amax(self) -> torch.Tensor:
        """The amaxes noted since the last update."""
        return torch.cat([self.forward_amax, self.backward_amax])

    def fp8_params(self) -> dict[str, torch.Tensor]:
        """The present scales under cuDNN's names; none until it is calibrated."""
        if not self.calibrated:
            return {}
        params = {}
        for name, scale, descale in zip(TENSORS, self.scale.clone(), 1 / self.scale, strict=True):
            is_input = name in ("q", "k", "v", "dout")
            params[f"{'de' * is_input}scale_{SUFFIXES[name]}"] = descale if is_input else scale
        return params

    @torch.no_grad()
    def update(self) -> None:
        """End a step. A scale stays as it was while its amax is 0, Inf or NaN."""
        self.history.copy_(torch.cat([self.history[1:], self.amax[None]]))
        self.forward_amax.zero_()
        self.backward_amax.zero_()
        largest = self.history.nan_to_num(0, torch.inf).amax(0)  # NaN is skipped
        amax = largest if self.rule.algorithm == "max" else self.history[-1]
        scale = (self.top / amax / 2.0**self.rule.margin).clamp_max(torch.finfo(amax.dtype).max)
        usable = (amax > 0) & amax.isfinite()
        self.scale.copy_(scale.where(usable, self.scale))
        if not self.calibrated:
            self.calibrated = bool(usable.all())
            if not self.calibrated:
                self.history.zero_()

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """The buffers follow the model to a device, and stay float32."""
        return super()._apply(lambda x: x.to(fn(x).device), recurse)

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self.calibrated)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.calibrated = bool(state)


class _Placeholders(torch.autograd.Function):
    """Zeros whose gradients are amaxes, which the backward notes in `amax`. They hang on q, k and
    v, so that any backward pass that reaches one of those runs this one."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, amax: torch.Tensor) -> torch.Tensor:
        ctx.amax = amax  # not saved for backward: other calls write to it in between
        return torch.zeros_like(amax)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, ...]:
        _raise_to(ctx.amax, grad)
        return None, None, None, None


class _WithAmaxOfGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, placeholder: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        amax = _amax_of(grad)
        return grad + 0 * amax, amax


def _amax_of(x: torch.Tensor) -> torch.Tensor:
    if not x.numel():
        return x.new_zeros((), dtype=torch.float32)
    return torch.linalg.vector_norm(x.detach(), torch.inf).float()


def _raise_to(slot: torch.Tensor, amax: torch.Tensor) -> None:
    slot.copy_(torch.maximum(slot, amax))
