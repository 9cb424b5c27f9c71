"""One case: its inputs, and the check of a kernel on them."""

from __future__ import annotations

import math
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

import numpy as np

from ...diff import Finding
from ...reference.contract.arguments import to_numpy
from ...reference.contract.cases import Spec, SweepLimits, without
from ...reference.contract.operation import BUILT_IN, Operation, operation_of
from ...reference.numerics.formats import as_format
from ...reference.numerics.quantized import Quantized
from ..arrays import compare
from ..core import core_of, core_option
from ..naming import named, named_like
from ..report import Report
from ..running import run_kernel
from .memory import default_device, fresh_buffers, placed, same_draws, torch_module

_MORE_RUNS = 4  # of a failing case, to see whether its fault moves
_SAME_PLACE = 0.5  # two runs fail in the same place if they share this much of their failures


@dataclass(frozen=True)
class Case:
    """One test of a kernel of `operation`, which is an `Operation` or the name of a built-in one.

    `spec` and `seed` decide the inputs. `options` go to the kernel and the reference, and `for_ref`
    to the reference alone. The rest are `sweep`'s arguments of the same names.
    """

    operation: str | Operation
    spec: Spec
    seed: int
    options: Mapping[str, Any] = field(default_factory=dict)
    for_ref: Mapping[str, Any] = field(default_factory=dict)
    backward: bool = False
    device: str | None = None
    dtype: str = "bfloat16"
    input_format: str = "e4m3"
    quantized: bool = False
    grad: str = "autograd"
    outputs: Sequence[str | None] | None = None
    repeats: int = 3

    def __str__(self) -> str:
        """Short enough for a test's id."""

        def words(name: str, x: Any) -> str:
            if isinstance(x, list | tuple):
                x = f"{len(x)}x{x[0]}" if len(x) > 6 else ",".join(map(str, x))
            if name in ("pattern", "scaling", "form"):  # whose values speak for themselves
                return str(x)
            return name if x is True else f"{name}={x}"

        parts = {**without(self.spec, "options"), **self.spec.get("options", {}), "seed": self.seed}
        return " ".join(words(name, x) for name, x in parts.items())

    @property
    def reference(self) -> Operation:
        if operation := operation_of(self.operation):
            return operation
        raise ValueError(
            f"operation must be an Operation or one of {', '.join(BUILT_IN)}, "
            f"got {self.operation!r}"
        )

    def arguments(self, padding: float = math.nan) -> tuple[list[Any], dict[str, Any]]:
        """The kernel's inputs and options, made anew. If the operation has a backward pass, the
        last input is `dout`."""
        fixed, format = {**self.for_ref, **self.options}, as_format(self.input_format)
        limits = SweepLimits((), fixed, self.dtype, format, self.quantized)
        rng, device = np.random.default_rng(self.seed), self.device or default_device()
        inputs, drawn = self.reference.sweep_cases.arguments(self.spec, rng, limits, padding)
        strided = bool(self.spec.get("strided"))
        inputs = [placed(x, device, self.dtype, strided, padding) for x in inputs]
        options = {name: placed(x, device, self.dtype) for name, x in drawn.items()}
        return inputs, options | {name: placed(x, device, "") for name, x in self.options.items()}

    def check(self, impl: Callable[..., Any], out_dir: str | PathLike[str] | None = None) -> None:
        """Silent if `run` passes or shows nothing. Otherwise as `Report.check`."""
        __tracebackhide__ = True
        report = self.run(impl)
        if report.findings:
            report.check(out_dir)

    def run(self, impl: Callable[..., Any]) -> Report:
        """Run the kernel `repeats` times, and judge each result that is new. An exception from it
        is a finding."""
        arguments = self._split_arguments()
        inputs, options, dout = self.reference.copied(arguments)
        for_ref = {**core_option(self.reference, core_of(arguments)), **self.for_ref}
        for_ref |= {} if dout is None else {"dout": dout}
        expected = self.reference(*inputs, **(options | for_ref))
        runs = _Runs(self, impl, expected)
        try:
            reports = [runs.report()]
            while len(reports) < self.repeats and not reports[-1].findings:
                reports.append(runs.report())
            if reports[-1].findings:
                reports = [runs.explained(reports)]
        except _KernelError as wrapper:
            reports = [_crash_report(wrapper.__cause__ or wrapper)]
        return replace(reports[0], notes=(*reports[0].notes, f"the case: {self}"))

    def _split_arguments(self, padding: float = math.nan) -> tuple[list[Any], dict[str, Any], Any]:
        """The inputs, the options, and the `dout` from which to take gradients, if any."""
        (inputs, options), cases = self.arguments(padding), self.reference.sweep_cases
        dout = inputs.pop() if "backward" in cases.features and not cases.dout_is_an_input else None
        return inputs, options, dout if self.backward else None


class _KernelError(Exception):
    """Its cause came from the kernel, and not from the way it was checked."""


class _Runs:
    """Runs of a kernel on one case. Results that it has given before are not judged again."""

    def __init__(self, case: Case, impl: Callable[..., Any], expected: Any) -> None:
        self.case, self.impl, self.expected = case, impl, expected
        self.seen: dict[bytes, Report] = {}

    def report(self, padding: float = math.nan, buffers: float = math.nan) -> Report:
        """`padding` fills the memory round the inputs, and `buffers` those that it allocates."""
        case, (inputs, options, dout) = self.case, self.case._split_arguments(padding)
        device = case.device or default_device()
        on_gpu = device.startswith("cuda")
        with (
            fresh_buffers(buffers),
            torch_module().cuda.device(device) if on_gpu else nullcontext(),
            same_draws(device, case.seed),
        ):
            actual = run_kernel(
                self.impl, inputs, options, dout, case.grad, case.outputs,
                self.expected, case.reference, _KernelError,
            )  # fmt: skip
        wanted = named(self.expected, None, "ref's result")
        actual = named_like(actual, wanted, "impl's result")
        try:
            content = b"".join(map(_bytes_of, to_numpy(list(actual.values()))))
        except RuntimeError as error:  # a GPU reports a kernel's fault when it is next waited for
            raise _KernelError from error
        if content not in self.seen:
            self.seen[content] = compare(actual, wanted)
        return self.seen[content]

    def explained(self, reports: list[Report]) -> Report:
        """The last report, which fails, with what further runs show of its cause."""
        report, first = reports[-1], reports[-1].findings[0]

        def found(kind: str, cause: str) -> Report:
            finding = replace(
                first, kind=kind, cause=cause, factor=None, params={}, fix=None, ties=()
            )
            return replace(report, verdict="fault", findings=(finding, *report.findings))

        others = [
            *reports[:-1],
            *(self.report() for _ in range(_MORE_RUNS * (self.case.repeats > 1))),
        ]
        if any(not _same_place(report, other) for other in others):
            passed = sum(not other.findings for other in others)
            return found(
                "nondeterministic",
                f"the fault moves from run to run on the same inputs, and {passed} of "
                f"{len(others) + 1} runs passed: look for a missing barrier or a shared buffer",
            )
        if first.kind == "nonfinite":
            if self.report(buffers=0.0) is not report:
                return found(
                    "unwritten",
                    "the result holds what was in a fresh buffer: write all of it, or zero it",
                )
            if self.report(padding=0.0) is not report:
                return found(
                    "tail",
                    "the result takes in memory outside the inputs, or their padding: check the "
                    "strides, and mask every load of a partial tile, as 0 times NaN is NaN",
                )
        return report


def _bytes_of(x: Any) -> bytes:
    if isinstance(x, Quantized):
        return bytes(x.codes.tobytes() + x.descale.tobytes())
    return np.asarray(x).tobytes()


def _same_place(a: Report, b: Report) -> bool:
    masks = [(x.affected, b.tensors[name].affected) for name, x in a.tensors.items()]
    both, either = (sum(int(op(x, y).sum()) for x, y in masks) for op in (np.minimum, np.maximum))
    return both >= _SAME_PLACE * either


def _crash_report(error: BaseException) -> Report:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    cause = f"{type(error).__name__}: {error} (at {frame.filename}:{frame.lineno})"
    params = {"variety": type(error).__name__}
    unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))  # Python's own message
    if unknown and isinstance(error, TypeError):
        params["unknown_keyword"] = unknown[1]
    finding = Finding("exception", ("impl",), {}, "raised", cause, params=params)
    return Report("fault", (finding,), {}, ())
