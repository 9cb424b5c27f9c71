"""python -m benchmarks.faults.sweeps: `sweep` on every entry, with no inputs given."""

import argparse
import multiprocessing
import tempfile
import time
from contextlib import nullcontext
from functools import partial

import fp8lab
from fp8lab import reference

from .catalogue import FAULTS, SOUND
from .running import has_gpu


def swept(entry, seed=0, **limits):
    """The report, and the seconds that it took. Triton entries need a GPU or the simulator."""
    limits = {"device": None if entry.triton else "numpy", "seed": seed, **entry.options, **limits}
    if entry.operation == "attention":
        limits["grad"] = "returned"
    if entry.operation.endswith("matmul"):
        limits["also"] = "swizzled"
    limits |= entry.limits
    start = time.perf_counter()
    simulated = entry.triton and not has_gpu()
    with tempfile.TemporaryDirectory() as folder, fp8lab.simulate() if simulated else nullcontext():
        ref = getattr(reference, entry.operation)
        report = fp8lab.sweep(
            ref, entry.impl, skip=entry.unsupported, out_dir=folder, progress=False, **limits
        )
    return report, time.perf_counter() - start


def _row(entry, seed):
    report, seconds = swept(entry, seed)
    kind = report.findings[0].kind if report.findings else report.verdict
    right = kind in entry.kinds if entry.twin else report.ok
    print(
        f"{entry.name:48}{kind:20}{'' if right else '<-':3}{seconds:5.1f} s  {report.case}",
        flush=True,
    )
    return bool(entry.twin), not report.ok, right, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="SUBSTRING", help="of the entries' names")
    parser.add_argument("--seed", type=int, default=20_000)
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    options = parser.parse_args()
    entries = [entry for entry in (*FAULTS, *SOUND) if options.only in entry.name]
    if not has_gpu() and "triton" not in options.only:
        print("no GPU, so no Triton entries: --only triton runs them in the simulator")
        entries = [entry for entry in entries if not entry.triton]
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        rows = pool.map(partial(_row, seed=options.seed), entries, chunksize=1)
    for faulty, title, failing in ((True, "faults", "caught"), (False, "sound", "false alarms")):
        if own := [row[1:] for row in rows if row[0] == faulty]:
            failed, right, seconds = zip(*own, strict=True)
            named = f", {sum(right)} named rightly" * faulty + f", in at most {max(seconds):.0f} s"
            print(f"{len(own)} {title}: {sum(failed)} {failing}{named}")


if __name__ == "__main__":
    main()
