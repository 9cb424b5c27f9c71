"""A Linear's forward and backward pass from Python, beside bf16's and torchao's, in one run.

python -m benchmarks.linear needs a Hopper GPU and torchao. With --tiny it runs in the simulator,
which shows that the benchmark works and nothing about speed.
"""

import argparse
import copy
import sys
import timeit
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
import triton
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from fp8lab import compare, kernels, reference, simulate

from .matmul import by_the_clock

# Tokens, output features and input features. The targets are for the first.
SHAPES = [(8192, 8192, 8192), (16384, 14336, 4096), (4096, 4096, 4096), (1024, 4096, 4096)]
TINY = (128, 64, 96)
TORCHAO_RECIPES = ("rowwise", "tensorwise")
TARGETS = {"bf16": 1.5, "torchao": 1.0}  # for rowwise: how many times as fast ours should be
CHECKED = 256  # the rows and columns of each result that are held against the reference


def layers(recipe, features, depth, device):
    plain = torch.nn.Linear(depth, features, bias=False, device=device, dtype=torch.bfloat16)
    made = {"fp8lab": kernels.convert(copy.deepcopy(plain), recipe), "bf16": plain}
    if recipe in TORCHAO_RECIPES:
        config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=device == "cpu")
        theirs = convert_to_float8_training(copy.deepcopy(plain), config=config)
        torch.compiler.reset()
        backend = "inductor" if device == "cuda" else "aot_eager"
        made["torchao"] = torch.compile(theirs, fullgraph=True, dynamic=False, backend=backend)
    return made


def step(layer, x, dout):
    out = layer(x)
    return out, *torch.autograd.grad(out, (x, layer.weight), dout)


def check_rowwise(results, x, w, dout):
    """A corner of each result. Under row scales, it depends only on the rows that make it."""
    operands = {"out": (x, w), "dx": (dout, w.T), "dw": (dout.T, x.T)}
    for got, (name, pair) in zip(results, operands.items(), strict=True):
        a, b = (reference.quantize(y[:CHECKED], "e4m3", block=-1, rule="pow2") for y in pair)
        accumulator = "fast" if name == "out" else "promoted"
        expected = reference.scaled_matmul(a, b, accumulator=accumulator)["out"]
        compare({name: got[:CHECKED, :CHECKED]}, {name: expected}).check()


def race(recipe, shape, device):
    """Print each one's time, and return how many times as fast as each peer ours is."""
    tokens, features, depth = shape
    x, dout = (torch.randn(tokens, n, device=device).bfloat16() for n in (depth, features))
    contenders = layers(recipe, features, depth, device)
    runs = {name: partial(step, y, x.requires_grad_(), dout) for name, y in contenders.items()}
    for name, run in runs.items():
        results = [run() for _ in range(3)][-1]  # the third call is the first that is replayed
        if recipe == "rowwise" and name != "bf16":
            check_rowwise(results, x, contenders["bf16"].weight, dout)
    if device == "cuda":
        times = by_the_clock(list(runs.values()))
    else:
        times = [timeit.timeit(run, number=1) * 1e3 for run in runs.values()]
    ours, *others = times
    ratios = {name: ms / ours for name, ms in zip(list(runs)[1:], others, strict=True)}
    peers = "".join(
        f"{name:>9} {ratio * ours:7.3f} ms ({ratio:.2f})" for name, ratio in ratios.items()
    )
    print(f"{recipe:11}{shape!s:22}fp8lab {ours:7.3f} ms{peers}", flush=True)
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="one small shape, in the simulator")
    parser.add_argument("--recipes", nargs="+", default=["rowwise", "tensorwise", "blockwise"])
    options = parser.parse_args()
    if not (options.tiny or torch.cuda.is_available()):
        sys.exit("this benchmark needs a Hopper GPU, or --tiny")
    device, shapes = ("cpu", [TINY]) if options.tiny else ("cuda", SHAPES)
    machine = "the simulator" if options.tiny else torch.cuda.get_device_name()
    print(f"{machine}, torch {torch.__version__}, Triton {triton.__version__}")
    print("forward and backward; in brackets, how many times as fast fp8lab is")
    torch.manual_seed(0)
    with simulate() if options.tiny else nullcontext():
        ratios = {(r, s): race(r, s, device) for r in options.recipes for s in shapes}
    for peer, ratio in ratios.get(("rowwise", SHAPES[0]), {}).items():
        if ratio < TARGETS[peer]:
            sys.exit(
                f"rowwise at 8192^3 is {ratio:.2f} times {peer}'s speed, under {TARGETS[peer]}"
            )


if __name__ == "__main__":
    main()
