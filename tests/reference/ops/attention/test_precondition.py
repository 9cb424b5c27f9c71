"""`fp8lab_train` changes nothing but the roundings, and its rows of dS sum to 0."""

from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest

from fp8lab import compare, reference
from fp8lab.reference import FP8LAB_TRAIN, GENERIC

from ....problems import gaussian


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"softcap": 9.0}, {"dropout_p": 0.2, "dropout_seed": 1}]
)
def test_without_its_casts_it_is_attention(options):
    (q, k, v, dout), packing = gaussian([40, 0, 150], [70, 3, 9], heads=4, kv_heads=2, dim=24)
    inputs = q * np.geomspace(0.1, 2, 24), k + 2, v - 3, dout
    uncast = replace(GENERIC, preconditions=True, consistent_delta=True)
    got, wanted = (
        reference.attention(*inputs, recipe=x, **packing, **options) for x in (uncast, GENERIC)
    )
    for name, x in wanted.items():  # a row is rounded to 11 bits before its rotation
        finite = np.isfinite(x.exact)
        error = np.linalg.norm(got[name].exact[finite] - x.exact[finite])
        assert error < 0.005 * np.linalg.norm(x.exact[finite]), name


def test_a_delta_from_the_output_is_a_fault_under_it():
    q, k, v, dout = gaussian(100, 100, heads=1)[0]
    inputs, consistent = (q, k + 3, v + 3, dout), replace(FP8LAB_TRAIN, preconditions=False)
    expected = reference.attention(*inputs, recipe=consistent)
    stale = reference.attention(*inputs, recipe=replace(consistent, consistent_delta=False))
    assert compare({name: x.emulated for name, x in expected.items()}, expected).verdict == "noise"
    assert compare({name: x.emulated for name, x in stale.items()}, expected).verdict == "fault"


def test_gradients_on_a_real_models_activations_are_within_nine_percent():
    data = np.load(files("fp8lab.cli") / "data" / "smollm2_attention.npz")
    rows = slice(0, data["cu_seqlens"][1])
    inputs = [reference.decode(data[name][None, rows], "bf16") for name in ("q", "k", "v", "dout")]
    exact, train = (
        reference.attention(*inputs, causal=True, recipe=x) for x in (GENERIC, FP8LAB_TRAIN)
    )
    for name in ("dq", "dk"):
        error = np.linalg.norm(train[name].emulated - exact[name].exact)
        assert error < 0.09 * np.linalg.norm(exact[name].exact), name
