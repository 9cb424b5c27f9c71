"""The matmul references against what a Hopper GPU gave."""

import numpy as np
import pytest

from fp8lab import compare, reference
from tests.recordings.matmul import CASES, RECORDING, SIZES, operands


@pytest.mark.parametrize(("scaling", "accumulator", "data"), CASES)
def test_torch_passes_and_our_kernel_gave_the_emulated_bits(scaling, accumulator, data):
    a, b = operands(scaling, data)
    if scaling == "grouped":
        options = {"group_sizes": SIZES, "out_format": "bf16"}
        expected = reference.grouped_matmul(a, b, accumulator=accumulator, **options)
    else:
        expected = reference.scaled_matmul(a, b, accumulator=accumulator)
    with np.load(RECORDING) as recorded:
        name = f"{scaling}/{accumulator}/{data}/"
        np.testing.assert_array_equal(recorded[name + "fp8lab"], expected["out"].emulated)
        if scaling != "mx":
            compare(recorded[name + "torch"], expected).check()
