"""Run one entry on one seed's problem, and have fp8lab and the other rules judge it."""

import time
import traceback
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

import fp8lab
from fp8lab import reference

from . import oracles, rules, scales
from .numerics import DTYPES, restart_races
from .problems import make_problem

_RACE_ATTEMPTS = 20
_INPUT_BLOCKS = {"tensor": None, "head": (-1, 1, -1)}
_memory = {}


@dataclass(frozen=True)
class Run:
    """`counts` is false for a fault within its noise. `verdict` is "crash" if fp8lab raised.

    `kind` is that of the first finding, and `passed` holds the other rules that passed.
    `slowdown` is a failing check's CPU `seconds` over that of its twin's passing check, each the
    better of two.
    """

    name: str
    seed: int
    counts: bool
    verdict: str
    kind: str | None
    report: str
    passed: frozenset
    slowdown: float | None = None
    seconds: float = 0.0

    @property
    def operation(self):
        return self.name.partition("/")[0]

    @property
    def alarm(self):
        return self.verdict in ("fault", "convention")


def has_gpu():
    import torch

    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)


@contextmanager
def _garbage_in_fresh_buffers(seed, triton):
    rng, empty = np.random.default_rng(seed), np.empty

    def numpy_empty(*args, **kwargs):
        x = empty(*args, **kwargs)
        if x.dtype == np.float32:
            x[...] = rng.standard_normal(x.shape)
        return x

    with ExitStack() as stack:
        if triton:
            import torch

            def torch_empty(*args, **kwargs):
                x = torch.zeros(*args, **kwargs)
                return x.copy_(torch.as_tensor(rng.standard_normal(tuple(x.shape))))

            stack.enter_context(mock.patch.object(torch, "empty", torch_empty))
        else:
            stack.enter_context(mock.patch.object(np, "empty", numpy_empty))
        yield


def _call_triton(impl, problem):
    import torch

    device = "cuda" if has_gpu() else "cpu"

    def to_torch(x):
        if not isinstance(x, reference.Quantized):
            return torch.tensor(x, device=device).bfloat16()
        codes, descale = (torch.tensor(y, device=device) for y in (x.codes, x.descale))
        return replace(x, codes=codes.view(torch.float8_e4m3fn), descale=descale)

    def to_numpy(x):
        return x.float().cpu().numpy().astype(DTYPES["bf16" if x.element_size() == 2 else "fp32"])

    with nullcontext() if device == "cuda" else fp8lab.simulate():
        result = impl(*map(to_torch, problem.inputs), **problem.keywords)
    if isinstance(result, dict):
        return {name: to_numpy(x) for name, x in result.items()}
    return to_numpy(result)


def call(entry, impl, problem, seed):
    """The results by name, in numpy."""
    with _garbage_in_fresh_buffers(seed, entry.triton):
        if entry.triton:
            result = _call_triton(impl, problem)
        else:
            result = impl(*problem.inputs, **problem.keywords)
    return result if isinstance(result, dict) else {"out": result}


@np.errstate(all="ignore")
def as_float64(results):
    return {
        name: scales.dequantized(x) if isinstance(x, reference.Quantized) else x.astype(np.float64)
        for name, x in results.items()
    }


def input_scaling(entry):
    return entry.impl.keywords.get("scaling", "head")


def truth_of(entry, problem):
    if entry.truth:
        return entry.truth(problem)
    return oracles.truth(entry.operation, problem, input_scaling(entry))


def _check(entry, problem, results):
    """fp8lab's verdict, first kind and text, and the CPU time of reference and comparison."""
    keywords = dict(problem.keywords)
    if entry.operation == "attention" and "recipe" not in keywords:
        cast = reference.InputCast("e4m3", block=_INPUT_BLOCKS[input_scaling(entry)], rule="amax")
        keywords["recipe"] = reference.GENERIC.with_inputs(cast)
    start = time.process_time()
    try:
        expected = getattr(reference, entry.operation)(*problem.inputs, **keywords)
        report = fp8lab.compare(results if len(results) > 1 else results["out"], expected)
        kind = report.findings[0].kind if report.findings else None
        seconds = time.process_time() - start
        return report.verdict, kind, "" if report.ok else str(report), seconds
    except Exception:
        return "crash", None, traceback.format_exc(), time.process_time() - start


def _remembered(seed, key, compute):
    """What the entries of one seed share is computed once."""
    if seed not in _memory:
        _memory.clear()
    known = _memory.setdefault(seed, {})
    if key not in known:
        known[key] = compute()
    return known[key]


def _differs(entry, results, twin, truth):
    """Any changed code or descale counts for a cast, and a tenth of the codes for an FP8 output."""
    a, b = results["out"], twin["out"]
    if entry.operation == "quantize":
        return not (
            np.array_equal(scales.values(a), scales.values(b)) and (a.descale == b.descale).all()
        )
    results, twin = as_float64(results), as_float64(twin)
    is_fp8 = not isinstance(a, reference.Quantized) and a.itemsize == 1
    if is_fp8 and np.mean(results["out"] != twin["out"]) > 0.1:
        return True
    return bool(rules.exceeds_noise(results, twin, truth.dequantized))


def run(entry, seed, longer=0):
    """A `Run`. fp8lab judges a fault only if it counts, and a race is repeated until it does."""
    scaling = input_scaling(entry)
    key = repr((entry.operation, entry.options, entry.unsupported, entry.triton, scaling, longer))
    key += repr(entry.problem)
    problem = _remembered(seed, key, lambda: make_problem(entry, seed, longer))
    truth = _remembered(seed, (key, 0), lambda: truth_of(entry, problem))
    restart_races(seed)
    results, counts, slowdown = call(entry, entry.impl, problem, seed), True, None
    if entry.twin:
        key += repr(entry.twin)
        twin = _remembered(seed, key, lambda: call(entry, entry.twin, problem, seed))
        counts = _differs(entry, results, twin, truth)
        for _ in range(_RACE_ATTEMPTS if "nondeterministic" in entry.kinds else 0):
            if not counts:
                results = call(entry, entry.impl, problem, seed)
                counts = _differs(entry, results, twin, truth)
        if not counts:
            return Run(entry.name, seed, False, "not run", None, "", frozenset())
        checks = _remembered(seed, (key, 1), lambda: [_check(entry, problem, twin) for _ in "12"])
        twin_verdict, passing = checks[0][0], min(check[-1] for check in checks)
    verdict, kind, report, seconds = _check(entry, problem, results)
    if entry.twin and twin_verdict == "noise" and verdict in ("fault", "convention"):
        seconds = min(seconds, _check(entry, problem, results)[-1])
        slowdown = seconds / max(passing, 1e-6)
    passed = rules.peers_passing(as_float64(results), truth)
    return Run(entry.name, seed, counts, verdict, kind, report, passed, slowdown, seconds)
