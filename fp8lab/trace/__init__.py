"""Run a user's own torch and Triton code with its roundings under our control.

A `Program` is a function with its arguments. Running it carries every narrow float (FP8, bf16,
fp16) as float32, so that nothing rounds. A run can then switch chosen source lines' roundings back
on, inject random roundings to sample a budget, or change one step to try out a fault.
"""
