"""Check every contender's outputs, time them, and print the ratios."""

import argparse
import sys
from functools import partial
from statistics import geometric_mean

import torch
import triton
from torch.nn.attention import SDPBackend

from fp8lab import compare, kernels, reference

from .cases import FROM_PYTHON, SHAPES, Case
from .contenders import CUDNN_BF16, CUDNN_FP8, FLASH, OWN, PEERS, RECIPES, ours, sdpa, training
from .timing import from_python, timings

# Relative L2 from flash. Quantizing the inputs alone costs about 0.05; cuDNN's one scale for
# all of P and dS costs more in long rows.
MOST_ERROR, MOST_PEER_ERROR = 0.08, 0.25
# For each pass, its operations as a multiple of the forward's, and the peer to beat.
PASSES = {"forward": (1, CUDNN_FP8), "backward": (2.5, CUDNN_FP8), "both": (3.5, CUDNN_BF16)}


def results_of(entry):
    return dict(zip(entry.names, map(entry.read, entry.run()), strict=True))


def check(entry, wanted, limit):
    """Every element of every result counts."""
    for name, got in results_of(entry).items():
        error = (got.float() - wanted[name]).norm() / wanted[name].norm()
        if not error < limit:
            raise ValueError(f"its {name} is {error:.1%} from the bf16 result")


def check_last_head(case, tensors, results, recipe):
    """Against the numpy reference, within the recipe's noise."""
    inputs = (x[-1:, :, -1:] for x in tensors)
    expected = reference.attention(*inputs, causal=case.causal, recipe=OWN[recipe])
    compare({name: x[-1:, :, -1:] for name, x in results.items()}, expected).check()


def contenders(case, recipes):
    """The entries whose outputs are right, by contender and pass. A fault under one of
    fp8lab's own recipes ends the run."""
    tensors, entries = case.tensors(), {}
    flash = results_of(PEERS[FLASH](case, tensors)["both"])
    wanted = {name: x.float() for name, x in flash.items()}
    for name in (name for name in recipes if name in OWN):
        for step, entry in ours(name, case, tensors).items():
            check(entry, wanted, MOST_ERROR)
            entries[name, step] = entry
        if max(case.lengths) <= 2048 and case.causal:
            check_last_head(case, tensors, results_of(entries[name, "both"]), name)
    others = {name: partial(ours, name) for name in recipes if name not in OWN}
    for name, peer in (others | PEERS).items():
        step = "all"
        try:
            for step, entry in peer(case, tensors).items():
                check(entry, wanted, MOST_PEER_ERROR)
                entries[name, step] = entry
        except Exception as error:  # whatever stops one must not stop the others
            print(f"  {name} is missing ({step}): {type(error).__name__}: {str(error)[:200]}")
    return dict(sorted(entries.items(), key=lambda item: list(PASSES).index(item[0][1])))


def measure(case, arguments):
    """Prints the case's table, and returns TFLOP/s by contender and pass."""
    found = timings(contenders(case, arguments.recipes), arguments.milliseconds)
    rates = {}
    for (name, step), timing in found.items():
        multiple, peer = PASSES[step]
        rates[name, step] = multiple * case.operations / timing.device / 1e9
        rival = found.get((peer, step))
        ratio = f"{rival.device / timing.device:.2f} x {peer}" if rival else f"{peer} is missing"
        print(
            f"  {step:9}{name:17}{timing.device:7.3f} ms (spread {timing.spread:.3f})"
            f"{rates[name, step]:6.0f} TFLOP/s  {ratio}"
        )
        for kernel, ms in timing.kernels.most_common(7 * (arguments.kernels and name in RECIPES)):
            print(f"{'':28}{ms:7.3f} ms {kernel[:50]}")
    return rates


def summarise(rates, name):
    print(f"\n{name}, as geometric means over the dense cases that the peer ran")
    cases = [case for case in rates if not case.packed]
    # cuDNN FP8's backward is unusually slow at this one, which would flatter the mean.
    slow = SHAPES["2k"]._replace(causal=True)
    lines = [(step, peer, "", cases) for step, (_, peer) in PASSES.items()]
    lines += [("backward", CUDNN_FP8, ", without 2k causal", [x for x in cases if x != slow])]
    for dim in sorted({case.dim for case in cases}, reverse=True):
        for step, peer, note, chosen in [*lines, ("both", FLASH, "", cases)]:
            ratios = [
                rates[case][name, step] / rates[case][peer, step]
                for case in chosen
                if case.dim == dim and {(name, step), (peer, step)} <= rates[case].keys()
            ]
            if ratios:
                mean = geometric_mean(ratios)
                print(f"  dim {dim:<4}{step:9}{mean:.2f} x {peer}, {len(ratios)} cases{note}")


def measure_from_python(recipes, milliseconds):
    """Both passes as a training loop calls them, by the host's clock."""
    print("\nFrom Python, causal, both passes: milliseconds, and the ratio to cuDNN bf16")
    ratios = {name: [] for name in recipes}
    for case in FROM_PYTHON:
        tensors = case.tensors()
        entries = {name: ours(name, case, tensors, passes_alone=False)["both"] for name in recipes}
        entries[CUDNN_BF16] = PEERS[CUDNN_BF16](case, tensors)["both"]
        times = from_python(entries, milliseconds)
        wanted = {name: x.float() for name, x in results_of(entries[CUDNN_BF16]).items()}
        line = f"  {len(case.lengths)} x {case.lengths[0]}: {CUDNN_BF16} {times[CUDNN_BF16]:.3f}"
        for name in recipes:
            check(entries[name], wanted, MOST_ERROR)
            ratios[name].append(times[CUDNN_BF16] / times[name])
            line += f"; {name} {times[name]:.3f}, {ratios[name][-1]:.2f}"
        print(line)
    for name, found in ratios.items():
        print(f"  {name}: {geometric_mean(found):.2f} x {CUDNN_BF16}, as a geometric mean")


def gain(keys):
    """The least-squares factor between the output and float64 attention, with V of mean 2."""
    q, k, v = (torch.randn(1, n, 4, 128, device="cuda") for n in (512, keys, keys))
    q, k, v = (x.bfloat16() for x in (q, k, v + 2))
    exact = sdpa(SDPBackend.MATH, False, q.double(), k.double(), v.double())
    return float((kernels.attention(q, k, v) * exact).sum() / exact.square().sum())


def peak_mib(length):
    """What both passes allocate, results included, for 16 heads of dim 128."""
    tensors = Case((length,), 16, 16, 128).tensors()
    entry = training(partial(kernels.attention, causal=True), tensors)["both"]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    entry.run()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--kernels", action="store_true", help="split fp8lab's times by kernel")
    parser.add_argument("--milliseconds", type=float, default=50, help="of each burst of calls")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a Hopper GPU")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    measure_from_python([name for name in arguments.recipes if name in OWN], arguments.milliseconds)
    rates = {}
    for name in arguments.shapes:
        for case in (SHAPES[name], SHAPES[name]._replace(causal=True)):
            print(f"\n{name}: {case}")
            rates[case] = measure(case, arguments)
    for name in arguments.recipes:
        summarise(rates, name)
    if "fp8lab" in arguments.recipes:
        for n in (1024, 8192, 32768):
            print(f"  length {n}: gain {gain(n):.4f} with V of mean 2, peak {peak_mib(n):.0f} MiB")


if __name__ == "__main__":
    main()
