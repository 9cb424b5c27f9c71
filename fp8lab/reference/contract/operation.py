"""`Operation`: all that fp8lab needs to know in order to check the kernels of one computation."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..numerics.arrays import Array
from ..numerics.quantized import Quantized
from .arguments import as_arguments, to_float64, to_numpy
from .cases import Cases, ListedCases
from .casting import check_cast, code_for_code, with_cast, with_descales
from .expected import Expected
from .fault import Catalogue, Fault, Places, Rerun, Sample

# fp8lab's own operations, which a stored `Case` refers to by name.
BUILT_IN: dict[str, Operation] = {}


@dataclass(frozen=True)
class Output:
    """One of an operation's results, with the names of its `axes`.

    If the kernel quantizes it, `cast` holds the keywords of `quantize`; the operation's `exact` and
    `noise` then describe the value before the cast, and the kernel's descales are judged too.
    `gradient_of` names the input of which it is the gradient.
    """

    axes: Sequence[str] | None = None
    cast: Mapping[str, Any] | None = None
    gradient_of: str | None = None

    def __post_init__(self) -> None:
        if self.cast is not None:
            check_cast(self.cast)


@dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """A computation whose kernels can be checked. Calling it gives an `Expected` for each output.

    exact: `exact(*inputs, **options)` gives float64 arrays by name. It gets its arrays in float64,
        and takes `dout=` if some outputs are gradients.
    outputs: an `Output` for each name.
    noise: `noise(values, *inputs, **options)` gives, by name, an `Expected` or an array of standard
        deviations. An output that it leaves out gets the budget of float32 arithmetic.
    faults: a list of `Fault`, or a function of the arguments that gives one.
    cases, inputs: sizes to sweep, and `inputs(rng, **sizes)`, which draws a tuple of inputs. That
        may end with a dict of options.
    smaller: `smaller(**sizes)` gives the sizes to shrink a failing case to. By default each integer
        is lowered in turn.
    crop: `crop(place, *inputs, **options)` gives the arguments that compute just one slice, in the
        form that `inputs` does. It makes faults cheap to try.
    reference_only: options that `compare_kernel` does not pass on to the kernel.
    without_casts: the options under which an operation that casts its inputs casts none. A kernel
        that is run with its rounding off is compared with that.
    aliases: other names that inputs, outputs and options have in people's dumps.
    cost: `cost(*inputs)` estimates the work from the inputs' shapes. An operation that has it takes
        a CuPy array as `like=`, and `compare_kernel` then computes large problems on the GPU.
    """

    name: str
    exact: Callable[..., Any]
    outputs: Mapping[str, Output] = field(default_factory=dict)
    noise: Callable[..., Any] | None = None
    faults: Iterable[Fault] | Callable[..., Iterable[Fault]] = ()
    cases: Sequence[Mapping[str, Any]] | Cases = ()
    inputs: Callable[..., Any] | None = None
    smaller: Callable[..., Iterable[Mapping[str, Any]]] | None = None
    crop: Callable[..., Any] | None = None
    _: KW_ONLY
    reference_only: Sequence[str] = ()
    without_casts: Mapping[str, Any] = field(default_factory=dict)
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    cost: Callable[..., int] | None = None

    def __post_init__(self) -> None:
        for name in ("exact", "noise", "inputs", "smaller", "crop"):
            given = getattr(self, name)
            if not callable(given) and (given is not None or name == "exact"):
                raise TypeError(f"{name} must be callable, got {type(given).__name__}")
        if not all(isinstance(x, Output) for x in dict(self.outputs).values()):
            raise TypeError(f"outputs must map names to Output, got {self.outputs!r}")
        if not callable(self.faults):
            vars(self)["faults"] = _checked(self.faults)
        # So that help() and inspect.signature() describe the call.
        function = self._one_pass.solve if self._one_pass else self.exact
        vars(self).update(__wrapped__=function, __name__=self.name, __doc__=function.__doc__)
        for name, output in self.outputs.items():
            if output.gradient_of and output.gradient_of not in self.parameters:
                raise ValueError(
                    f"outputs[{name!r}].gradient_of must be one of exact's parameters "
                    f"({', '.join(self.parameters)}), got {output.gradient_of!r}"
                )

    @classmethod
    def in_one_pass(cls, solve: Callable[..., Any], **fields: Any) -> Operation:
        """An operation whose noise needs the intermediate values of its exact computation.

        `solve` takes the arguments, and gives each output's `Expected` with its `Catalogue`.
        """
        parts = _OnePass(solve)
        return cls(solve.__name__, parts.exact, noise=parts.noise, faults=parts.faults, **fields)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        parts = self._one_pass
        if parts and (self.noise, self.faults) == (parts.noise, parts.faults):
            return parts.solve(*inputs, **options)
        inputs, options = self.copied((inputs, options))
        results = self._with_budgets(self.exact(*inputs, **options), inputs, options)
        catalogue = _ListedFaults(self, inputs, options, list(with_descales(results)))
        return {name: x.changed(catalogue=catalogue) for name, x in results.items()}

    def copied(self, arguments: Any) -> Any:
        """Copies of some arguments, in the form in which this operation computes on them."""
        return to_numpy(arguments) if self._one_pass else to_float64(arguments)

    @property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self).parameters)

    @property
    def sweep_cases(self) -> Cases:
        if isinstance(self.cases, Cases):
            return self.cases
        if not self.cases or self.inputs is None:
            raise ValueError(f"the operation {self.name!r} needs cases and inputs to be swept")
        gradients = [x.gradient_of for x in self.outputs.values() if x.gradient_of]
        return ListedCases(self.cases, self.inputs, self.smaller, self.exact if gradients else None)

    def __repr__(self) -> str:
        return f"Operation({self.name!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if BUILT_IN.get(self.name) is self:
            return operation_of, (self.name,)
        return super().__reduce_ex__(protocol)

    @property
    def _one_pass(self) -> _OnePass | None:
        owner = getattr(self.exact, "__self__", None)
        return owner if isinstance(owner, _OnePass) else None

    def _with_budgets(
        self, values: Any, inputs: Sequence[Any], options: Mapping[str, Any]
    ) -> dict[str, Expected]:
        """An `Expected` for each of the values that `exact`, or a fault's `run`, has given."""
        values = _by_name(values)
        arrays = {name: np.asarray(x, np.float64) for name, x in values.items()}
        budgets = _by_name(self.noise(arrays, *inputs, **options)) if self.noise else {}
        for source, names, known in (("exact", values, self.outputs), ("noise", budgets, values)):
            if known and not self._one_pass and (unknown := names.keys() - known.keys()):
                raise ValueError(
                    f"{source} must give names among {', '.join(known)}, "
                    f"got {', '.join(sorted(unknown))}"
                )
        results = {}
        for name, exact in arrays.items():
            budget = values[name] if isinstance(values[name], Expected) else budgets.get(name)
            results[name] = _described(name, exact, budget, self.outputs.get(name, Output()))
        return results


def operation_of(reference: Any) -> Operation | None:
    """The operation itself, the built-in one of that name, or the one inside a `partial`."""
    while isinstance(reference, partial):
        reference = reference.func
    if isinstance(reference, str):
        return BUILT_IN.get(reference)
    return reference if isinstance(reference, Operation) else None


def _checked(faults: Iterable[Fault]) -> tuple[Fault, ...]:
    listed = tuple(faults)
    if not all(isinstance(fault, Fault) for fault in listed):
        raise TypeError(f"faults must be a list of Fault, or a function that gives one: {listed!r}")
    return listed


def _by_name(results: Any) -> Mapping[str, Any]:
    if isinstance(results, Quantized):
        return code_for_code(results)
    return results if isinstance(results, Mapping) else {"out": results}


def _described(name: str, exact: Array, budget: Any, output: Output) -> Expected:
    """One output's `Expected`, with what its `Output` says of it."""
    if not isinstance(budget, Expected):
        budget = Expected.rounded(exact) if budget is None else Expected(exact, noise=budget)
    if budget.shape != exact.shape:
        raise ValueError(f"noise[{name!r}] must have shape {exact.shape}, got {budget.shape}")
    if output.axes is not None and not budget.catalogue:
        frame = Expected(exact, axes=output.axes, segments=budget.segments)  # this checks them
        budget.axes = frame.axes  # in place, as its replays find their slices by its axes
    expected = budget.changed(exact=exact, name=name, gradient_of=output.gradient_of)
    return with_cast(expected, output.cast) if output.cast else expected


@dataclass(frozen=True)
class _OnePass:
    """`exact`, `noise` and `faults`, for an operation that has one function for all three."""

    solve: Callable[..., Any]

    def exact(self, *inputs: Any, **options: Any) -> dict[str, Array]:
        return {name: x.exact for name, x in self.noise({}, *inputs, **options).items()}

    def noise(self, values: Any, *inputs: Any, **options: Any) -> Mapping[str, Expected]:
        return _by_name(self.solve(*inputs, **options))

    def faults(self, *inputs: Any, **options: Any) -> list[Fault]:
        return list(next(iter(self.noise({}, *inputs, **options).values())).catalogue)


@dataclass(eq=False)
class _ListedFaults(Catalogue):
    """An operation's `faults`, bound to the arguments of one call."""

    operation: Operation
    inputs: Sequence[Any]
    options: Mapping[str, Any]
    outputs: Sequence[str] = ()

    def conventions(self) -> list[Fault]:
        return [fault for fault in self._bound if fault.fix is not None]

    def faults(self, sample: Sample | None) -> list[Fault]:
        return [fault for fault in self._bound if fault.fix is None]

    @cached_property
    def _bound(self) -> list[Fault]:
        faults = self.operation.faults
        listed = _checked(faults(*self.inputs, **self.options) if callable(faults) else faults)
        return [x if isinstance(x.run, Rerun) else replace(x, run=_Run(self, x)) for x in listed]


@dataclass(frozen=True)
class _Run(Rerun):
    """A fault whose `run` is a plain function of the arguments."""

    call: _ListedFaults
    fault: Fault

    def preview(self, sample: Sample) -> Array | None:
        call, crop = self.call, self.call.operation.crop
        inputs, changed = call.inputs, dict[str, Any]()
        if crop:
            inputs, changed = as_arguments(crop(sample.place, *call.inputs, **call.options))
        values = self._values(inputs, {**call.options, **changed}).get(sample.name)
        if values is None or isinstance(values, Expected):  # only its budget may differ
            return None
        if not crop:
            return np.asarray(values)[sample.index]
        if sample.index[0].shape[1] == 1:  # one value for each row
            return np.ravel(values)[sample.rows]
        return np.reshape(values, (-1, np.shape(values)[-1]))[sample.rows][:, sample.columns]

    def results(self, places: Places | None = None) -> dict[str, Expected]:
        call = self.call
        values = self._values(call.inputs, call.options)
        return with_descales(call.operation._with_budgets(values, call.inputs, call.options))

    def _values(self, inputs: Sequence[Any], options: Mapping[str, Any]) -> Mapping[str, Any]:
        try:
            return _by_name(self.fault.run(*inputs, **options))
        except ValueError as error:  # which the search would take for a fault that does not apply
            raise RuntimeError(f"the run of the fault {self.fault.kind!r} raised") from error
