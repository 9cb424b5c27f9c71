"""How long a passing check takes: of attention on a CPU and on a GPU, and of plain arrays."""

import argparse
import resource
import sys
import time

import ml_dtypes
import numpy as np

from fp8lab import compare, compare_kernel, reference


def float64_attention(q, k, v, dout):
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    leaves = [x.double().transpose(1, 2).requires_grad_() for x in (q, k, v)]
    with sdpa_kernel(SDPBackend.MATH):
        out = torch.nn.functional.scaled_dot_product_attention(*leaves)
    grads = torch.autograd.grad(out, leaves, dout.double().transpose(1, 2))
    results = (x.detach().transpose(1, 2).bfloat16() for x in (out, *grads))
    return dict(zip(("out", "dq", "dk", "dv"), results, strict=True))


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def on_cpu():
    import torch

    torch.manual_seed(0)
    tensors = torch.randn(4, 1, 2048, 4, 64).bfloat16()
    torchs, ours = [], []
    for _ in range(3):
        actual, seconds = timed(lambda: float64_attention(*tensors))
        torchs.append(seconds)
        ours.append(timed(lambda x=actual: compare(x, reference.attention(*tensors)).check())[1])
    print(
        f"(1, 4, 2048, 64), torch on {torch.get_num_threads()} threads: its float64 pass "
        f"{min(torchs):.2f} s, the check {min(ours):.2f} s, {min(ours) / min(torchs):.1f} times"
    )


def memory():
    """The exact values stand for the kernel's, as torch's float64 pass would need 13 GB.

    torch is not imported, as its own memory would count.
    """
    tensors = np.random.default_rng(0).standard_normal((4, 1, 20480, 1, 64))
    expected = reference.attention(*tensors.astype(ml_dtypes.bfloat16))
    compare({name: x.exact.astype(np.float32) for name, x in expected.items()}, expected).check()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"(1, 1, 20480, 64): the process's peak is {peak:.0f} MiB")


def plain_arrays():
    """The peak is taken before assert_allclose runs, as that takes more memory itself."""
    wanted = np.random.default_rng(0).standard_normal((8192, 4096), np.float32)
    got = wanted.astype(ml_dtypes.bfloat16)
    ours = min(timed(lambda: compare(got, wanted).check())[1] for _ in range(3))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    got = got.astype(np.float32)
    theirs = min(timed(lambda: np.testing.assert_allclose(got, wanted, 0.01))[1] for _ in range(3))
    print(
        f"8192 x 4096: compare {ours:.2f} s, assert_allclose {theirs:.2f} s, "
        f"{ours / theirs:.1f} times; the process's peak is {peak:.0f} MiB"
    )


def on_gpu():
    import torch

    torch.manual_seed(0)
    if not torch.cuda.is_available():
        sys.exit("this part needs a Hopper GPU, and CuPy")
    from fp8lab import kernels

    # The first size is there to compile.
    for shape in ((1, 8192, 1, 128), (2, 8192, 16, 128)):
        *qkv, dout = torch.randn(4, *shape, device="cuda").bfloat16()
        report, seconds = timed(
            lambda qkv=qkv, dout=dout: compare_kernel(
                reference.attention, kernels.attention, *qkv, dout=dout, recipe="fp8lab"
            )
        )
        report.check()
        print(f"{torch.cuda.get_device_name()}, (batch, seq, head, dim) {shape}: {seconds:.1f} s")


if __name__ == "__main__":
    parts = {"cpu": on_cpu, "memory": memory, "arrays": plain_arrays, "gpu": on_gpu}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
