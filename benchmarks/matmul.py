"""The matmul kernels beside torch's, with the same accumulator on both sides, in one run."""

import argparse
import statistics
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import triton

from fp8lab import compare, compare_kernel, kernels, reference
from tests.matmuls import SCALINGS, for_torch, torch_grouped_mm, torch_scaled_mm

SHAPES = [(8192, 8192, 8192), (4096, 7168, 2048), (4096, 4096, 4096)]
BY_ROWS = [(rows, 4096, 4096) for rows in (16, 64, 256, 1024, 4096)]
GROUPED_SHAPES = [(8, 16384, 4096, 7168), (64, 16384, 2048, 4096), (32, 1024, 4096, 7168)]
BLOCKS = "1x128 with 128x128"
TURNS, REPEATS = 20, 4
ACCUMULATORS = ("fast", "promoted")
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


def by_the_clock(runs):
    """Each one's median milliseconds by the host's clock, called from Python back to back for
    about 5 ms, until the GPU has finished. They take turns."""

    def burst(run, calls):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / calls

    calls = max(round(5 / min(burst(run, 5) for run in runs * 2)), 5)
    times = [[] for _ in runs]
    for turn in range(TURNS):
        for run, found in list(zip(runs, times, strict=True))[:: 1 if turn % 2 else -1]:
            found.append(burst(run, calls))
    return [statistics.median(x) for x in times]


def race(label, operations, ours, theirs):
    """Print both sides' figures, and return how many times as fast ours is: in a CUDA graph, which
    times the GPU alone, and called from Python."""
    python = by_the_clock([ours, theirs])
    device = milliseconds([graphed(ours), graphed(theirs)])
    ratios = device[1] / device[0], python[1] / python[0]
    rates = "".join(f"{operations / ms / 1e9:7.0f}" for ms in device)
    calls = "".join(f"{ms * 1e3:8.1f}" for ms in python)
    print(f"  {label!s:26}{rates}{ratios[0]:7.2f}{calls}{ratios[1]:7.2f}", flush=True)
    return ratios


def summarise(label, ratios):
    device, python = (statistics.geometric_mean(x) for x in zip(*ratios, strict=True))
    print(f"  {label:40}{device:7.3f}{python:23.3f}")
    return ratios


def dense(shape, scaling, accumulator):
    m, n, k = shape
    a, b = quantized([(m, k), (n, k)], scaling)
    # torch's arguments are made here, so that its time is that of its own call alone.
    arguments = (a.codes, b.codes.T, a.descale, b.descale.T if b.descale.ndim else b.descale)
    options = {"out_dtype": torch.bfloat16, "use_fast_accum": accumulator == "fast"}
    runs = [
        partial(kernels.scaled_matmul, a, b, accumulator=accumulator),
        partial(torch._scaled_mm, *arguments, **options),
    ]
    third_calls = [[run() for _ in range(3)][-1] for run in runs]  # ours is then a replay
    check_outputs(third_calls, a, b, min(m, 128), accumulator=accumulator)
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


def dense_table(shapes, blocks):
    for accumulator in ACCUMULATORS:
        ratios = []
        for scaling in ["tensor", "row"] + [BLOCKS] * (blocks and accumulator == "promoted"):
            print(f"{accumulator}, {scaling}: (M, N, K)")
            ratios += summarise("geometric mean", [dense(x, scaling, accumulator) for x in shapes])
        summarise(f"geometric mean of all {accumulator}", ratios)


def grouped_table():
    for accumulator in ACCUMULATORS:
        print(f"{accumulator}, grouped: (G, M, N, K)")
        summarise("geometric mean", [grouped(shape, accumulator) for shape in GROUPED_SHAPES])


def fused_table():
    for accumulator in ACCUMULATORS:
        print(f"{accumulator}, bias + GELU + amax + e4m3")
        fused(SHAPES[1], accumulator)


def check_time():
    a, b = quantized([(4096, 4096)] * 2, "row")
    for call in ("first, which compiles", "second", "third"):
        start = time.perf_counter()
        compare_kernel(reference.scaled_matmul, kernels.scaled_matmul, a, b).check()
        print(f"compare_kernel at 4096^3, the {call}: {time.perf_counter() - start:.2f} s")


PARTS = {
    "large": partial(dense_table, SHAPES, blocks=True),
    "rows": partial(dense_table, BY_ROWS, blocks=False),
    "grouped": grouped_table,
    "fused": fused_table,
    "check": check_time,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parts = parser.parse_args(arguments).parts
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a Hopper GPU")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"{'':28}{'in a graph: TFLOP/s':>21}{'from Python: us a call':>23}")
    print(f"{'':28}{'fp8lab':>7}{'torch':>7}{'ratio':>7}{'fp8lab':>8}{'torch':>8}{'ratio':>7}")
    for part in parts:
        PARTS[part]()


if __name__ == "__main__":
    main()
