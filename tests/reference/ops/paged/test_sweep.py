import runpy
from functools import partial

import numpy as np
import pytest

from benchmarks.faults.operations.paged_attention import paged
from fp8lab import reference, sweep, sweep_cases
from fp8lab.reference import paged_attention

from .calls import unused_slots

SMALL = {"device": "numpy", "max_length": 96, "dims": 32, "count": 0, "repeats": 1}


def test_cases_have_shuffled_and_shared_pages_poisoned_tails_and_scales_other_than_1():
    seen = set()
    for case in sweep_cases(paged_attention, **SMALL, caches="tensor", skip="hnd", page_sizes=16):
        (_, k, v, table, lengths), _ = case.arguments()
        used = table[np.arange(table.shape[1]) * 16 < lengths[:, None]]
        unused = unused_slots(v, table, lengths) if "far" not in case.spec else None
        assert np.abs(np.diff(used)).max() > 1
        assert len({1, float(k.descale), float(v.descale)}) == 3
        seen |= {"shared"} if len(set(used)) < len(used) else set()
        seen |= {"poison"} if unused is not None and np.isnan(v.decoded()[unused]).all() else set()
    assert seen == {"shared", "poison"}


def test_limits_keep_the_cases_to_what_a_kernel_supports():
    limits = {"page_sizes": (8, 48), "caches": "head", "skip": ("decode", "packed", "gqa")}
    for case in sweep_cases(paged_attention, **SMALL | {"count": 4}, **limits, cache_layout="hnd"):
        (q, k, _, _, lengths), options = case.arguments()
        assert len(q.shape) == 4
        assert "cu_seqlens_q" not in options
        assert 0 < lengths.max() <= 96
        assert k.shape[2] in (8, 48)
        assert k.descale.shape == (1, q.shape[2], 1, 1)


@pytest.mark.parametrize(
    "limits",
    [
        {"page_sizes": 0},
        {"page_sizes": ()},
        {"caches": "block"},
        {"skip": ("decode", "packed", "multi_token")},
        {"sinks": np.zeros(4)},
    ],
)
def test_bad_limits_are_named(limits):
    with pytest.raises(ValueError, match=f"{next(iter(limits))} must"):
        sweep_cases(paged_attention, **limits)


@pytest.mark.parametrize(
    "limits", [SMALL, pytest.param({"device": "numpy"}, marks=pytest.mark.long)]
)
def test_a_sound_kernel_passes(limits):
    kernel = partial(paged, lse_base="e")
    assert sweep(paged_attention, kernel, **limits, also=("empty", "wild_table")).ok


def test_a_failure_is_shrunk_and_its_reproducer_fails(tmp_path):
    kernel = partial(paged, fault="descales_of_head_0")
    report = sweep(reference.paged_attention, kernel, **SMALL, out_dir=tmp_path)
    spec = report.case.spec
    assert report.findings[0].kind == "scale_layout"
    assert (spec["cache"], len(spec["keys"]), "shared" in spec) == ("head", 1, False)
    with pytest.raises(AssertionError, match="head 0"):
        runpy.run_path(str(report.reproducer))["test_case"]()


def test_a_kernel_with_no_keywords_gets_one_query_and_is_told_which_limit_it_needs(tmp_path):
    def decode(q, k_cache, v_cache, block_table, seq_lens):
        assert q.shape[:1] == seq_lens.shape == q.shape[:-2]
        assert k_cache.codes.any()
        return paged(q, k_cache, v_cache, block_table, seq_lens)

    small = SMALL | {"max_length": 20, "skip": ("window", "softmax_scale", "softcap", "sinks")}
    report = sweep(paged_attention, decode, **small, out_dir=tmp_path)
    assert report.findings[0].kind == "exception"
    assert "pass caches=('tensor', 'head', 'token')" in str(report.notes)
