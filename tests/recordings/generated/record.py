"""On a Hopper GPU: python -m tests.recordings.generated.record [FILE]

There is a recording for each release of Triton, since they differ in what some expressions mean.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import triton
from triton.compiler.errors import CompilationError

from .catalogue import CASES
from .running import kernels_of, result_in, words_of

RECORDING = Path(__file__).with_name(f"triton-{'.'.join(triton.__version__.split('.')[:2])}.npz")
_BATCH = 24


def results(cases, device="cuda"):
    """By name. A case that does not compile is left out, and found by halving its batch."""
    words = words_of(cases).to(device)
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
    with kernels_of(cases) as module:
        try:
            module.batch[1,](words, enable_fp_fusion=True)
        except (CompilationError, RuntimeError) as error:
            if len(cases) == 1:
                print(f"left out: {cases[0].name}: {type(error).__name__}", file=sys.stderr)
                return {}
            return results(cases[::2], device) | results(cases[1::2], device)
    return {x.name: result_in(own) for x, own in zip(cases, words.cpu().numpy(), strict=True)}


def save(target, recorded, about):
    sizes, words = [len(x) for x in recorded.values()], np.concatenate(list(recorded.values()))
    np.savez_compressed(target, about=about, names=list(recorded), sizes=sizes, words=words)


def load(source):
    with np.load(source) as file:
        parts = np.split(file["words"], np.cumsum(file["sizes"])[:-1])
        return dict(zip(file["names"].tolist(), parts, strict=True))


def main(target=RECORDING):
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        sys.exit("recording needs a Hopper GPU")
    batches = [CASES[at : at + _BATCH] for at in range(0, len(CASES), _BATCH)]
    with ProcessPoolExecutor(min(os.cpu_count(), 8), multiprocessing.get_context("spawn")) as pool:
        recorded = {name: x for part in pool.map(results, batches) for name, x in part.items()}
    save(target, recorded, f"{torch.cuda.get_device_name()}, Triton {triton.__version__}")
    print(f"{len(recorded)} of {len(CASES)} cases in {target}")


if __name__ == "__main__":
    main(*sys.argv[1:])
