"""Run a reference and a kernel on the same inputs, and compare."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ..interop import copy_of, to_numpy
from ..interop.autograd import gradients, with_leaves
from .arrays import compare
from .naming import is_sequence_of_tensors, named
from .report import Report

_GRADS = ("autograd", "returned")


def compare_kernel(
    ref: Any,
    impl: Any,
    *inputs: Any,
    dout: Any = None,
    grad: str = "autograd",
    recipe: Any = None,
    outputs: Sequence[str | None] | None = None,
    **options: Any,
) -> Report:
    """Judge `impl` against `ref`: two callables, or two results.

    `inputs` and `options` go to both; `ref` gets copies, as numpy if it is one of fp8lab's
    references. `recipe` goes to `ref` alone. `dout` goes to `ref`, and `impl`'s gradients come from
    torch autograd; with `grad="returned"`, `impl` is handed `dout` too and returns them itself.
    `outputs`, such as `("out", "lse", None)`, names the parts of a tuple that `impl` returns.
    """
    if grad not in _GRADS:
        raise ValueError(f"grad must be 'autograd' or 'returned', got {grad!r}")
    if callable(ref) != callable(impl):
        raise TypeError(
            "ref and impl must both be callables or both be results, "
            f"got {type(ref).__name__} and {type(impl).__name__}"
        )
    for_ref = {name: x for name, x in (("dout", dout), ("recipe", recipe)) if x is not None}
    if not callable(ref):
        unused = ["inputs"] * bool(inputs) + ["grad"] * (grad != "autograd") + [*for_ref, *options]
        if unused:
            raise TypeError(f"ref and impl are results, so nothing would use {', '.join(unused)}")
        return compare(_labelled(impl, outputs), ref)
    if _is_ours(impl) and not _is_ours(ref):
        raise TypeError("impl must be the kernel, got fp8lab's reference: the order is (ref, impl)")
    if _is_ours(ref) and not inputs:
        raise TypeError("inputs must be given, as in compare_kernel(ref, impl, q, k, v), got none")
    if grad == "returned" and dout is None:
        raise ValueError("dout must be given with grad='returned', got None")

    copy = to_numpy if _is_ours(ref) else copy_of
    expected = _run_ref(ref, copy(inputs), copy(options | for_ref))
    wanted = named(expected, None, "ref's result")
    if dout is None:
        return compare(_labelled(impl(*inputs, **options), outputs), wanted)
    if grad == "returned":
        result = _labelled(impl(*inputs, **options, dout=dout), outputs)
        _check_has_gradients(result, expected, list(wanted))
        return compare(result, wanted)

    with with_leaves(inputs) as (arguments, leaves):
        names = _gradient_names(expected, list(wanted), len(leaves))
        result = _labelled(impl(*arguments, **options), outputs)
        actual = named(result, [name for name in wanted if name not in names], "impl's result")
        first = next(iter(wanted))
        if first not in actual:
            raise ValueError(f"impl must return {first!r} for its gradients, got {list(actual)}")
        actual.update(zip(names, gradients(actual[first], leaves, dout), strict=True))
    return compare(actual, wanted)


def _is_ours(function: Callable[..., Any]) -> bool:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__module__", "")).startswith("fp8lab.reference.")


def _run_ref(ref: Callable[..., Any], inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    try:
        return ref(*inputs, **options)
    except TypeError as error:
        if "unexpected keyword argument 'dout'" not in str(error):
            raise
        raise TypeError(
            "ref must take dout and return the gradients after its output, as "
            "reference.attention does; autograd is used for impl alone"
        ) from error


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


def _labelled(result: Any, outputs: Sequence[str | None] | None) -> Any:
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


def _gradient_names(expected: Any, names: list[str], count: int) -> list[str]:
    """A mapping's names that start with "d", or a sequence's last parts, in the inputs' order."""
    if isinstance(expected, Mapping):
        found = [name for name in names[1:] if name.startswith("d")]
    else:
        found = names[1:][-count:]
    if len(found) != count:
        raise ValueError(
            f"ref must return a gradient for each of the {count} float tensors in inputs, "
            f"got {', '.join(found) or 'none'}"
        )
    return found
