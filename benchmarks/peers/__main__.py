"""`python -m benchmarks.peers`: false alarms on others' Triton kernels, and planted faults caught.

It needs liger-kernel, torchao, vllm and sglang on the path. `pip install --no-deps` is enough.
"""

import argparse
import random
import time
from collections import Counter
from contextlib import nullcontext

import torch
from torch.utils._pytree import tree_map_only

from fp8lab import compare_kernel, simulate
from fp8lab.interop import copy_of

from . import planting
from .kernels import KERNELS, restored


def results_of(kernel, inputs, dout):
    """The kernel's real results as float tensors, without fp8lab's help."""
    inputs = copy_of(inputs)
    floats = [x for x in inputs if x.is_floating_point()]
    leaves = [x for x in floats if x.requires_grad] or floats
    if dout is not None:
        for x in leaves:
            x.requires_grad_()
    result = kernel(*inputs)
    parts = [inputs[0]] if result is None else list(result) if type(result) is tuple else [result]
    if parts[0].itemsize == 1:
        return [restored(*parts)]
    found = [x.detach().float().clone() for x in parts]
    if dout is not None:
        found += [x.detach().float() for x in torch.autograd.grad(parts, leaves, copy_of(dout))]
    return found


def faults(kernel, inputs, dout, most_lines):
    """Each fault's name, the faulty kernel, and the context in which to run it."""
    for name, faulty in planting.wrapped(kernel):
        yield name, faulty, nullcontext()

    def results():
        return results_of(kernel, inputs, dout)

    lines = [
        (x, *line) for x in planting.launched(results) for line in planting.arithmetic_lines(x)
    ]
    random.shuffle(lines)
    for function, number, text in lines:
        if most_lines and (error := planting.error_for(function, number, results)):
            most_lines -= 1
            yield f"{text[:60]} ({error:+.2%})", kernel, planting.patched(function, number, error)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(KERNELS))
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=5, help="sound runs of each kernel")
    parser.add_argument("--lines", type=int, default=5, help="lines to patch; -1 for no faults")
    parser.add_argument("--device", default="cpu", help="on a GPU, no faults are planted")
    options, total = parser.parse_args(), Counter()
    with_faults = options.lines >= 0 and options.device == "cpu"
    print("| kernel | false alarms | logic compared | faults caught | slowest pass, CPU time |")
    print("| --- | --- | --- | --- | --- |")
    for name in options.kernels:
        counts, slowest = Counter(), 0.0
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            torch.manual_seed(seed)
            random.seed(seed)
            with simulate() if options.device == "cpu" else nullcontext():
                ref, kernel, *tensors = KERNELS[name]()
                inputs, dout = tree_map_only(torch.Tensor, lambda x: x.to(options.device), tensors)
                start = time.process_time()
                report = compare_kernel(ref, kernel, *copy_of(inputs), dout=dout)
            slowest = max(slowest, time.process_time() - start)
            counts.update(sound=1, alarms=not report.ok, compared=report.logic == "same")
            if not report.ok or report.logic != "same":
                print(f"{name}, seed {seed}:\n{report}")
        with simulate():
            planted = faults(kernel, inputs, dout, options.lines) if with_faults else ()
            for fault, faulty, context in planted:
                with context:
                    report = compare_kernel(ref, faulty, *copy_of(inputs), dout=dout)
                counts.update(faults=1, caught=report.verdict == "fault")
                if report.verdict != "fault":
                    print(f"{name}, missed {fault}:\n{report}")
        total += counts
        print(f"| {name} | {row(counts)} | {slowest:.1f} s |", flush=True)
    print(f"| all | {row(total)} | |")


def row(counts):
    pairs = (("alarms", "sound"), ("compared", "sound"), ("caught", "faults"))
    return " | ".join(f"{counts[part]:d} of {counts[whole]}" for part, whole in pairs)


if __name__ == "__main__":
    main()
