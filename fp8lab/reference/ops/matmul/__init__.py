"""The scaled and the grouped matmul. Start at `operation.py`: it checks the arguments into a
`Problem`, and `solve.py` computes that. `faults.py` and `cases.py` serve failures and sweeps."""
