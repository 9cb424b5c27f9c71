"""What users call."""

from .arrays import compare, vis_close
from .emulation import compare_emulated
from .kernel import compare_kernel, expect
from .report import Report
from .sweeping import Case, SweepReport, sweep, sweep_cases

__all__ = [
    "Case",
    "Report",
    "SweepReport",
    "compare",
    "compare_emulated",
    "compare_kernel",
    "expect",
    "sweep",
    "sweep_cases",
    "vis_close",
]
