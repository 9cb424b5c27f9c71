"""Arrays and `Expected` in, plain data out: verdict, place and cause."""

from .outcome import Actual, Finding, Outcome, TensorResult
from .verdict import diff

__all__ = ["Actual", "Finding", "Outcome", "TensorResult", "diff"]
