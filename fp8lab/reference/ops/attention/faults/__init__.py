"""Attention done wrong, in the ways that kernels get it wrong."""
