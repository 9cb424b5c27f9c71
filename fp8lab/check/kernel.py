"""Run a reference and a kernel on the same inputs, and compare."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ..interop import copy_of, to_numpy
from ..reference import attention, attention_backward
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

    `inputs` and `options` go to both; `ref` gets copies, as numpy if it is one of fp8lab's
    references. `recipe` goes to `ref` alone, as does attention's `sample_heads`.
    `dout` goes to `ref`, and `impl`'s gradients come from
    torch autograd; with `grad="returned"`, `impl` is handed `dout` too and returns them itself.
    `outputs`, such as `("out", "lse", None)`, names the parts of a tuple that `impl` returns.

    With one of fp8lab's references and no inputs, this is `sweep`; `options` may hold its limits.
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
    if _is_ours(impl) and not _is_ours(ref):
        raise TypeError("impl must be the kernel, got fp8lab's reference: the order is (ref, impl)")
    if _is_ours(ref) and not inputs:
        if dout is not None:
            raise TypeError("dout must be left out when inputs are: sweep makes its own")
        return sweep(ref, impl, grad=grad, recipe=recipe, outputs=outputs, **options)
    if grad == "returned" and dout is None:
        raise ValueError("dout must be given with grad='returned', got None")

    if _unwrapped(ref) in (attention, attention_backward):
        if "sample_heads" in options:
            for_ref["sample_heads"] = options.pop("sample_heads")
        like = gpu_array(inputs)
        if like is not None and "like" not in getattr(ref, "keywords", ()):
            ref = partial(ref, like=like)
    copy = to_numpy if _is_ours(ref) else copy_of
    copies = copy(inputs)  # kept to the end: a cast is replayed from its input
    expected = _run_ref(ref, copies, copy(options | for_ref))
    actual = run_kernel(impl, inputs, options, dout, grad, outputs, expected)
    return compare(actual, named(expected, None, "ref's result"))


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, partial):
        function = function.func
    return function


def _is_ours(function: Callable[..., Any]) -> bool:
    return str(getattr(_unwrapped(function), "__module__", "")).startswith("fp8lab.reference.")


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
