"""Formats, casts and scales: the arithmetic that every operation is built from."""
