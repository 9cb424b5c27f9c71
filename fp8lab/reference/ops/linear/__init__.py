"""A Linear layer that trains in FP8 or FP4: three matmuls, each on casts of its own."""
