"""The simulator's CPU time on our attention, forward and backward.

To compare with another version, run this file with that version's checkout on PYTHONPATH. Equal
checksums mean that the two give the same bits.
"""

import os
import time
import zlib

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import torch

import fp8lab
from fp8lab import kernels

# (batch, tokens, heads, channels), and whether the mask is causal
CASES = (((1, 100, 2, 64), True), ((1, 300, 2, 128), False), ((1, 512, 2, 128), True))


def attention(shape, causal):
    """The seconds that it takes, and a checksum of the output and the gradients."""
    drawn = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    q, k, v, dout = (x.bfloat16().requires_grad_() for x in drawn)
    start = time.process_time()
    with fp8lab.simulate():
        out = kernels.attention(q, k, v, causal=causal)
        gradients = torch.autograd.grad(out, (q, k, v), dout)
    seconds = time.process_time() - start
    return seconds, zlib.crc32(torch.stack([out.detach(), *gradients]).view(torch.uint8).numpy())


def main():
    for shape, causal in CASES:
        seconds, checksum = min(attention(shape, causal) for _ in range(3))
        print(f"{shape}, causal={causal}: {seconds:.3f} s, checksum {checksum:08x}")


if __name__ == "__main__":
    main()
