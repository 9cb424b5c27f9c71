"""Run a reference and a kernel on the same inputs, and compare."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..interop.arrays import arrays_in, copy_of
from ..reference.contract.arguments import map_leaves, to_float64
from ..reference.contract.expected import Expected
from ..reference.contract.operation import operation_of
from ..reference.cores.models import TensorCore, as_core
from ..reference.numerics.arrays import check_choice
from ..reference.numerics.formats import Format
from ..reference.numerics.quantized import Quantized
from .arrays import compare
from .core import core_of, core_option
from .naming import named
from .offload import gpu_array
from .precision import as_precision
from .recipe import honours_no_recipe
from .report import Report
from .running import gradient_names, labelled, parameters_of, run_kernel
from .sweeping import sweep

_GRADS = ("autograd", "returned")


@honours_no_recipe
def compare_kernel(
    ref: Any,
    impl: Any,
    *inputs: Any,
    dout: Any = None,
    grad: str = "autograd",
    recipe: Any = None,
    outputs: Sequence[str | None] | None = None,
    precision: Format | str | None = None,
    logic: bool | None = None,
    core: TensorCore | str | None = None,
    **options: Any,
) -> Report:
    """Judge `impl` against `ref`: two callables, or two results.

    `ref` is plain torch code, or an `Operation`. `inputs` and `options` go to both; `ref` gets
    copies, as numpy if it is an `Operation`. `recipe` goes to `ref` alone, as do an operation's
    `reference_only` options. With `dout`, gradients come from torch autograd, except that a `ref`
    that takes `dout` returns them itself, and so does `impl` with `grad="returned"`.
    `outputs`, such as `("out", "lse", None)`, names the parts of a tuple that `impl` returns.
    An explicit `recipe=None` reaches an operation for which it means no casts, such as `linear`.

    A kernel in Triton or torch is also run with all rounding switched off, where any difference is
    a bug. `logic=None` does that if it takes only seconds, True insists, and False accepts a
    deliberate approximation. `precision` is the narrowest format that the kernel may round to. By
    default it may use any that shows in the inputs, the results, the reference or its own code.
    `core` is the tensor core to allow for: by default that of the inputs' GPU, or else Hopper's.

    With an `Operation` and no inputs, this is `sweep`; `options` may hold its limits.
    """
    if grad not in _GRADS:
        raise ValueError(f"grad must be 'autograd' or 'returned', got {grad!r}")
    check_choice(logic, (None, True, False), "logic")
    narrowest = as_precision(precision)
    if callable(ref) != callable(impl):
        raise TypeError(
            "ref and impl must both be callables or both be results, "
            f"got {type(ref).__name__} and {type(impl).__name__}"
        )
    if core is not None and callable(impl) and "core" in parameters_of(impl):
        options["core"], core = core, None  # it is the kernel's own argument
    for_ref = {name: x for name, x in (("dout", dout), ("recipe", recipe)) if x is not None}
    if not callable(ref):
        unused = ["inputs"] * bool(inputs) + ["grad"] * (grad != "autograd") + [*for_ref, *options]
        if unused := unused + ["logic"] * bool(logic) + ["core"] * bool(core):
            raise TypeError(f"ref and impl are results, so nothing would use {', '.join(unused)}")
        return compare(labelled(impl, outputs), ref, precision=narrowest)
    operation = operation_of(ref)
    if operation_of(impl) and not operation:
        raise TypeError("impl must be the kernel, got a reference: the order is (ref, impl)")
    if operation and narrowest:
        raise TypeError(f"precision must be left out, as {operation.name} has its own budget")
    in_torch = _has_tensors((inputs, options))
    if logic and not in_torch:
        raise TypeError("inputs must have torch tensors for logic=True")
    if core and not ("core" in operation.reference_only if operation else in_torch):
        raise TypeError("core must be left out, as this reference's budget does not depend on it")
    if operation and not inputs:
        if dout is not None:
            raise TypeError("dout must be left out when inputs are: sweep makes its own")
        return sweep(ref, impl, grad=grad, core=core, outputs=outputs, **for_ref, **options)
    if grad == "returned" and dout is None:
        raise ValueError("dout must be given with grad='returned', got None")

    core = core or (getattr(ref, "keywords", {}).get("core") if operation else None)
    model = as_core(core, default=core_of((inputs, options)))
    if in_torch and not operation:
        from .traced import calls, torch_reference
        from .traced.arguments import Arguments

        for_ref.pop("dout", None)
        reference = calls.Reference(ref, Arguments.of(ref, inputs, options, dout), for_ref)
        kernel = calls.Kernel(impl, reference, grad, outputs)
        report = torch_reference.compare_kernel(kernel, narrowest, logic, model)
        return _warned(_noting_zeros(report, dout, ref), outputs)
    if operation:
        for_ref |= {name: options.pop(name) for name in operation.reference_only if name in options}
        for_ref |= {"core": model} if core else core_option(operation, model)
        like = gpu_array(operation, inputs)
        if like is not None and "like" not in getattr(ref, "keywords", ()):
            ref = partial(ref, like=like)
    copy = operation.copied if operation else copy_of

    def run_ref(inputs: Sequence[Any], options: Mapping[str, Any], dout: Any, **own: Any) -> Any:
        own = for_ref | own | ({} if dout is None else {"dout": dout})
        return _run_ref(ref, copy(inputs), copy({**options, **own}))

    expected = run_ref(inputs, options, dout)
    expected = expected if operation else copy_of(expected)  # the kernel may write the same buffer

    # An operation describes many kernels, so only the gradients that impl returns are asked for.
    # Autograd leaves out only those of inputs that are quantized already, and of constant options.
    of_operation = named(expected, None, "ref's result") if operation else {}
    optional = [
        name
        for name, x in of_operation.items()
        if not getattr(x, "gradient_of", None)
        or (grad == "autograd" and x.gradient_of not in options)
    ]

    def run_impl(inputs: Sequence[Any], options: Mapping[str, Any], dout: Any) -> Any:
        return run_kernel(impl, inputs, options, dout, grad, outputs, expected, operation)

    if not in_torch:
        actual = run_impl(inputs, options, dout)
        report = compare(actual, named(expected, None, "ref's result"), precision=narrowest)
        return _warned(_noting_zeros(report, dout, ref), outputs, optional)
    from .traced import operations
    from .traced.arguments import Arguments

    arguments = Arguments.of(ref, inputs, options, dout)
    # Under a recipe, the exact values are those of the inputs after the recipe's casts.
    plain = operation.without_casts if operation else {}
    given = {name: x.default for name, x in parameters_of(ref).items()} | options | for_ref
    recast = any(given.get(name, x) != x for name, x in plain.items())
    uncast = partial(run_ref, **plain)
    report = operations.compare_kernel(expected, uncast, recast, run_impl, arguments, logic, model)
    return _warned(_noting_zeros(report, dout, ref), outputs, optional)


def expect(
    ref: Callable[..., Any],
    *inputs: Any,
    dout: Any = None,
    precision: Format | str | None = None,
    core: TensorCore | str | None = None,
    **options: Any,
) -> Mapping[str, Expected]:
    """What a kernel should give for these inputs, with a budget, for `compare` and `vis_close`.

    `ref` is plain torch code. The budget is sampled by running it with roundings injected, down to
    `precision`, or by default to the narrowest format in its inputs, its casts and its results.
    With `dout`, the gradients follow the outputs. The samples are seeded, so a verdict repeats.
    `core` is as in `compare_kernel`.
    """
    narrowest = as_precision(precision)
    if not callable(ref) or operation_of(ref):
        kind = "an Operation, which gives its own budget when called" if callable(ref) else None
        raise TypeError(f"ref must be a torch function or module, got {kind or type(ref).__name__}")
    if not _has_tensors((inputs, options)):
        raise TypeError("inputs must have torch tensors, as only torch code can be traced")
    from .traced import calls, torch_reference
    from .traced.arguments import Arguments

    reference = calls.Reference(ref, Arguments.of(ref, inputs, options, dout), {})
    return torch_reference.expect(reference, narrowest, as_core(core, core_of((inputs, options))))


def _warned(
    report: Report, outputs: Sequence[str | None] | None, optional: Collection[str] = ()
) -> Report:
    """A passing `check()` prints nothing, so a result that the kernel lacks gets a warning."""
    missing = [name for name in report.not_checked if name.split(".")[0] not in optional]
    if missing and report.ok and outputs is None:
        warnings.warn(
            f"ref gives {', '.join(missing)} and impl does not, so that was not checked. If this "
            "is meant, name the parts of impl's tuple with outputs=",
            stacklevel=4,
        )
    return report


def _noting_zeros(report: Report, dout: Any, ref: Any) -> Report:
    """Any backward pass that is linear gives zeros for a `dout` of zeros."""
    if dout is None or not report.ok:
        return report
    expected = {name: x.expected for name, x in report.tensors.items()}
    gradients = gradient_names(expected, operation_of(ref), ref)
    if any(expected[name].exact.any() for name in gradients):  # as through a dlse
        return report
    values: list[Any] = []
    map_leaves(to_float64(dout), values.append)
    if any(np.any(x.dequantize() if isinstance(x, Quantized) else x) for x in values):
        return report
    note = "the gradients were not judged, as dout is all zeros: pass random values"
    return replace(report, notes=(note, *report.notes))


def _has_tensors(arguments: Any) -> bool:
    return any(hasattr(x, "detach") for x in arrays_in(arguments))


def _run_ref(ref: Callable[..., Any], inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    try:
        return ref(*inputs, **options)
    except TypeError as error:
        if "unexpected keyword argument 'dout'" not in str(error):
            raise
        raise TypeError(
            "ref must take dout and return the gradients after its output, as fp8lab's "
            "references do. Autograd gives them only for a reference in torch"
        ) from error
