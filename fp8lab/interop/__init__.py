"""Other libraries' arrays to numpy. None of those libraries is imported for it."""

from .arrays import copy_of, values_and_format

__all__ = ["copy_of", "values_and_format"]
