"""Checks of torch code, which `fp8lab.trace` can run with its roundings under control.

This package imports torch, so it is imported only once a check has been given torch tensors.
"""
