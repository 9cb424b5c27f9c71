"""The simulator's CPU time on our attention, forward and backward.

python benchmarks/simulator.py [CHECKOUT]

With the folder of another version of fp8lab, the two take turns, each in its own process.
"""

import os
import statistics
import sys
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

# (batch, tokens, heads, channels), and whether the mask is causal
CASES = (((1, 100, 2, 64), True), ((1, 300, 2, 128), False), ((1, 512, 2, 128), True))
ROUNDS = 5


def attention(checkout, shape, causal):
    """The seconds that it takes, and a checksum of the output and the gradients."""
    sys.path.insert(0, str(checkout))
    import torch

    from fp8lab import kernels, simulate

    drawn = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    q, k, v, dout = (x.bfloat16().requires_grad_() for x in drawn)
    start = time.process_time()
    with simulate():
        out = kernels.attention(q, k, v, causal=causal)
        gradients = torch.autograd.grad(out, (q, k, v), dout)
    seconds = time.process_time() - start
    return seconds, zlib.crc32(torch.stack([out.detach(), *gradients]).view(torch.uint8).numpy())


def main(*other):
    workers = {folder: ProcessPoolExecutor(1) for folder in (Path(__file__).parents[1], *other)}
    for case in CASES:
        rounds = [
            [worker.submit(attention, folder, *case).result() for folder, worker in workers.items()]
            for _ in range(ROUNDS)
        ]
        ours, *theirs = (
            statistics.median(x for x, _ in runs) for runs in zip(*rounds, strict=True)
        )
        line = f"{case[0]}, causal={case[1]}: {ours:.2f} s"
        if theirs:
            same = len({checksum for runs in rounds for _, checksum in runs}) == 1
            line += f", the other {theirs[0]:.2f} s: {theirs[0] / ours:.1f} x, same bits: {same}"
        print(line)


if __name__ == "__main__":
    main(*sys.argv[1:])
