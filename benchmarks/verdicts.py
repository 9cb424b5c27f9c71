"""Count false alarms on sound implementations, and planted faults caught. Runs on a CPU."""

import argparse
from collections import Counter
from multiprocessing import Pool

from tests.sound.inputs import KINDS
from tests.sound.judging import faulty_runs, sound_run


def sound(kind, seed):
    report = sound_run(kind, seed)[0]
    if not report.ok:
        print(f"{kind}, seed {seed}:\n{report}")
    return report.verdict, max(result.worst for result in report.tensors.values())


def faulty(seed):
    return [(fault, report.verdict == "fault") for fault, report in faulty_runs(seed)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=10_000)
    parser.add_argument("--seeds", type=int, default=110, help="runs of each kind of input")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    with Pool() as pool:
        runs = pool.starmap(sound, [(kind, seed) for seed in seeds for kind in KINDS], chunksize=8)
        faults = Counter(pair for pairs in pool.map(faulty, seeds) for pair in pairs)
    print(f"{len(runs)} sound runs: {dict(Counter(verdict for verdict, _ in runs))}")
    print(f"largest error of a sound run: {max(worst for _, worst in runs):.1f} x the noise")
    for fault in dict.fromkeys(fault for fault, _ in faults):
        caught = faults[fault, True]
        print(f"{fault:27}caught {caught} of {caught + faults[fault, False]}")


if __name__ == "__main__":
    main()
