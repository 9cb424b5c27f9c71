"""`kernels.quantize` beside a device copy, by bytes read and written, in one run. Then the time of
a small call from Python, beside torch's cast, which finds no scale."""

import statistics
import sys
from functools import partial

import torch
import triton

from fp8lab import compare, kernels, reference

from .matmul import by_the_clock

SHAPES = [(16384, 8192), (32768, 7168)]
CASES = {
    "row": {"block": -1},
    "MX 1x32": {"block": 32, "rule": "mx_rceil"},
    "MX 32x1": {"block": (32, 1), "rule": "mx_rceil"},
    "MX 32x32": {"block": (32, 32), "rule": "mx_rceil"},
    "1x128": {"block": 128},
    "128x128": {"block": (128, 128)},
    "tensor": {},
    "MX 1x32, transposed too": {"block": 32, "rule": "mx_rceil", "transposed": True},
}


def milliseconds(run):
    return statistics.median(triton.testing.do_bench(run, return_mode="median") for _ in range(3))


def main():
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a Hopper GPU")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    for shape in SHAPES:
        x = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        x[-1, -1] = 10  # the tensor's amax lies in the rows that are checked
        copy = 2 * x.nbytes / milliseconds(partial(torch.empty_like(x).copy_, x)) / 1e9
        print(f"{shape} bf16 to e4m3; a copy moves {copy:.2f} TB/s")
        for name, options in CASES.items():
            run = partial(kernels.quantize, x, "e4m3", **options)
            results = run() if options.get("transposed") else (run(),)
            first = results[0]
            wanted = reference.quantize(
                x[-128:], "e4m3", block=first.block, rule=options.get("rule", "amax")
            )
            compare(first.codes[-128:], torch.tensor(wanted.codes).view(first.codes.dtype)).check()
            moved = x.nbytes + first.descale.nbytes + sum(r.codes.nbytes for r in results)
            ms = milliseconds(run)
            rate = moved / ms / 1e9
            print(f"  {name:24}{ms:7.3f} ms {rate:5.2f} TB/s {rate / copy:5.0%} of the copy")
    x = torch.randn(16, 4096, device="cuda", dtype=torch.bfloat16)
    print(f"{tuple(x.shape)} from Python, by the host's clock")
    for name in ("row", "MX 1x32", "tensor"):
        runs = [
            partial(kernels.quantize, x, "e4m3", **CASES[name]),
            partial(x.to, torch.float8_e4m3fn),
        ]
        ours, theirs = by_the_clock(runs)
        print(f"  {name:24}{ours * 1e3:7.1f} us, and torch's cast {theirs * 1e3:.1f} us")


if __name__ == "__main__":
    main()
