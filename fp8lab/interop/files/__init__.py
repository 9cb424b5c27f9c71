"""Tensor files in and out."""

from .reading import MAX_BYTES, load, read
from .saved import save

__all__ = ["MAX_BYTES", "load", "read", "save"]
