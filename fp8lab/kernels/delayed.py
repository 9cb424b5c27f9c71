"""Attention under delayed scaling: cast with the scales that earlier steps' amaxes call for."""

from __future__ import annotations

from typing import Any

import torch

from ..reference.attn.params import BACKWARD_AMAXES, SUFFIXES, check_params
from ..reference.delayed import DelayedScaling
from ..reference.recipes import Recipe, as_recipe
from .attn.op import attention
from .attn.scaling import amax_of

# P keeps the recipe's scale. The forward casts it before normalising, where its amax is always 1,
# so a scale from `amax_s`, which is that of the normalised P, would clip it.
TENSORS = ("q", "k", "v", "out", "dout", "dq", "dk", "dv", "ds")
_OF_FORWARD = 4


class DelayedScalingAttention(torch.nn.Module):
    """`attention` for training, with cuDNN's `fp8_params` kept up to date on the device.

    Each call, and its backward, notes its amaxes. Call `update()` after each optimizer step to
    turn them into the next scales, by the rule of `reference.DelayedScaling`. Until the first
    update, each tensor is scaled by its own amax. The buffers `scale`, `amax` and `history` go by
    `TENSORS` on their last axis, and must stay float32.
    """

    scale: torch.Tensor
    amax: torch.Tensor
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
        self.register_buffer("amax", torch.zeros(len(TENSORS)))
        self.register_buffer("history", torch.zeros(history_length, len(TENSORS)))
        self.calibrated = False

    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> Any:
        """The options are those of `attention`. In eval mode nothing is noted."""
        if self.scale.dtype != torch.float32:
            raise TypeError(f"the module's buffers must be float32, got {self.scale.dtype}")
        params = self.fp8_params()
        if not self.training:
            return attention(q, k, v, recipe=self.recipe, fp8_params=params, **options)
        of_dout, of_gradients = self.amax[_OF_FORWARD], self.amax[_OF_FORWARD + 1 :]
        anchor = torch.zeros_like(of_gradients).requires_grad_()
        params.update(zip(BACKWARD_AMAXES, _Noted.apply(anchor, of_gradients), strict=True))
        wanted = options.pop("return_amax", False)
        out, *rest = attention(
            q, k, v, recipe=self.recipe, fp8_params=params, return_amax=True, **options
        )
        _raise_to(self.amax[:_OF_FORWARD], torch.stack([*map(amax_of, (q, k, v)), rest[-1]]))
        results = _Noted.apply(out, of_dout), *(rest if wanted else rest[:-2])
        return results if len(results) > 1 else results[0]

    def fp8_params(self) -> dict[str, torch.Tensor]:
        """The present scales under cuDNN's names; none before the first update."""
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
        self.amax.zero_()
        amax = self.history.amax(0) if self.rule.algorithm == "max" else self.history[-1]
        scale = (self.top / amax / 2.0**self.rule.margin).clamp_max(torch.finfo(amax.dtype).max)
        self.scale.copy_(scale.where((amax > 0) & amax.isfinite(), self.scale))
        self.calibrated = True

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self.calibrated)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.calibrated = bool(state)


class _Noted(torch.autograd.Function):
    """The identity. Its backward raises `slot` to the gradient, or to its amax for one number."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, slot: torch.Tensor) -> torch.Tensor:
        ctx.slot = slot  # not saved for backward: other calls write to it in between
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        _raise_to(ctx.slot, grad if ctx.slot.ndim else amax_of(grad))
        return grad, None


def _raise_to(slot: torch.Tensor, amax: torch.Tensor) -> None:
    slot.copy_(torch.maximum(slot, amax))
