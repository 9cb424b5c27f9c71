"""Solve a problem unit by unit, and gather the results as `Expected`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache, lru_cache, partial

import numpy as np

from ...contract.expected import Expected, Place, Storage
from ...contract.limits import REPLAYS
from ...numerics.arrays import Array, on_host
from ...numerics.working import parallel_map, prefetched, with_progress
from .cudnn import BACKWARD_AMAXES, FORWARD_AMAXES
from .emulate import Emulation
from .exact import HIDING_BIAS, strips
from .noise import Amaxes, Noise, drift
from .problem import FORWARD, SUMMED, Key, Problem
from .ranges import Ranges
from .recipes import OUTPUTS
from .replay import Replays

_REPLAY_CACHE_BYTES = 1 << 28
_PROGRESS = "the reference, {} heads (sample_heads= checks fewer)"
_HIDDEN_ROWS = (
    "in rows whose keys are all hidden by a finite bias, sound kernels differ, so out only "
    "had to be finite there, and the LSE was not judged"
)


def solve(problem: Problem, only: list[Key] | None = None) -> dict[str, Expected]:
    """With `only`, or `sample_heads`, just those units are solved. The rest is not `valid`."""
    only = list(problem.sampled) if only is None and problem.sampled is not None else only
    keys = problem.unit_keys() if only is None else only
    ranges, amaxes = Ranges(problem, keys), Amaxes() if problem.return_amax else None
    names = problem.results
    exact, noise, bias = ({name: problem.zeros(name) for name in names} for _ in range(3))
    signed_bias = {name: problem.zeros(name) for name in names if problem.recipe.fast_accumulator}
    valid = {name: problem.zeros(name, bool) for name in names if only is not None}

    def store(key: Key, parts: tuple[dict[str, Array], ...], name: str) -> None:
        values, variances, biases, signed = parts
        base, limit = _base_factor(problem, name), problem.limit(name)
        if name in SUMMED:  # their deviations and drift are taken once all units are in
            for result, part in ((exact, values), (noise, variances), (bias, biases)):
                problem.store(name, key, result[name], part[name])
            return
        deviation, bound = np.sqrt(variances[name]), biases[name] + drift(name, values[name])
        problem.store(name, key, exact[name], np.clip(values[name], -limit, limit))
        problem.store(name, key, noise[name], deviation * base)
        problem.store(name, key, bias[name], bound * base)
        if signed_bias:
            problem.store(name, key, signed_bias[name], signed[name])
        if only is not None:
            problem.store(name, key, valid[name], True)
        if amaxes and name != "lse":
            # Roundings that fall alike can move the largest element by one whole rounding.
            alike = np.abs(values[name]) * 2.0 ** -(problem.recipe.ds_for_dq.mantissa_bits + 1)
            amaxes.note(name, values[name], deviation, bound + alike)

    size = sum(x.size for x in exact.values()) // len(problem.unit_keys() or [0])
    solved: Iterator[tuple[dict[str, Array], ...]]
    solved = (_solve_unit(problem, key, ranges, amaxes) for key in keys)
    if problem.like is not None:  # the GPU need not wait for the stores
        solved = prefetched(solved, size)
    for key, parts in zip(with_progress(keys, _PROGRESS), solved, strict=True):
        parallel_map(partial(store, key, parts), names, size)
    for name in set(names) & set(SUMMED):
        noise[name], bias[name] = np.sqrt(noise[name]), bias[name] + drift(name, exact[name])
        if only is not None:
            valid[name][...] = True
            for key in set(problem.unit_keys()) - set(keys):
                problem.store(name, key, valid[name], False)
    hidden = _hidden_rows(problem, exact)
    if hidden is not None:
        valid["lse"] = valid.get("lse", True) & ~hidden
    _finish_lse(problem, exact)

    @cache
    def emulated() -> dict[str, Array]:
        return _finish_lse(problem, Emulation(problem, keys, ranges).results())

    unit_bytes = (
        8 * REPLAYS * sum(x.size for x in exact.values()) // len(problem.unit_keys() or [0])
    )
    replay_unit = lru_cache(1 + _REPLAY_CACHE_BYTES // (1 + unit_bytes))(
        partial(Replays, problem, ranges=ranges)
    )

    def replay_slice(name: str, place: Place) -> Array:
        if name in SUMMED:
            return replay_sum(name, place)
        key, head = problem.locate(name, place)
        rows = problem.lengths(key[0])[name in ("dk", "dv")]  # a fault may have added keys
        errors = replay_unit(key).of(name)[:, :rows, head]
        return errors[..., 0] * _base_factor(problem, name) if name == "lse" else errors

    def replay_sum(name: str, place: Place) -> Array:
        errors = np.zeros((REPLAYS, *exact[name].shape))  # only the pages written to take memory
        for key in problem.units_in(name, place):
            for draw, part in enumerate(replay_unit(key).of(name)):
                problem.store(name, key, errors[draw, ...], part)
        return errors[(slice(None), *results[name].index(place))]

    def expected(name: str) -> Expected:
        return Expected(
            exact[name],
            noise=noise[name],
            bias=bias[name],
            axes=problem.axes(name),
            segments=problem.segments(name),
            valid=valid.get(name),
            emulate=partial(lambda name: emulated()[name], name),
            replay=partial(replay_slice, name),
            hint=None if name == "lse" else _hint(problem),
            storage=_storage(problem, name),
            signed_bias=signed_bias.get(name),
            replay_limit=_replay_limit(problem, name),
            name=name,
            gradient_of=None if name in FORWARD else name[1:],
            coverage=_coverage(problem),
            caveat=_HIDDEN_ROWS if hidden is not None and name == "out" else None,
            copy=False,
        )

    results = dict(zip(names, parallel_map(expected, names, exact[names[0]].size), strict=True))
    if amaxes:
        reported = (FORWARD_AMAXES if "out" in names else {}) | (
            BACKWARD_AMAXES if "dq" in names else {}
        )
        for label, name in reported.items():
            results[label] = amaxes.expected(name).changed(name=label)
    return results


def _solve_unit(
    problem: Problem, key: Key, ranges: Ranges, amaxes: Amaxes | None
) -> tuple[dict[str, Array], ...]:
    with nullcontext() if problem.like is None else problem.like.device:
        unit = problem.unit(key, offloaded=True)
        exact, noise = unit.before_strips(), Noise(problem, unit, key, ranges, amaxes)
        for strip in strips(unit, problem.recipe, low=True):
            strip.add(exact, strip.results)
            noise.add(strip)
        return tuple(
            {name: on_host(x) for name, x in part.items()} for part in (exact, *noise.totals())
        )


def _base_factor(problem: Problem, name: str) -> float:
    return problem.options.lse_unit if name == "lse" else 1.0


def _hidden_rows(problem: Problem, results: dict[str, Array]) -> Array | None:
    """Marks, in the LSE, the rows whose keys are all hidden by a finite bias, if there are any."""
    if problem.bias is None or "lse" not in results:
        return None
    hidden = np.isfinite(results["lse"]) & (results["lse"] <= -HIDING_BIAS)
    return hidden if hidden.any() else None


def _finish_lse(problem: Problem, results: dict[str, Array]) -> dict[str, Array]:
    """Bring the LSE to the caller's base, and fill in the rows that see no key."""
    if "lse" in results:
        results["lse"] *= problem.options.lse_unit
        results["lse"][results["lse"] == -np.inf] = problem.options.empty_lse
    return results


def _hint(problem: Problem) -> str | None:
    shape = problem.shape
    if shape.layout == "bshd" and shape.heads > max(shape.q_tokens, shape.k_tokens):
        return (
            "the inputs were read as (batch, seq, head, dim), with more heads than tokens; if they "
            'are (batch, head, seq, dim), as torch has them, pass layout="bhsd"'
        )
    if problem.recipe.operand_format:
        return (
            f"the recipe {problem.recipe.name!r} keeps P and dS in 16 bits; if "
            'the kernel casts them to FP8, pass recipe="generic"'
        )
    if problem.recipe.inputs is None and problem.has_float_inputs:
        return (
            "the reference took the inputs as they are; if the kernel casts them to FP8 itself, "
            "pass its recipe=, or give the reference the Quantized inputs"
        )
    return None


def _coverage(problem: Problem) -> str | None:
    if problem.sampled is None:
        return None
    work = {key: math.prod(problem.lengths(key[0])) for key in problem.unit_keys()}
    share = sum(work[key] for key in problem.sampled) / (sum(work.values()) or 1)
    return (
        f"only a sample was checked: {len(problem.sampled)} of the {len(work)} pairs of a sequence "
        f"and a KV head, {share:.0%} of the scores"
    )


def _replay_limit(problem: Problem, name: str) -> float:
    """n errors of one sign are sqrt(n) times as large as independent ones, and one error is at most
    sqrt(12) deviations. Through delta, a gradient also sums over V's channels."""
    if name in SUMMED:
        return math.inf
    shape = problem.shape
    longest = max(problem.all_lengths(0) + problem.all_lengths(1), default=0)
    return (
        math.sqrt(12 * longest * (1 if name in ("out", "lse") else shape.group * shape.v_dim)) + 20
    )


def _storage(problem: Problem, name: str) -> Storage | None:
    cast = problem.recipe.cast_of(name) if name in OUTPUTS else None
    return Storage(cast.element, cast.descale) if cast else None
