"""`kernels.scaled_matmul` and `kernels.grouped_matmul`: a kernel for Hopper, and a portable one."""
