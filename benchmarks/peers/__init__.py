"""Check Triton kernels that others wrote against plain torch references, with planted faults."""
