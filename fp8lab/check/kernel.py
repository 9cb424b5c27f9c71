"""Run a reference and a kernel on the same inputs, and compare."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ..interop import copy_of
from ..reference.contract.operation import operation_of
from .arrays import compare
from .naming import named
from .offload import gpu_array
from .report import Report
from .running import labelled, run_kernel
from .sweeping import sweep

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

    `inputs` and `options` go to both; `ref` gets copies, as numpy if it is an `Operation`.
    `recipe` goes to `ref` alone, as do an operation's `reference_only` options. `dout` goes to
    `ref`, and `impl`'s gradients come from torch autograd;
    with `grad="returned"`, `impl` is handed `dout` too and returns them itself.
    `outputs`, such as `("out", "lse", None)`, names the parts of a tuple that `impl` returns.

    With an `Operation` and no inputs, this is `sweep`; `options` may hold its limits.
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
        return compare(labelled(impl, outputs), ref)
    operation = operation_of(ref)
    if operation_of(impl) and not operation:
        raise TypeError("impl must be the kernel, got a reference: the order is (ref, impl)")
    if operation and not inputs:
        if dout is not None:
            raise TypeError("dout must be left out when inputs are: sweep makes its own")
        return sweep(ref, impl, grad=grad, recipe=recipe, outputs=outputs, **options)
    if grad == "returned" and dout is None:
        raise ValueError("dout must be given with grad='returned', got None")

    if operation:
        for_ref |= {name: options.pop(name) for name in operation.reference_only if name in options}
        like = gpu_array(operation, inputs)
        if like is not None and "like" not in getattr(ref, "keywords", ()):
            ref = partial(ref, like=like)
    copy = operation.copied if operation else copy_of
    expected = _run_ref(ref, copy(inputs), copy(options | for_ref))
    actual = run_kernel(impl, inputs, options, dout, grad, outputs, expected, operation)
    return compare(actual, named(expected, None, "ref's result"))


def _run_ref(ref: Callable[..., Any], inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    try:
        return ref(*inputs, **options)
    except TypeError as error:
        if "unexpected keyword argument 'dout'" not in str(error):
            raise
        raise TypeError(
            "ref must take dout and return the gradients after its output, as "
            "fp8lab's references do; autograd is used for impl alone"
        ) from error
