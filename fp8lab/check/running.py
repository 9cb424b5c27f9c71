"""Run a kernel, and name its results and gradients as the reference does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..interop.autograd import gradients, with_leaves
from .naming import is_sequence_of_tensors, named


def run_kernel(
    impl: Callable[..., Any],
    inputs: Sequence[Any],
    options: Mapping[str, Any],
    dout: Any,
    grad: str,
    outputs: Sequence[str | None] | None,
    expected: Any,
    wrapper: type[Exception] | None = None,
) -> Any:
    """With a `wrapper`, an exception from the kernel is raised as the cause of one of those."""

    def guarded(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if wrapper is None:
                raise
            raise wrapper from error

    wanted = list(named(expected, None, "ref's result"))
    if dout is None:
        return labelled(guarded(impl, *inputs, **options), outputs)
    if grad == "returned":
        result = labelled(guarded(impl, *inputs, **options, dout=dout), outputs)
        _check_has_gradients(result, expected, wanted)
        return result

    with with_leaves(inputs) as (arguments, leaves):
        is_leaf = [any(x is leaf for leaf in leaves) for x in arguments]
        names = _gradient_names(expected, wanted, is_leaf)
        result = labelled(guarded(impl, *arguments, **options), outputs)
        actual = named(result, [name for name in wanted if name not in names], "impl's result")
        if wanted[0] not in actual:
            raise ValueError(
                f"impl must return {wanted[0]!r} for its gradients, got {list(actual)}"
            )
        found = guarded(gradients, actual[wanted[0]], leaves, dout)
    return actual | dict(zip(names, found, strict=True))


def _check_has_gradients(result: Any, expected: Any, names: list[str]) -> None:
    """Else a check of the backward pass could pass on the forward's results alone."""
    if not isinstance(expected, Mapping):
        return
    given = named(result, names, "impl's result")
    if (
        isinstance(result, list | tuple)
        and not hasattr(result, "_fields")
        and len(result) < len(names)
    ):
        raise ValueError(
            f"outputs must name impl's {len(result)} parts, "
            f"as they are not all of {', '.join(names)}"
        )
    wanted = [name for name in names[1:] if name.startswith("d")]
    if wanted and not given.keys() & set(wanted):
        raise ValueError(
            f"impl must return one or more of {', '.join(wanted)} with grad='returned', "
            f"got {', '.join(given) or 'nothing'}"
        )


def labelled(result: Any, outputs: Sequence[str | None] | None) -> Any:
    if outputs is None:
        return result
    if isinstance(outputs, str) or len(set(filter(None, outputs))) < len([*filter(None, outputs)]):
        raise ValueError(f"outputs must be a tuple of different names or None, got {outputs!r}")
    if isinstance(result, Mapping):
        raise ValueError("outputs names the parts of a tuple, but impl gave a mapping")
    parts = result if is_sequence_of_tensors(result) else (result,)
    if len(parts) != len(outputs):
        raise ValueError(f"outputs must name each of impl's {len(parts)} parts, got {outputs!r}")
    return {name: part for name, part in zip(outputs, parts, strict=True) if name}


def _gradient_names(expected: Any, names: list[str], is_leaf: list[bool]) -> list[str]:
    """A mapping's names that start with "d", or a sequence's last parts, in the inputs' order."""
    count = sum(is_leaf)
    if isinstance(expected, Mapping):
        found = [name for name in names[1:] if name.startswith("d")]
        if len(found) == len(is_leaf):  # inputs that are quantized already get none
            found = [name for name, leaf in zip(found, is_leaf, strict=True) if leaf]
    else:
        found = names[1:][-count:]
    if len(found) != count:
        raise ValueError(
            f"ref must return a gradient for each of the {count} float tensors in inputs, "
            f"got {', '.join(found) or 'none'}"
        )
    return found
