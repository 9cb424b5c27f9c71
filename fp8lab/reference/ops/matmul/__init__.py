"""`reference.scaled_matmul` and `reference.grouped_matmul`, with their noise."""
