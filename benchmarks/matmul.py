"""The matmul kernels beside torch's, with the same accumulator on both sides, in one run."""

import statistics
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import triton

from fp8lab import compare, kernels, reference
from tests.matmuls import SCALINGS, for_torch, torch_grouped_mm, torch_scaled_mm

SHAPES = [(8192, 8192, 8192), (4096, 7168, 2048), (128, 7168, 8192)]
GROUPED_SHAPES = [(8, 16384, 4096, 7168), (64, 16384, 2048, 4096), (32, 1024, 4096, 7168)]
BLOCKS = "1x128 with 128x128"
TURNS, REPEATS = 40, 4
MOST_ERROR = 0.005  # of any row, relative L2: two bf16 roundings and two fast accumulators


def quantized(shapes, scaling):
    draws = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    pairs = zip(draws, SCALINGS[scaling], strict=True)
    return [for_torch(kernels.quantize(x, "e4m3", **options)) for x, options in pairs]


def last_rows(x, count):
    """Of a matrix, or of the last group's."""
    codes, descale = (x.codes, x.descale) if len(x.shape) == 2 else (x.codes[-1], x.descale[-1])
    descale = descale[-count // x.blocks.sizes[-2] :] if descale.ndim else descale
    return replace(x, codes=codes[-count:], descale=descale)


def check_outputs(outs, a, b, rows=128, most_error=MOST_ERROR, **options):
    """Every row against the other kernel's, and the last corner against the numpy reference."""
    ours, theirs = (out.float() for out in outs)
    error = ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max()
    assert error < most_error, f"a row is {error:.2%} from torch's"
    for out, extra in zip(outs, ({}, options.pop("for_torch", {})), strict=True):
        expected = reference.scaled_matmul(
            last_rows(a, rows), last_rows(b, 256), **options, **extra
        )
        compare(out[-rows:, -256:], expected).check()


def graphed(run):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def milliseconds(runs):
    """Each one's median, from a cold L2 cache. They take turns, as the GPU slows when it is hot."""
    flush = torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    events = [[] for _ in runs]
    for turn in range(TURNS):
        for run, pairs in list(zip(runs, events, strict=True))[:: 1 if turn % 2 else -1]:
            for _ in range(REPEATS):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                flush.zero_()
                start.record()
                run()
                end.record()
                pairs.append((start, end))
    torch.cuda.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in x) for x in events]


def race(label, operations, ours, theirs):
    """Print both rates, and return how many times as fast ours is: in a CUDA graph, which times the
    GPU alone, and called from Python."""
    ms = milliseconds([graphed(ours), graphed(theirs)]) + milliseconds([ours, theirs])
    ratios = ms[1] / ms[0], ms[3] / ms[2]
    rates = "".join(f"{operations / t / 1e9:7.0f}" for t in ms[:2])
    print(f"  {label!s:26}{rates}{ratios[0]:7.2f}{ratios[1]:7.2f}", flush=True)
    return ratios


def summarise(ratios):
    means = "".join(f"{statistics.geometric_mean(x):7.2f}" for x in zip(*ratios, strict=True))
    print(f"  {'geometric mean':40}{means}")


def dense(shape, scaling, accumulator):
    m, n, k = shape
    a, b = quantized([(m, k), (n, k)], scaling)
    runs = [
        partial(f, a, b, accumulator=accumulator) for f in (kernels.scaled_matmul, torch_scaled_mm)
    ]
    check_outputs([run() for run in runs], a, b, accumulator=accumulator)
    return race(shape, 2 * m * n * k, *runs)


def uneven_sizes(groups, rows):
    """Each group's share is uniform from 0.25 to 1.75 times the mean."""
    rng = np.random.default_rng(0)
    shares = rng.uniform(0.25, 1.75, groups)
    return torch.tensor(rng.multinomial(rows, shares / shares.sum()), device="cuda")


def grouped(shape, accumulator):
    groups, m, n, k = shape
    a, b = quantized([(m, k), (groups, n, k)], "row")
    sizes = uneven_sizes(groups, m)
    runs = [
        partial(kernels.grouped_matmul, a, b, group_sizes=sizes, accumulator=accumulator),
        partial(torch_grouped_mm, a, b, ends=sizes.cumsum(0).int(), accumulator=accumulator),
    ]
    check_outputs([run() for run in runs], a, b, int(sizes[-1]), accumulator=accumulator)
    return race(shape, 2 * m * n * k, *runs)


@torch.compile
def epilogue(product, bias, scale):
    """The amax goes by rows first, which compiles to faster code than one over all."""
    y = torch.nn.functional.gelu(product.float() + bias)
    return (y * scale).clamp(-448, 448).to(torch.float8_e4m3fn), y.abs().amax(1).amax()


def fused(shape, accumulator):
    m, n, k = shape
    a, b = quantized([(m, k), (n, k)], "tensor")
    a = replace(a, descale=a.descale * k**-0.5)
    bias = torch.randn(n, device="cuda", dtype=torch.bfloat16)
    options = {"activation": "gelu", "out_format": "e4m3", "accumulator": accumulator}
    options["out_scale"] = scale = torch.tensor(40.0, device="cuda")
    runs = [
        partial(kernels.scaled_matmul, a, b, bias=bias, return_amax=True, **options),
        lambda: epilogue(torch_scaled_mm(a, b, accumulator=accumulator), bias, scale),
    ]
    outs, amaxes = zip(*(run() for run in runs), strict=True)
    assert abs(amaxes[0] / amaxes[1] - 1) < 2**-7, f"the amaxes are {amaxes}"
    # torch's product is rounded to bf16 first, which moves a few outputs by a step of e4m3.
    unfused = {"product_format": "bf16"}
    check_outputs(outs, a, b, most_error=0.03, bias=bias[-256:], for_torch=unfused, **options)
    return race(shape, 2 * m * n * k, *runs)


def main():
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a Hopper GPU")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"{'TFLOP/s, and their ratio':28}{'fp8lab':>7}{'torch':>7}{'graph':>7}{'eager':>7}")
    for accumulator in ("fast", "promoted"):
        for scaling in ["tensor", "row"] + [BLOCKS] * (accumulator == "promoted"):
            print(f"{accumulator}, {scaling}: (M, N, K)")
            summarise([dense(shape, scaling, accumulator) for shape in SHAPES])
        print(f"{accumulator}, grouped: (G, M, N, K)")
        summarise([grouped(shape, accumulator) for shape in GROUPED_SHAPES])
        print(f"{accumulator}, bias + GELU + amax + e4m3")
        fused(SHAPES[1], accumulator)


if __name__ == "__main__":
    main()
