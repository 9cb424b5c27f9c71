"""Tensor cores: what they compute, bit for bit, and how large their error may be."""
