import tracemalloc
from itertools import product

import numpy as np
import pytest

from fp8lab.reference import ADA, BLACKWELL, TensorCore, decode, encode, tensor_core_dot
from tests.recordings import cases

RECORDED = np.load(cases.RECORDING)


def dot_bits(formats, data, depth=256, start=False, **options):
    a, b, acc = cases.dot_operands(formats, data, depth)
    acc = acc.numpy() if start else None
    sums = tensor_core_dot(cases.bits(a), cases.bits(b), formats=formats, acc=acc, **options)
    return sums.view(np.uint32)


@pytest.mark.parametrize(("formats", "data"), list(product(cases.DOT_FORMATS, cases.DOT_DATA)))
def test_every_bit_equals_tritons_on_a_gpu_nan_and_inf_too(formats, data):
    for mode, options in {
        "fast": {},
        "with acc": {"start": True},
        "promote 32": {"promote_every": 32},
        "promote 128": {"promote_every": 128},
    }.items():
        recorded = RECORDED[f"dot/{'_'.join(formats)}/{data}/{mode}"]
        np.testing.assert_array_equal(dot_bits(formats, data, **options), recorded, err_msg=mode)


@pytest.mark.parametrize("data", ["normal", "positive"])
@pytest.mark.parametrize(("mode", "promote_every"), [("fast", None), ("promoted", 128)])
def test_every_bit_equals_cublas(data, mode, promote_every):
    got = dot_bits(cases.E4M3S, data, depth=2048, promote_every=promote_every)
    np.testing.assert_array_equal(got, RECORDED[f"cublas/{data}/{mode}"])


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_casts_equal_the_gpus(format):
    x, recorded = cases.cast_inputs(), RECORDED[f"cast/{format}/rtne"]
    number = ~np.isnan(x)
    np.testing.assert_array_equal(encode(x, format)[number], recorded[number])
    assert np.isnan(decode(recorded[~number], format)).all()


def test_ada_cuts_its_sum_every_16_products():
    """Two products of 2 ** -13 survive beside 1 + 1, unless a cut falls between them."""
    a, b = np.zeros((2, 1, 32))
    a[0, [0, 1, 2, 16]], b[0, [0, 1, 2, 16]] = [1, 1, 2**-6, 2**-6], [1, 1, 2**-7, 2**-7]
    codes = encode(a, "e5m2"), encode(b, "e5m2")
    assert tensor_core_dot(*codes, formats="e5m2").item() == 2 + 2**-12
    assert tensor_core_dot(*codes, formats="e5m2", model=ADA).item() == 2
    assert tensor_core_dot(*codes, formats="e5m2", model=BLACKWELL).item() == 2 + 2**-12


@pytest.mark.parametrize("model", ["cdna3", "blackwell"])
def test_a_model_that_no_recording_confirms_says_so(model):
    with pytest.warns(UserWarning, match="no recording in fp8lab confirms it"):
        tensor_core_dot([[1]], [[1]], formats="e4m3", model=model)


@pytest.mark.parametrize("promote_every", [None, 1, 50, 1000])
def test_ragged_shapes_and_any_promotion_interval(promote_every, rng):
    a, b = (rng.integers(-3, 4, (rows, 581)) for rows in (37, 131))  # their sums are exact
    got = tensor_core_dot(
        encode(a, "e4m3"), encode(b, "e5m2fnuz"),
        formats=("e4m3", "e5m2fnuz"), promote_every=promote_every,
    )  # fmt: skip
    np.testing.assert_array_equal(got, a @ b.T)


def test_memory_does_not_grow_with_the_number_of_products():
    codes = np.full((256, 4096), 56, np.uint8)
    tracemalloc.start()
    tensor_core_dot(codes, codes, formats="e4m3")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20  # all the products at once would take 1 GiB


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a_codes": np.ones((2, 4))}, "a_codes must be integers"),
        ({"a_codes": [1, 2]}, r"a_codes must have shape \(M, K\)"),
        ({"b_codes": [[1, 2]]}, r"b_codes must have shape \(N, 4\), got \(1, 2\)"),
        ({"acc": np.ones((2, 2))}, r"acc must have shape \(2, 3\)"),
        ({"formats": ("bf16", "fp16")}, "formats must be FP8 or narrower"),
        ({"formats": ["e4m3"]}, "formats must be one format or a pair"),
        ({"model": "volta"}, "model must be a TensorCore or one of hopper, ada, blackwell"),
        ({"promote_every": 0}, "promote_every must be a positive integer"),
    ],
)
def test_bad_input(change, message):
    arguments = {
        "a_codes": np.ones((2, 4), int),
        "b_codes": np.ones((3, 4), int),
        "formats": "e4m3",
    }
    with pytest.raises((ValueError, TypeError), match=message):
        tensor_core_dot(**arguments | change)


def test_a_bad_model():
    with pytest.raises(ValueError, match="products must be from 1 to 64, got 128"):
        TensorCore("mine", 128, 13, 13)


def test_no_rows():
    codes = np.zeros((3, 64), np.uint8)
    assert tensor_core_dot(codes[:0], codes, formats="e4m3").shape == (0, 3)
