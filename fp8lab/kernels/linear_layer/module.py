"""`kernels.Linear`, and `kernels.convert`, which makes a model's layers into it."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import Tensor, nn

from ...reference.ops.linear.recipes import LinearRecipe
from .casts import kernel_recipe
from .function import linear

Model = TypeVar("Model", bound=nn.Module)


class Linear(nn.Linear):
    """`torch.nn.Linear` with the same parameters and state dict, computed by `kernels.linear`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        recipe: LinearRecipe | str = "rowwise",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = kernel_recipe(recipe)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, recipe=self.recipe)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={getattr(self.recipe, 'name', self.recipe)}"


def convert(
    model: Model, recipe: LinearRecipe | str = "rowwise", skip: Iterable[str] | str = ()
) -> Model:
    """Make each `torch.nn.Linear` of the model a `kernels.Linear`, in place, and return the model.

    The modules stay the same objects, so parameters, ties, hooks and optimizers are untouched.
    `skip` names modules to leave, with all inside them: by any run of the parts of a dotted name,
    such as "lm_head" or "layers.0", with `*` as a wildcard.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    recipe, skipped, left = kernel_recipe(recipe), set(), []
    layers = [x for x in model.named_modules(remove_duplicate=False) if isinstance(x[1], nn.Linear)]
    if not layers:
        raise ValueError(f"model must have a torch.nn.Linear, and {type(model).__name__} has none")
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold the names of modules, got {type(pattern).__name__}")
        found = {id(x) for name, x in layers if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not found:
            raise ValueError(
                f"skip must name modules that hold a Linear, such as {layers[-1][0]!r}, "
                f"got {pattern!r}"
            )
        skipped |= found
    for name, layer in layers:
        if id(layer) in skipped:
            continue
        if type(layer) in (nn.Linear, Linear) and "forward" not in vars(layer):
            layer.__class__ = Linear
            vars(layer)["recipe"] = recipe
        else:
            left.append(name or "the model itself")
    if left:
        listed = ", ".join(left if len(left) <= 3 else [*left[:3], f"and {len(left) - 3} more"])
        warnings.warn(
            f"convert has left {listed}: a subclass of torch.nn.Linear, or a layer whose forward "
            "was replaced, may compute something else. Name them in skip if this is meant",
            stacklevel=2,
        )
    return model
