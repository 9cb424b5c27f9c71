"""Attention over a paged KV cache. Start at `operation.py`: `problem.py` gathers each request's
keys, and `attention` solves the rest. `faults/` and `cases.py` serve failures and sweeps."""
