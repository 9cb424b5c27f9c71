"""Run a kernel, and name its results and gradients as the reference does."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ..interop.autograd import gradients, with_leaves
from ..reference.contract.operation import Operation
from .naming import is_sequence_of_tensors, named, named_like

# Results of a forward pass whose names start as those of gradients do.
_NO_GRADIENTS = ("descale", "delta", "denom", "dequant", "dist", "drop")


def run_kernel(
    impl: Callable[..., Any],
    inputs: Sequence[Any],
    options: Mapping[str, Any],
    dout: Any,
    grad: str,
    outputs: Sequence[str | None] | None,
    expected: Any,
    operation: Operation | None,
    wrap_errors_in: type[Exception] | None = None,
) -> Any:
    """The kernel's results, followed by its gradients if `dout` is given.

    `grad` and `outputs` are those of `compare_kernel`, and `expected` is the reference's result.
    With `wrap_errors_in`, an exception from the kernel is raised as the cause of one of that type.
    """

    def guarded(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if wrap_errors_in is None:
                raise
            raise wrap_errors_in from error

    references = named(expected, None, "ref's result")
    wanted = list(references)
    if dout is None:
        return labelled(guarded(impl, *inputs, **options), outputs)
    if grad == "returned":
        result = labelled(guarded(impl, *inputs, **options, dout=dout), outputs)
        of_gradients = gradient_names(references, operation, impl)
        if isinstance(expected, Mapping):
            check_has_gradients(result, references, of_gradients)
        elif outputs is None:
            check_has_gradients(result, references, ())
        return result

    # An operation's keyword such as dlse is the gradient that arrives at another of its outputs.
    douts, options = {wanted[0]: dout}, dict(options)
    for name in wanted[1:] if operation else ():
        if (arriving := options.pop(f"d{name}", None)) is not None:
            douts[name] = arriving
    of_options = option_gradients(references, options)
    with with_leaves([*inputs, *(options[x] for x in of_options.values())]) as (given, leaves):
        arguments = given[: len(inputs)]
        keywords = options | dict(zip(of_options.values(), given[len(inputs) :], strict=True))
        is_leaf = [any(x is leaf for leaf in leaves) for x in arguments]
        names = _gradients_of_leaves(expected, references, operation, is_leaf, impl)
        names += of_options
        result = labelled(guarded(impl, *arguments, **keywords), outputs)
        forward = {name: x for name, x in references.items() if name not in names}
        actual = named_like(result, forward, "impl's result")
        if missing := [name for name in douts if name not in actual]:
            raise ValueError(
                f"impl must return {missing[0]!r} for its gradients, got {list(actual)}"
            )
        found = guarded(gradients, [actual[name] for name in douts], leaves, list(douts.values()))
    # An input that the kernel gives no gradient has one of zeros. But many kernels take an option
    # such as a bias for a constant, so that is only expected of one that asks for a gradient.
    constant = [name for name, x in of_options.items() if not options[x].requires_grad]
    return actual | {
        name: leaf.new_zeros(leaf.shape) if x is None else x
        for name, leaf, x in zip(names, leaves, found, strict=True)
        if name and not (x is None and name in constant)
    }


def option_gradients(references: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, str]:
    """The gradients that autograd can give of keyword arguments, each with its keyword."""
    keywords = {name: getattr(x, "gradient_of", None) or "" for name, x in references.items()}
    return {
        name: keyword
        for name, keyword in keywords.items()
        if hasattr(options.get(keyword), "detach") and options[keyword].is_floating_point()
    }


def check_has_gradients(
    result: Any, references: Mapping[str, Any], wanted: Collection[str]
) -> None:
    """Without this, a check of the backward pass could pass on the forward's results alone."""
    given, names = named_like(result, references, "impl's result"), list(references)
    if (
        isinstance(result, list | tuple)
        and not hasattr(result, "_fields")
        and len(result) < len(names)
    ):
        raise ValueError(
            f"outputs must name impl's {len(result)} parts, "
            f"as they are not all of {', '.join(names)}"
        )
    if isinstance(result, Mapping) or hasattr(result, "_fields"):
        listed = list(getattr(result, "_fields", result))
    else:
        listed = names if isinstance(result, list | tuple) else []
    if missing := [name for name in wanted if name in listed and name not in given]:
        raise ValueError(
            f"impl must return the gradients that it names, got None for {', '.join(missing)}. "
            "To leave one unchecked, give None as its name in outputs"
        )
    if wanted and not given.keys() & set(wanted):
        raise ValueError(
            f"impl must return one or more of {', '.join(wanted)} with grad='returned', "
            f"got {', '.join(given) or 'nothing'}"
        )


def labelled(result: Any, outputs: Sequence[str | None] | None) -> Any:
    """A kernel's tuple as a mapping, by the names that the user gave in `outputs`."""
    if outputs is None:
        return result
    names = [name for name in outputs if name]
    if isinstance(outputs, str) or len(set(names)) < len(names):
        raise ValueError(f"outputs must be a tuple of different names or None, got {outputs!r}")
    if isinstance(result, Mapping):
        raise ValueError("outputs names the parts of a tuple, but impl gave a mapping")
    parts = result if is_sequence_of_tensors(result) else (result,)
    if len(parts) != len(outputs):
        raise ValueError(f"outputs must name each of impl's {len(parts)} parts, got {outputs!r}")
    return {name: part for name, part in zip(outputs, parts, strict=True) if name}


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    """Those of a function, or of a module's `forward`. A built-in function may show none."""
    try:
        return inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):
        return {}


def gradient_names(
    references: Mapping[str, Any], operation: Operation | None, impl: Any
) -> list[str]:
    """The names of the gradients. A plain function marks them by starting their names with "d"."""
    if operation:
        return [name for name, x in references.items() if getattr(x, "gradient_of", None)]
    inputs = parameters_of(impl)
    return [
        name
        for name in list(references)[1:]
        if name.startswith("d") and (name[1:] in inputs or not name.startswith(_NO_GRADIENTS))
    ]


def _gradients_of_leaves(
    expected: Any,
    references: Mapping[str, Any],
    operation: Operation | None,
    is_leaf: list[bool],
    impl: Any,
) -> list[str]:
    """The name of each float input's gradient, or "" if the operation has none for it."""
    count, found = sum(is_leaf), gradient_names(references, operation, impl)
    if operation and found:
        by_input = {references[name].gradient_of: name for name in found}
        pairs = zip(operation.parameters, is_leaf, strict=False)
        found = [by_input.get(parameter, "") for parameter, leaf in pairs if leaf]
    elif not isinstance(expected, Mapping):  # in a tuple, the gradients come last
        found = list(references)[1:][-count:]
    elif len(found) == len(is_leaf):  # inputs that are quantized already get none
        found = [name for name, leaf in zip(found, is_leaf, strict=True) if leaf]
    if len(found) != count:
        raise ValueError(
            f"ref must return a gradient for each of the {count} float tensors in inputs, "
            f"got {', '.join(found) or 'none'}"
        )
    return found
