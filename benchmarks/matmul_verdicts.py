"""Count false alarms on sound matmuls, and planted faults caught. Runs on a CPU."""

import argparse
from collections import Counter

from fp8lab.reference.cores.models import MODELS
from tests.sound.matmul import INPUTS
from tests.sound.matmul_runs import faulty_runs, sound_run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=1500, help="sound runs")
    parser.add_argument("--faulty", type=int, default=10, help="runs of each fault at each K")
    parser.add_argument("--core", choices=MODELS, help="of the sound runs; by default Hopper's")
    options = parser.parse_args()
    verdicts, worst, kinds = Counter(), 0.0, list(INPUTS)
    for seed in range(options.first_seed, options.first_seed + options.runs):
        report, drawn = sound_run(seed, kinds[seed % len(kinds)], core=MODELS.get(options.core))
        verdicts[report.verdict] += 1
        worst = max(worst, report.tensors["out"].worst)
        if report.findings:
            print(f"{drawn}:\n{report}")
    print(f"sound runs: {dict(verdicts)}; the largest error is {worst:.1f} x the noise")
    for accumulator in ("promoted", "fast"):
        for depth in (512, 2048, 8192):
            caught = Counter()
            for seed in range(options.first_seed, options.first_seed + options.faulty):
                for fault, report in faulty_runs(seed, accumulator, (128, 256, depth)):
                    caught[fault] += report.verdict == "fault"
            print(f"{accumulator}, K = {depth}, caught of {options.faulty}: {dict(caught)}")


if __name__ == "__main__":
    main()
