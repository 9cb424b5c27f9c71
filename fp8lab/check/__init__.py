"""What users call."""

from .arrays import compare, vis_close
from .kernel import compare_kernel
from .report import Report

__all__ = ["Report", "compare", "compare_kernel", "vis_close"]
