"""A Linear layer that trains in FP8 or FP4, on `kernels.quantize` and `kernels.scaled_matmul`."""
