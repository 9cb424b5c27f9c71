"""These run on a Hopper GPU if there is one, and otherwise in the simulator."""

from unittest import mock

import numpy as np
import pytest
import torch

from fp8lab import compare, compare_kernel, kernels, reference
from fp8lab.kernels.matmul import launch

from ..matmuls import assert_emulated, on_device, operands, uneven

SIZES = [0, 131, 1, 0, 64, 70, 0]
IDS = np.repeat([-1, 0, -1, 1, 4, -1, 6, -1], [2, 130, 3, 1, 64, 184, 5, 7])
FORMS = {
    "group_sizes": ((sum(SIZES),), SIZES),
    "valid_rows": ((7, 140), SIZES),
    "group_ids": ((len(IDS),), IDS),
}


def problem(form, scaling, device, rng, columns=72, depth=144):
    rows, index = FORMS[form]
    a, b = operands(rng, (*rows, depth), (7, columns, depth), scaling, device)
    return a, b, {form: torch.tensor(index, device=device)}


def check(a, b, **options):
    out, amax = kernels.grouped_matmul(a, b, return_amax=True, **options)
    expected = reference.grouped_matmul(a, b, return_amax=True, **options)
    compare((out, amax), expected).check()
    assert_emulated(out, expected["out"])
    assert_emulated(amax, expected["amax"])


@pytest.mark.parametrize(
    ("scaling", "options"),
    [
        ("row", {}),
        ("row", {"accumulator": "fast", "padding": "zero"}),
        ("1x128 with 128x128", {"out_format": "fp32"}),
    ],
)
@pytest.mark.parametrize("form", FORMS)
def test_empty_and_unaligned_groups(form, scaling, options, device, rng):
    a, b, index = problem(form, scaling, device, rng, columns=136)
    check(a, b, **index, **options)


def test_other_scalings_and_odd_shapes(device, rng):
    a, b, index = problem("valid_rows", "mx", device, rng, columns=5, depth=41)
    check(a, b, **index)
    by_group = (reference.quantize(uneven(rng, x.shape), "e5m2", block=(-1, -1)) for x in (a, b))
    check(*(on_device(x, device) for x in by_group), **index)
    a, b, index = problem("group_sizes", "tensor", device, rng, columns=5, depth=41)
    check(a, b, group_sizes=SIZES)


@pytest.mark.parametrize("form", ["group_sizes", "valid_rows"])
def test_more_groups_than_are_skipped_at_a_time(form, device, rng):
    sizes = np.zeros(100, int)
    sizes[[1, 31, 32, 33, 70, 98]] = 3, 1, 2, 1, 3, 2
    rows = (sizes.sum(),) if form == "group_sizes" else (100, 3)
    a, b = operands(rng, (*rows, 32), (100, 8, 32), "row", device)
    check(a, b, **{form: torch.tensor(sizes, device=device)})


def test_ids_in_any_order(device, rng):
    a, b = operands(rng, (30, 32), (3, 16, 32), "row", device)
    ids = torch.tensor(rng.integers(-1, 3, 30), device=device).int()
    check(a, b, group_ids=ids, padding="zero")


def test_padding_may_hold_anything(device, rng):
    a, b, index = problem("valid_rows", "row", device, rng)
    for group, size in enumerate(SIZES):
        a.codes.view(torch.uint8)[group, size:], a.descale[group, size:] = 0x7F, torch.nan
    check(a, b, **index, padding="zero")


def test_no_valid_row_at_all(device, rng):
    a, b = operands(rng, (2, 8, 32), (2, 16, 32), "row", device)
    assert not kernels.grouped_matmul(a, b, valid_rows=[0, 0], padding="zero").any()
    a, b = operands(rng, (0, 32), (2, 16, 32), "row", device)
    assert kernels.grouped_matmul(a, b, group_sizes=[0, 0]).shape == (0, 16)


@pytest.mark.parametrize(
    ("form", "wild", "meant"),
    [
        ("group_sizes", [-5, 30, 2**40], [0, 30, 70]),
        ("group_sizes", [2**31 - 1, 2**31 - 1, 7], [100, 0, 0]),
        ("valid_rows", [101, -(2**40), 2**32 + 1], [100, 0, 100]),
        ("group_ids", [3] * 40 + [2**32] * 20 + [-9] * 20 + [2] * 20, [-1] * 80 + [2] * 20),
    ],
)
def test_wild_values_on_the_device_stay_in_bounds(form, wild, meant, device, rng):
    rows = (3, 100) if form == "valid_rows" else (100,)
    a, b = operands(rng, (*rows, 32), (3, 24, 32), "row", device)
    # The simulator, which refuses any access out of bounds, keeps its tensors on the host.
    with mock.patch.object(launch, "checked_index", lambda index, *_: index.tolist()):
        index = {form: torch.tensor(wild, device=device)}
        out = kernels.grouped_matmul(a, b, **index, padding="zero")
    compare(out, reference.grouped_matmul(a, b, **{form: meant}, padding="zero")).check()


@pytest.mark.parametrize(
    ("scaling", "accumulator", "shapes"),
    [
        ("row", "fast", [(130, 16, 288), (0, 32, 16), (5, 144, 32), (1, 16, 16)]),
        ("row", "promoted", [(3, 7, 130), (66, 130, 5), (4, 0, 8), (2, 3, 1)]),
        ("1x128 with 128x128", "promoted", [(20, 130, 260), (7, 8, 100)]),
    ],
)
def test_lists_of_differing_shapes(scaling, accumulator, shapes, device, rng):
    pairs = [operands(rng, (m, k), (n, k), scaling, device) for m, n, k in shapes]
    a, b = map(list, zip(*pairs, strict=True))
    outs = kernels.grouped_matmul(a, b, accumulator=accumulator)
    report = compare_kernel(reference.grouped_matmul(a, b, accumulator=accumulator), outs)
    assert report.ok
    assert not report.not_checked
    for out, result in zip(outs, report.tensors.values(), strict=True):
        assert_emulated(out, result.expected)


def test_each_form_is_one_graph_under_torch_compile(device, rng):
    def experts(stacked, padded, b, sizes, ids, lists):
        return [
            kernels.grouped_matmul(stacked, b, group_sizes=sizes),
            kernels.grouped_matmul(stacked, b, group_sizes=[1, 11], accumulator="fast"),
            kernels.grouped_matmul(stacked, b, group_ids=ids),
            kernels.grouped_matmul(padded, b, valid_rows=sizes, padding="zero"),
            *kernels.grouped_matmul(lists, lists),
        ]

    stacked, b = operands(rng, (12, 32), (2, 16, 32), "row", device)
    padded, single = operands(rng, (2, 9, 32), (5, 48), "row", device)
    sizes, ids = torch.tensor([5, 7], device=device), torch.arange(12, device=device) // 7
    inputs = stacked, padded, b, sizes, ids, [stacked, single]
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(experts, fullgraph=True, backend=backend)
    assert all(map(torch.equal, compiled(*inputs), experts(*inputs)))


A, B = torch.zeros(6, 16).to(torch.float8_e4m3fn), torch.zeros(2, 4, 16).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({}, ValueError, "exactly one of group_sizes"),
        (
            {"group_sizes": [3, 3], "group_ids": [0] * 6},
            ValueError,
            "got group_sizes and group_ids",
        ),
        ({"group_sizes": [3, 6]}, ValueError, "group_sizes must add up to the 6 rows of a, got 9"),
        ({"group_sizes": [-1, 7]}, ValueError, "group_sizes must hold values from 0 to 6"),
        ({"group_sizes": [6]}, ValueError, r"group_sizes must have shape \(2,\)"),
        ({"group_sizes": [3.0, 3.0]}, TypeError, "group_sizes must hold int32 or int64"),
        ({"group_sizes": torch.ones(2, device="meta").int()}, ValueError, "on the host or on cpu"),
        ({"group_sizes": [3, 3], "b": B.to("meta")}, ValueError, "b must be on"),
        ({"group_sizes": [3, 3], "padding": "zeros"}, ValueError, "padding must be one of"),
        ({"group_ids": [0, 0, 1, 1, 2, 2]}, ValueError, "got 2 at index 4"),
        ({"valid_rows": [1, 1]}, ValueError, r"a must have shape \(2, M, 16\)"),
        ({"a": B, "valid_rows": [1, 5]}, ValueError, "valid_rows must hold values from 0 to 4"),
        ({"a": [A]}, TypeError, "a and b must both be lists"),
        ({"a": [A], "b": [A, A]}, ValueError, "got 1 and 2"),
        ({"a": [A], "b": [A], "group_sizes": [6]}, ValueError, "must be left out"),
        ({"a": [A, A], "b": [A, A.T]}, ValueError, r"b\[1\] must have shape \(N, 16\)"),
        ({"a": [A, A.view(torch.float8_e5m2)], "b": [A, A]}, ValueError, r"a\[1\] must have the"),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words), mock.patch.object(launch, "launching_on"):
        kernels.grouped_matmul(**{"a": A, "b": B} | arguments)
