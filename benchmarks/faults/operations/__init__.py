"""A module for each further operation: its implementation, problems and truth, and `ENTRIES`.

_NORM = Entry("", "norm", norm, problem=_problem, truth=_truth)
ENTRIES = (_NORM.sound("bf16", dtype="bf16"), _NORM.faulty("no_epsilon", "epsilon"))
"""
