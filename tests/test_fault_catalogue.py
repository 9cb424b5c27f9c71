"""The fault benchmark's catalogue is complete, and its sound implementations are sound."""

import ast
from functools import partial

import numpy as np
import pytest

from benchmarks.faults import edits
from benchmarks.faults.catalogue import FAULTS, SOUND
from benchmarks.faults.problems import make_problem
from benchmarks.faults.running import as_float64, call, run, truth_of
from fp8lab.reference.contract.operation import BUILT_IN

OPERATIONS = set(BUILT_IN) - {"attention_backward"}
KINDS = {
    "nonfinite", "unwritten", "gain", "misplaced", "tail", "saturation", "underflow",
    "rounding_mode", "format_mixup", "scale_layout", "input_quantization", "accumulator",
    "softmax_scale", "causal_alignment", "mask_offset", "head_mapping", "gqa_reduction",
    "sequence_leak", "online_softmax", "missing_delta", "lse_base", "group_mapping",
    "nondeterministic", "mask", "bias", "sinks", "lse_sinks", "page_table", "wrapped_offset",
    "cache_layout", "cast_reused", "rotation", "epilogue", "epsilon", "norm", "residual",
    "activation", "clamp", "gate_order", "routing_weight", "softcap", "alibi",
}  # fmt: skip
ENTRIES = {entry.name: entry for entry in (*FAULTS, *SOUND)}


def test_counts():
    assert len(FAULTS) >= 48
    assert len(SOUND) >= 14
    assert sum(entry.triton for entry in FAULTS) >= 8
    assert len(ENTRIES) == len(FAULTS) + len(SOUND)
    assert {e.operation for e in FAULTS} == {e.operation for e in SOUND} == OPERATIONS


def test_every_kind_is_a_first_label():
    assert {entry.kinds[0] for entry in FAULTS} == KINDS
    assert all(len(entry.kinds) <= 2 and set(entry.kinds) <= KINDS for entry in FAULTS)


def test_a_twin_lacks_only_the_fault():
    for entry in FAULTS:
        assert isinstance(entry.impl, partial)
        keywords = dict(entry.impl.keywords)
        assert keywords.pop("fault")
        assert (entry.impl.func, keywords) == (entry.twin.func, entry.twin.keywords)


def test_each_edit_changes_one_line():
    assert {entry.impl.keywords["fault"] for entry in FAULTS if entry.triton} == set(edits.EDITS)
    for fault in edits.EDITS:
        ast.parse(edits.source(fault))
        lines = zip(edits.source(None).splitlines(), edits.source(fault).splitlines(), strict=True)
        assert sum(old != new for old, new in lines) == 1


@pytest.mark.parametrize("name", [entry.name for entry in SOUND if not entry.triton])
def test_sound_entries_are_near_float64(name):
    entry = ENTRIES[name]
    problem = make_problem(entry, 0)
    results = as_float64(call(entry, entry.impl, problem, 0))
    truth = truth_of(entry, problem)
    rounds_to_fp8 = (
        entry.operation in ("attention", "moe")
        or entry.operation.endswith("quantize")
        or "out_format" in problem.keywords
        or problem.keywords.get("recipe") == "generic"
    )
    # That NVFP4 layer rounds stochastically with other draws than the truth does.
    bound = 0.25 if name == "linear/sound_nvfp4_divided" else 0.08 if rounds_to_fp8 else 0.004
    for tensor, exact in truth.dequantized.items():
        finite = np.isfinite(exact)
        error = np.linalg.norm(results[tensor][finite] - exact[finite])
        assert error < bound * np.linalg.norm(exact[finite]), tensor


def test_a_run_catches_a_fault_and_passes_a_sound_entry():
    faulty = run(ENTRIES["scaled_matmul/column_pairs_swapped"], 0)
    assert faulty.counts
    assert faulty.alarm
    assert run(ENTRIES["scaled_matmul/sound_bf16"], 0).verdict == "noise"
