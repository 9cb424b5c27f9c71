"""Small seeded kernels over all of `triton.language`, to hold the simulator to a GPU."""
