"""Count false alarms, faults caught and causes named, beside other projects' pass rules."""

import argparse
import multiprocessing
from functools import partial

from . import summary
from .catalogue import FAULTS, SOUND
from .running import has_gpu, run

_SOUND_SEEDS = 4  # Sound entries run on this many times the faults' seeds.
_SIMULATED_SEEDS = 6


def _tasks(entries, first_seed, seeds):
    """(entry, seed) pairs, seed by seed, as the entries of one seed share work."""
    simulated = any(entry.triton for entry in entries) and not has_gpu()

    def count(entry):
        if entry.triton and simulated:
            return min(seeds, _SIMULATED_SEEDS)
        return seeds if entry.twin else seeds * _SOUND_SEEDS

    indices = range(max(map(count, entries)))
    return [(entry, first_seed + i) for i in indices for entry in entries if i < count(entry)]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--first-seed", type=int, default=20_000)
    parser.add_argument(
        "--seeds",
        type=int,
        default=30,
        help=f"runs of each fault; sound entries get {_SOUND_SEEDS} times as many, and Triton ones "
        f"at most {_SIMULATED_SEEDS} without a GPU",
    )
    parser.add_argument("--only", default="", metavar="SUBSTRING", help="of the entries' names")
    parser.add_argument("--longer", type=int, default=0, help="tokens or rows added to lengths")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument(
        "--verbose", action="store_true", help="findings by fault; with --only, the wrong reports"
    )
    options = parser.parse_args()
    entries = [entry for entry in (*SOUND, *FAULTS) if options.only in entry.name]
    if not entries:
        parser.error(f"no entry's name contains {options.only!r}")
    if min(options.seeds, options.jobs) < 1 or min(options.first_seed, options.longer) < 0:
        parser.error("--seeds and --jobs must be positive, --first-seed and --longer not negative")

    tasks = _tasks(entries, options.first_seed, options.seeds)
    if options.jobs == 1:
        runs = [run(*task, options.longer) for task in tasks]
    else:
        with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:  # CUDA cannot fork.
            runs = pool.starmap(partial(run, longer=options.longer), tasks, chunksize=len(entries))
    if options.verbose:
        if options.only:
            summary.print_wrong_reports(runs)
        summary.print_faults(runs)
    summary.print_summary(runs)


if __name__ == "__main__":
    main()
