"""The generated kernels against their oracles, Triton's front end, and a GPU's recording."""

import inspect
import re
from unittest import mock

import pytest
import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend

from fp8lab import simulate

from ..kernels.offline import compiling_for
from ..recordings.generated import helpers, record, running
from ..recordings.generated.catalogue import CASES
from ..recordings.generated.dtypes import EVERY
from ..recordings.generated.oracle import expected
from ..recordings.generated.running import difference, simulated, values_of

REFUSED = r"libdevice.(rcp64h|(add|sub|mul|div|rcp|sqrt|fma)_r[zud])\(.*\| float64 \|"
# These only print, or wait for another program.
NOT_GENERATED = {"device_print", "static_print", "atomic_poll"}


def test_every_function_and_dtype_is_used():
    sources = " ".join(case.source for case in CASES) + inspect.getsource(helpers)
    functions = {
        name
        for name in tl.__all__
        if inspect.isfunction(x := getattr(tl, name)) or hasattr(x, "cache_key")
        if tl.core.is_builtin(x) or hasattr(x, "cache_key")
    }
    removed = set() if "make_block_ptr" in sources else {"make_block_ptr", "advance"}
    assert functions - set(re.findall(r"\.(\w+)\(", sources)) <= NOT_GENERATED | removed
    assert {case.dtypes[0] for case in CASES} == set(EVERY)
    assert len(CASES) >= 1000


@pytest.mark.parametrize("every", [11, pytest.param(1, marks=pytest.mark.long)])
def test_each_runs_and_equals_its_oracle(every):
    cases, wrong, judged = CASES[::every], {}, 0
    for case, result in zip(cases, simulated(cases), strict=True):
        if isinstance(result, str):
            assert (result == "refused") == bool(re.match(REFUSED, case.name)), case.name
        elif case.oracle:
            got, judged = values_of(result), judged + 1
            wrong[case.name] = difference(case, got, expected(case, got.dtype))
    assert {name: text for name, text in wrong.items() if text} == {}
    assert judged > len(cases) / 2


@pytest.mark.long
def test_each_has_the_dtype_that_tritons_front_end_gives_it():
    class Lowered(Exception):
        pass

    class Watched(dict):
        def __getitem__(self, dtype):
            asked.append(dtype)
            return super().__getitem__(dtype)

    results, asked = list(simulated(CASES)), []
    with (
        running.kernels_of(CASES) as module,
        compiling_for("sm_90"),
        mock.patch.object(helpers, "NUMBERS", Watched(helpers.NUMBERS)),
        mock.patch.object(CUDABackend, "make_ttir", side_effect=Lowered),
    ):
        for number, words in enumerate(running.words_of(CASES)):
            with pytest.raises(Lowered):
                getattr(module, f"case_{number}")[1,](words)
            if not isinstance(results[number], str):
                wanted = getattr(tl, EVERY[results[number][0]])
                assert asked[-1] == wanted, CASES[number].name


def silent_differences(recorded):
    cases = [case for case in CASES if case.name in recorded]
    found = {
        case.name: difference(case, values_of(result), values_of(recorded[case.name]))
        for case, result in zip(cases, simulated(cases), strict=True)
        if not isinstance(result, str)
    }
    return {name: text for name, text in found.items() if text}


@pytest.mark.skipif(not record.RECORDING.exists(), reason="not recorded for this Triton")
def test_each_gives_the_gpus_values_or_says_that_it_cannot():
    recorded = record.load(record.RECORDING)
    assert len(recorded.keys() & {case.name for case in CASES}) >= 1000
    assert silent_differences(recorded) == {}


def test_the_replay_finds_one_wrong_bit(tmp_path):
    """The simulator stands in for the GPU here, only to try the recorder."""
    cases = [case for case in CASES if case.source == "x + y"][:12]
    with simulate():
        record.save(tmp_path / "trial.npz", record.results(cases, "cpu"), "a trial")
    recorded = record.load(tmp_path / "trial.npz")
    recorded[cases[3].name][-1] ^= 1
    assert list(silent_differences(recorded)) == [cases[3].name]
