"""What the stored files were made from. The tests compare the files with these."""

import numpy as np

from fp8lab import reference

# They run in the folder of the stored files.
COMMANDS = {
    "show": "show tensors.safetensors --json --no-images",
    "diff": "diff report/actual.safetensors report/expected.safetensors --json --no-images",
    "error": "show missing.npz --json",
}


def values(*shape, start=0):
    """Multiples of 1/8 between -2 and 2, which bf16 holds exactly. No random generator is used,
    as its stream may change with numpy's version."""
    index = start + np.arange(np.prod(shape)).reshape(shape)
    return (index * index * 7 % 31 - 15) / 8


def expected():
    return reference.Expected(values(12, 2, 4), noise=0.01, segments=[0, 5, 12])


def failing_result():
    """The last two rows of sequence 1 are zeros in head 1."""
    result = values(12, 2, 4).astype(np.float16)
    result[10:, 1] = 0
    return result


def attention_inputs():
    """q, k, v and dout, as (batch, seq, head, dim)."""
    return [values(1, 6, 2, 8, start=start) for start in range(4)]


def input_sums(case):
    """The sum of the magnitudes of each input of a sweep's case, which tells if they changed."""
    inputs, _ = case.arguments()
    arrays = [x.dequantize() if isinstance(x, reference.Quantized) else x for x in inputs]
    return [float(np.abs(x).sum(dtype=np.float64)) for x in arrays]
