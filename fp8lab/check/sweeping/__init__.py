"""Check a kernel with no inputs given: on seeded cases that are built to reveal faults."""

from .api import SweepReport, sweep, sweep_cases
from .case import Case

__all__ = ["Case", "SweepReport", "sweep", "sweep_cases"]
