"""Measure what importing fp8lab and a large failing check cost: python scripts/measure.py"""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import fp8lab

IMPORTS = ("numpy", "fp8lab", "fp8lab.check", "fp8lab.pytest_plugin", "pytest")


def import_seconds(module):
    """CPU time, the best of seven fresh interpreters."""
    code = f"import time; t = time.process_time(); import {module}; print(time.process_time() - t)"
    command, env = [sys.executable, "-c", code], os.environ | {"OMP_NUM_THREADS": "1"}
    return min(float(subprocess.check_output(command, env=env)) for _ in range(7))


def failing_seconds(actual, expected, offsets, name):
    start = time.process_time()
    try:
        fp8lab.vis_close(actual, expected, cu_seqlens=offsets, out_dir=Path("fp8lab-report", name))
    except AssertionError:
        return time.process_time() - start
    raise SystemExit(f"{name}: the check passed")


def main():
    for module in IMPORTS:
        print(f"import {module}: {import_seconds(module):.3f} s")
    rng = np.random.default_rng(0)
    expected = rng.standard_normal((32768, 8, 64), np.float32)
    offsets = [0, *np.sort(rng.choice(32767, 199, replace=False) + 1), 32768]
    actual = expected.copy()
    actual[20000, 3, 5] += 1
    print(f"one bad element: {failing_seconds(actual, expected, offsets, 'one'):.1f} s")
    actual[np.array(offsets[1:]) - 1] = 0
    print(f"a bad row in each sequence: {failing_seconds(actual, expected, offsets, 'each'):.1f} s")


if __name__ == "__main__":
    main()
