"""The kernels in plain Triton. They serve every recipe, on any GPU and in the simulator."""
