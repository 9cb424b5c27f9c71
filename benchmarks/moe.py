"""`kernels.moe` beside vLLM's Triton MoE and a pipeline on `torch._scaled_grouped_mm`, and the
fused casts beside a device copy, each in one run. The targets are 1.2 times the faster peer, and
80% of the copy's bandwidth."""

import argparse
import statistics
import sys
from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
import triton

from fp8lab import compare, kernels, reference, simulate

from .matmul import by_the_clock, graphed, last_rows, milliseconds
from .moe_peers import BLOCKS, layer, routing, vllm_moe, vllm_on_cpu, vllm_on_gpu

# Experts, top k, hidden and inner sizes. vLLM has tuned tiles for most of these on an H200.
LAYERS = {
    "Mixtral 8x7B": (8, 2, 4096, 14336),
    "Qwen3 30B": (128, 8, 2048, 768),
    "DeepSeek V3, an eighth of each expert": (256, 8, 7168, 256),
}
SCALINGS = ("row", "128x128")
TOKENS = (16, 64, 256, 1024, 4096, 8192)
CAST_SHAPES = ((32768, 4096), (16384, 7168))  # of the output
CASTS = {"row": {"block": -1}, "1x128": {"block": 128}, "MX": {"block": 32, "rule": "mx_rceil"}}
MOST_ERROR = 0.15  # of any row, relative L2: each side casts x and the hidden values its own way


def _cast_rows(x):
    descale = (x.abs().amax(-1).float() / 448).clamp_min(1e-12)
    return (x / descale[:, None]).to(torch.float8_e4m3fn), descale


def _gathered(x, ids, experts):
    sorted_ids, order = ids.flatten().sort()
    ends = torch.searchsorted(sorted_ids, torch.arange(1, experts + 1, device=x.device).int())
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return *_cast_rows(x[order // ids.shape[1]]), ends.int(), rows.view(ids.shape)


def _gated(gate_up):
    gate, up = gate_up.float().chunk(2, -1)
    return _cast_rows(F.silu(gate) * up)


def _summed(y, rows, weights):
    return (y[rows] * weights[..., None]).sum(1).bfloat16()


def torch_moe(compiler):
    """For weights with a scale for each row, the only ones that torch's grouped matmul takes."""
    gathered, gated, summed = map(compiler, (_gathered, _gated, _summed))

    def times(codes, descale, w, ends):
        return torch._scaled_grouped_mm(
            codes, w.codes.mT, descale, w.descale[..., 0], offs=ends,
            out_dtype=torch.bfloat16, use_fast_accum=True,
        )  # fmt: skip

    def moe(x, w1, w2, weights, ids):
        codes, descale, ends, rows = gathered(x, ids, w1.shape[0])
        return summed(times(*gated(times(codes, descale, w1, ends)), w2, ends), rows, weights)

    return moe


def _grouped_mm_on_cpu(a, b, a_descale, b_descale, offs, out_dtype, use_fast_accum):
    group = torch.bucketize(torch.arange(len(a)), offs, right=True)
    product = torch.einsum("mk,mkn->mn", a.float(), b.float()[group])
    return (product * a_descale[:, None] * b_descale[group]).to(out_dtype)


def _race(tokens, runs):
    """Print the times, and return how many times as fast ours is: in a graph, and from Python."""
    python = by_the_clock(runs)
    found = milliseconds([graphed(run) for run in runs]), python
    ratios = [min(ms[1:]) / ms[0] for ms in found]
    cells = ("".join(f"{1e3 * t:8.0f}" for t in ms).ljust(24) for ms in found)
    row = "".join(f"{cell}{ratio:8.2f}" for cell, ratio in zip(cells, ratios, strict=True))
    print(f"{tokens:8}{row}", flush=True)
    return ratios


def layers(shapes, counts, vllm, device):
    on_gpu, ratios = device == "cuda", []
    print(f"{'':10}{'in a graph, us':32}from Python, us")
    print(f"{'tokens':>8}{'  fp8lab    vLLM   torch   ratio' * 2}")
    for name, (experts, top_k, hidden, inner) in shapes.items():
        for scaling in SCALINGS:
            print(f"{name}, {scaling}")
            _, *weights, _, _ = layer(1, experts, top_k, hidden, inner, BLOCKS[scaling], device)
            for tokens in counts:
                x = torch.randn(tokens, hidden, device=device, dtype=torch.bfloat16)
                inputs = x, *weights, *routing(tokens, experts, top_k, device)
                torch.compiler.reset()  # so that each size gets code of its own
                pipeline = torch_moe(partial(torch.compile, dynamic=False, disable=not on_gpu))
                sides = [kernels.moe, vllm, pipeline][: 3 if scaling == "row" else 2]
                runs = [partial(side, *inputs) for side in sides]
                # On a GPU, our third call is a replay of the second.
                ours, *theirs = ([run() for _ in range(1 + 2 * on_gpu)][-1].float() for run in runs)
                error = max(((ours - y).norm(dim=1) / y.norm(dim=1)).max() for y in theirs)
                assert error < MOST_ERROR, f"a row is {error:.1%} from a peer's"
                if on_gpu:
                    ratios.append(_race(tokens, runs))
                else:
                    print(f"{tokens:8}  every row is within {error:.1%} of the peers'")
    if on_gpu:
        for how, own in zip(("in a graph", "from Python"), zip(*ratios, strict=True), strict=True):
            mean = statistics.geometric_mean(own)
            print(
                f"{how}: {mean:.2f} times the faster peer (geometric mean), {min(own):.2f} at least"
            )


def casts(shapes, device):
    """Bytes read and written in a second, as a share of a copy's."""
    randn = partial(torch.randn, device=device, dtype=torch.bfloat16)
    for rows, width in shapes:
        x, gate_up, weight = randn(rows, width), randn(rows, 2 * width), randn(width)
        copy = partial(torch.empty_like(gate_up).copy_, gate_up)
        print(f"{rows} x {width}")
        for label, name, inputs, options in (
            ("RMSNorm", "rms_norm_quantize", (x, weight), {}),
            ("RMSNorm, residual", "rms_norm_quantize", (x, weight), {"residual": randn(x.shape)}),
            ("SwiGLU", "swiglu_quantize", (gate_up,), {}),
            ("SwiGLU, gpt-oss", "swiglu_quantize", (gate_up,), {"activation": "swigluoai"}),
        ):
            for scaling, cast in CASTS.items():
                run = partial(getattr(kernels, name), *inputs, **options, **cast)
                out, *total = run() if "residual" in options else (run(),)
                last = {n: t[-64:] if n == "residual" else t for n, t in options.items()}
                wanted = getattr(reference, name)(inputs[0][-64:], *inputs[1:], **last, **cast)
                compare(last_rows(out, 64), wanted).check()
                moved = inputs[0].nbytes + out.codes.nbytes + out.descale.nbytes
                moved += 2 * sum(t.nbytes for t in total)
                words = "right"
                if device == "cuda":
                    ours, theirs = milliseconds([run, copy])
                    share = moved / ours / (2 * gate_up.nbytes / theirs)
                    words = (
                        f"{ours:7.3f} ms {moved / ours / 1e9:5.2f} TB/s {share:5.0%} of the copy"
                    )
                print(f"  {label:20}{scaling:7}{words}", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=("moe", "casts"), default=("moe", "casts"))
    parser.add_argument("--cpu", action="store_true", help="only check the results, at tiny sizes")
    options = parser.parse_args(arguments)
    if not (options.cpu or torch.cuda.is_available()):
        sys.exit("this benchmark needs a Hopper GPU, or --cpu")
    torch.manual_seed(0)
    device = "cpu" if options.cpu else "cuda"
    with ExitStack() as stack:
        if options.cpu:
            stack.enter_context(simulate())
            stack.enter_context(mock.patch.object(torch, "_scaled_grouped_mm", _grouped_mm_on_cpu))
        machine = "simulated, with no times" if options.cpu else torch.cuda.get_device_name()
        print(f"{machine}, torch {torch.__version__}, Triton {triton.__version__}")
        if "moe" in options.parts:
            vllm = vllm_moe(stack.enter_context(vllm_on_cpu() if options.cpu else vllm_on_gpu()))
            cases = ({"tiny": (4, 2, 256, 128)}, (16,)) if options.cpu else (LAYERS, TOKENS)
            layers(*cases, vllm, device)
        if "casts" in options.parts:
            casts([(8, 256)] if options.cpu else CAST_SHAPES, device)


if __name__ == "__main__":
    main()
