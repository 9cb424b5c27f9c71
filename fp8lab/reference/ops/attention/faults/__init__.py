"""Attention computed in the other ways that kernels compute it, rightly or wrongly.

`catalogue.py` offers these to the search, and `rerun.py` computes one. The other files list them.
"""
