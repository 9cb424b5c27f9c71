"""Attention forward plus backward from bf16 inputs: fp8lab beside torch's backends, in one run."""

import statistics
import sys
from functools import partial

import torch
import triton
from torch.nn.attention import SDPBackend, sdpa_kernel

from fp8lab import compare, kernels, reference

BATCH, HEADS, LENGTH, DIM = 2, 16, 8192, 128
ROUNDS = 3
RECIPES = ("fp8lab", "rocm", "cudnn", "mxfp8", "cudnn_mxfp8")
MOST_ERROR = 0.08  # relative L2; quantizing the inputs alone costs about 0.05


def sdpa(backend, q, k, v, causal):
    with sdpa_kernel(backend):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal)
    return out.transpose(1, 2)


CONTENDERS = {
    "torch flash bf16": partial(sdpa, SDPBackend.FLASH_ATTENTION),
    "cuDNN bf16": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    **{name: partial(kernels.attention, recipe=name) for name in RECIPES},
}


def step(attention, inputs, dout, causal):
    out = attention(*inputs, causal=causal)
    return out, *torch.autograd.grad(out, inputs, dout)


def check_outputs(inputs, dout, causal):
    """Every element against flash, and the last head against the numpy reference."""
    results = {name: step(f, inputs, dout, causal) for name, f in CONTENDERS.items()}
    for name, tensors in results.items():
        for got, wanted in zip(tensors, results["torch flash bf16"], strict=True):
            error = (got.float() - wanted.float()).norm() / wanted.float().norm()
            assert error < MOST_ERROR, f"{name} is {error:.1%} from flash"
    last_head = [x[-1:, :, -1:] for x in (*inputs, dout, *results["fp8lab"])]
    expected = reference.attention(*last_head[:4], causal=causal, recipe="fp8lab")
    compare(dict(zip(("out", "dq", "dk", "dv"), last_head[4:], strict=True)), expected).check()


def speed(causal):
    *inputs, dout = torch.randn(4, BATCH, LENGTH, HEADS, DIM, device="cuda").bfloat16()
    inputs = [x.clone().requires_grad_() for x in inputs]
    check_outputs(inputs, dout, causal)
    times = {name: [] for name in CONTENDERS}
    for _ in range(ROUNDS):
        for name, attention in CONTENDERS.items():
            run = partial(step, attention, inputs, dout, causal)
            times[name].append(triton.testing.do_bench(run, rep=200, return_mode="median"))
    operations = 3.5 * 4 * BATCH * HEADS * LENGTH**2 * DIM / (2 if causal else 1)
    flash = statistics.median(times["torch flash bf16"])
    for name, rounds in times.items():
        ms = statistics.median(rounds)
        print(
            f"{'causal' if causal else 'full':7}{name:17}{ms:6.2f} ms ({min(rounds):.2f} to "
            f"{max(rounds):.2f}){operations / ms / 1e9:5.0f} TFLOP/s {flash / ms:5.2f} x flash"
        )


def gain(keys):
    """The least-squares factor between the output and float64 attention, with V of mean 2."""
    q, k, v = (torch.randn(1, n, 4, DIM, device="cuda") for n in (512, keys, keys))
    q, k, v = (x.bfloat16() for x in (q, k, v + 2))
    exact = sdpa(SDPBackend.MATH, q.double(), k.double(), v.double(), causal=False)
    return float((kernels.attention(q, k, v) * exact).sum() / exact.square().sum())


def main():
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a Hopper GPU")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"batch {BATCH}, {HEADS} heads, length {LENGTH}, dim {DIM}")
    for causal in (False, True):
        speed(causal)
    for keys in (1024, 8192, 32768):
        print(f"output gain at {keys} keys, V of mean 2: {gain(keys):.4f}")


if __name__ == "__main__":
    main()
