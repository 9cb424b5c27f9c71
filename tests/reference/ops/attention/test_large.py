"""What makes large problems bearable: a GPU, a sample of heads, threads and progress."""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from fp8lab import compare, compare_kernel, reference
from fp8lab.reference import InputCast
from fp8lab.reference.numerics import working
from fp8lab.reference.ops.attention import exact
from fp8lab.reference.ops.attention.arguments import attention_problem
from tests.foreign import Foreign
from tests.problems import gaussian

FEATURES = {"window": (90, 4), "softcap": 3, "alibi_slopes": [0.1, 0.2], "return_amax": True}
FEATURES |= {"dropout_p": 0.1, "dropout_seed": 2**63 + 1}


@pytest.fixture(params=["stand-in", pytest.param("cupy", marks=pytest.mark.gpu)])
def like(request):
    return Foreign([]) if request.param == "stand-in" else pytest.importorskip("cupy").empty(0)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [("generic", {"causal": True}), ("fp8lab", {}), ("cudnn", FEATURES), ("mxfp8", {})],
    ids=["generic", "fp8lab", "cudnn", "mxfp8"],
)
def test_another_librarys_arrays_give_the_same_values_and_budget(recipe, options, like):
    tensors, packing = gaussian([70, 3, 0], [150, 0, 2])
    wanted, got = (
        reference.attention(*tensors, **packing, **options, recipe=recipe, like=x)
        for x in (None, like)
    )
    for name, x in wanted.items():
        for part in ("exact", "bias") + ("noise",) * (x.noise is not None):
            np.testing.assert_allclose(getattr(got[name], part), getattr(x, part), 1e-6, 1e-12)


def test_a_sample_of_heads_is_judged_and_the_report_says_how_much():
    tensors, _ = gaussian(40, 40, heads=4, kv_heads=4, batch=2)
    whole = reference.attention(*tensors)

    def kernel(q, k, v, dout, wrong=None):
        results = {name: x.emulated.copy() for name, x in whole.items()}
        results["dk"][wrong or np.s_[:0]] *= 2
        return results

    check = partial(compare_kernel, reference.attention, dout=tensors[3], grad="returned")
    report = check(kernel, *tensors[:3], sample_heads=2)
    assert report.ok
    assert "2 of the 8 pairs of a sequence and a KV head, 25% of the scores" in str(report)
    report = check(partial(kernel, wrong=np.s_[1, :, 3]), *tensors[:3], sample_heads=2)
    assert (report.findings[0].kind, report.findings[0].where["head"]) == ("gain", [3])
    assert "only a sample" in str(report)


def test_a_loud_head_outside_the_sample_raises_no_alarm():
    tensors, _ = gaussian(100, 100, heads=2, kv_heads=2)
    tensors[3][:, :, 0] *= 2**14  # it sets the scale of all of dS
    actual = {name: x.emulated for name, x in reference.attention(*tensors).items()}
    assert compare(actual, reference.attention(*tensors, sample_heads=1)).ok


def test_threads_change_nothing_and_a_terminal_sees_progress(monkeypatch, capsys):
    tensors, _ = gaussian(40, 40, kv_heads=2)
    actual = {name: 1.5 * x.emulated for name, x in reference.attention(*tensors).items()}
    wanted = str(compare(actual, reference.attention(*tensors)))
    monkeypatch.setattr(working, "_LARGE", 0)
    monkeypatch.setattr(working, "_SECONDS_BETWEEN_PROGRESS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert str(compare(actual, reference.attention(*tensors))) == wanted
    assert "1 of 2 heads" in capsys.readouterr().err
    assert str(compare(actual, reference.attention(*tensors, like=Foreign([])))) == wanted


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_heads": 0.5}, "sample_heads must be a positive integer"),
        ({"sample_heads": 1, "return_amax": True}, "sample_heads must be None with return_amax"),
        ({"like": np.ones(1)}, "like must be a CuPy array"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        reference.attention(*gaussian(4, 4)[0], **options)


@pytest.mark.parametrize("recipe", ["generic", "fp8lab", "rocm", "cudnn", "mxfp8"])
def test_lower_strips_give_the_same_values_and_budget(recipe, monkeypatch):
    tensors, _ = gaussian(200, 300, heads=1)
    wanted = reference.attention(*tensors, causal=True, recipe=recipe)
    monkeypatch.setattr(exact, "_MANY_KEYS", 0)
    monkeypatch.setattr(exact, "_STRIP_ELEMENTS", 0)
    for name, x in reference.attention(*tensors, causal=True, recipe=recipe).items():
        for part in ("exact", "noise", "bias"):
            np.testing.assert_allclose(getattr(x, part), getattr(wanted[name], part), 1e-6, 1e-12)


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "thd"])
@pytest.mark.parametrize(
    "cast",
    [
        InputCast(),
        InputCast(descale=0.01),
        InputCast(block=(-1, 1, -1), per_kv_head=True),
        InputCast(block=(-1, -1, -1)),
        InputCast(block=(32, 1, 32), rule="mx_rceil"),
    ],
)
def test_a_unit_that_is_cast_alone_has_the_same_operands(cast, layout):
    lengths = [[40, 70]] * 2 if layout == "thd" else [40, 70]
    tensors, options = gaussian(*lengths, heads=4, kv_heads=2)
    tensors = [x.swapaxes(1, 2) if layout == "bhsd" else x for x in tensors]
    options |= {"layout": layout, "recipe": reference.GENERIC.with_inputs(cast)}
    problem = attention_problem(
        dict(zip(("q", "k", "v", "dout"), tensors, strict=True)), {}, **options
    )
    for key in problem.unit_keys():
        for use, x in replace(problem, casts_per_unit=True).unit(key).operands.items():
            np.testing.assert_array_equal(x.values, problem.unit(key).operands[use].values)
