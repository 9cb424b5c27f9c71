"""`python -m benchmarks.libraries`: false alarms on torch's own GPU kernels.

Each is judged in two ways: by `compare_kernel`, and by the budget that `expect` samples. The
smallest gain that the sampled budget would catch is then planted twice over, and must be caught.
"""

import argparse
import time
from collections import Counter
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fp8lab import compare, compare_kernel, expect

KINDS = {
    "Gaussian": lambda x: x,
    "positive": torch.abs,
    "outliers": lambda x: x * (1 + 30 * (torch.rand(x.shape[-1], device=x.device) < 0.02)),
}


def scaled_matmuls(randn):
    def ref(a, sa, b, sb):
        return (a.float() * sa) @ (b.float() * sb).T

    def cast(x, rowwise):
        descale = (x.abs().amax(-1, keepdim=True) if rowwise else x.abs().max()) / 448
        return (x / descale).to(torch.float8_e4m3fn), descale

    for fast, rowwise, depth, kind in product((0, 1), (0, 1), (256, 4096, 16384), KINDS):

        def kernel(a, sa, b, sb, fast=bool(fast)):
            sb = sb.T if sb.ndim else sb
            return torch._scaled_mm(a, b.T, sa, sb, out_dtype=torch.bfloat16, use_fast_accum=fast)

        inputs = [x for n in (128, 256) for x in cast(KINDS[kind](randn(n, depth)), rowwise)]
        name = f"torch._scaled_mm, {'fast' if fast else 'promoted'} sums"
        yield name, (rowwise, depth, kind), ref, kernel, inputs, None


def attentions(randn):
    def ref(q, k, v, causal):
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1) & causal
        return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v.float()

    def kernel(backend, q, k, v, causal):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    backends = ["FLASH"] + ["CUDNN", "EFFICIENT"] * randn(1).is_cuda
    shapes = ((torch.bfloat16, 300, 1, 0), (torch.float16, 512, 3, 0), (torch.bfloat16, 256, 1, 2))
    for backend, causal, (dtype, tokens, sharp, mean) in product(backends, (False, True), shapes):
        q, k, v, dout = randn(4, 1, 2, tokens, 64)
        inputs = [*(x.to(dtype) for x in (q * sharp, k + mean, v + mean)), causal]
        run = partial(kernel, getattr(SDPBackend, f"{backend}_ATTENTION"))
        name = f"attention and gradients, {backend.lower()}"
        yield name, (causal, dtype, tokens), ref, run, inputs, dout.to(dtype)


def float32_matmuls(randn):
    for depth, kind in product((64, 4096, 65536), KINDS):
        inputs = [KINDS[kind](randn(*shape)) for shape in ((128, depth), (256, depth))]
        ref, kernel = (lambda a, b: a.double() @ b.double().T), (lambda a, b: a @ b.T)
        yield "float32 cuBLAS against float64", (depth, kind), ref, kernel, inputs, None


def results_of(kernel, inputs, dout):
    if dout is None:
        return {"out": kernel(*inputs)}
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    out = kernel(*leaves, *inputs[3:])
    grads = torch.autograd.grad(out, leaves, dout)
    return dict(zip(("out", "dq", "dk", "dv"), (out.detach(), *grads), strict=True))


def main():
    families = {x.__name__: x for x in (scaled_matmuls, attentions, float32_matmuls)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(families))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    counts, gains = Counter(), {}
    for family in options.families:
        cases = families[family](lambda *shape: torch.randn(shape, device=options.device))
        for name, case, ref, kernel, inputs, dout in cases:
            start = time.perf_counter()
            actual, expected = results_of(kernel, inputs, dout), expect(ref, *inputs, dout=dout)
            sampled = compare(actual, expected)
            traced = compare_kernel(ref, kernel, *inputs, dout=dout)
            for report in (sampled, traced):
                if not report.ok:
                    print(f"{name} {case}:\n{report}")
            least = sampled.tensors["out"].sensitivity or 1
            planted = compare({"out": actual["out"].double() * (1 - 2 * least)}, expected)
            counts.update({(name, "runs"): 1, (name, "caught"): not planted.ok})
            counts.update({(name, "sampled"): not sampled.ok, (name, "traced"): not traced.ok})
            gains.setdefault(name, []).append(least)
            worst = max(x.worst / x.limit for x in sampled.tensors.values())
            print(
                f"{name} {case}: logic {traced.logic}, largest error {worst:.0%} of the budget, "
                f"sees a gain of {least:.2g}, {time.perf_counter() - start:.1f} s",
                flush=True,
            )
    print("| kernel | runs | alarms of compare_kernel | of expect | gain seen | twice it caught |")
    for name, seen in gains.items():
        runs, traced, sampled, caught = (
            int(counts[name, x]) for x in ("runs", "traced", "sampled", "caught")
        )
        span = f"{100 * min(seen):.2g}% to {100 * max(seen):.2g}%"
        print(f"| {name} | {runs} | {traced} | {sampled} | {span} | {caught} |")


if __name__ == "__main__":
    main()
