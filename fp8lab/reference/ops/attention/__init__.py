"""Attention. Start at `operation.py`: it checks the arguments into a `Problem`, and `solve.py`
computes that with `exact.py` and `noise.py`. `faults/` and `cases.py` serve failures and sweeps."""
