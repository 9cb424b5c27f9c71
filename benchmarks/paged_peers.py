"""`python -m benchmarks.paged_peers`: sweep the Triton decode kernels of vLLM and SGLang through
the adapters of docs/peers.md, as they are and with their output 2% too large.

It needs vllm and sglang on the path. `pip install --no-deps` is enough.
"""

import argparse
import re
import tempfile
import time
from contextlib import nullcontext
from enum import IntEnum
from functools import partial
from pathlib import Path

from fp8lab import reference, simulate, sweep

from .peers.loading import ANSWERS, load

_SGLANG = {"skip": ("multi_token", "fp8_q"), "lse_includes_sinks": False}
# Each has its adapter's name, the reference's keywords among the limits, and the sweep's limits.
SWEEPS = {
    "vllm": ("vllm", {"caches": ("tensor", "token", "float")}),
    "sglang-bf16": ("sglang", {"caches": "float", **_SGLANG}),
    "sglang-fp8": ("sglang", {"caches": "tensor", "recipe": "sglang", **_SGLANG}),
}


def kernel_of(name):
    """The library's own file, behind the manual's own adapter."""
    page = (Path(__file__).parents[1] / "docs/peers.md").read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.S)
    exec(next(code for code in blocks if f"def {name}(" in code), adapters := {})
    if name == "sglang":
        return adapters[name](load("sglang.kernels.ops.attention.decode_attention"))
    helpers = load("vllm.v1.attention.ops.triton_attention_helpers")
    ANSWERS.update({key: x for key, x in vars(helpers).items() if not key.startswith("_")})
    modes = "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD"
    ANSWERS["KVQuantMode"] = IntEnum("KVQuantMode", modes, start=0)
    return adapters[name](load("vllm.v1.attention.ops.triton_unified_attention"))


def with_gain(kernel, *inputs, **options):
    result = kernel(*inputs, **options)
    out = result["out"] if isinstance(result, dict) else result[0]
    out.copy_(out.float() * 1.02)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", default=list(SWEEPS))
    parser.add_argument("--seed", type=int, default=20_000)
    parser.add_argument("--count", type=int, default=24, help="random cases")
    parser.add_argument("--device", default="cpu", help="on a CPU, they run in the simulator")
    options = parser.parse_args()
    print("| kernel | as it is | with a gain of 2% | CPU time |\n| --- | --- | --- | --- |")
    for name in options.sweeps:
        adapter, limits = SWEEPS[name][0], dict(SWEEPS[name][1])
        for_ref = {key: limits.pop(key) for key in ("lse_includes_sinks",) if key in limits}
        limits |= {"seed": options.seed, "count": options.count, "device": options.device}
        start, on_cpu = time.process_time(), options.device == "cpu"
        with simulate() if on_cpu else nullcontext(), tempfile.TemporaryDirectory() as folder:
            ref, kernel = partial(reference.paged_attention, **for_ref), kernel_of(adapter)
            sound, faulty = (
                sweep(ref, impl, out_dir=folder, repeats=1 if on_cpu else 3, **limits)
                for impl in (kernel, partial(with_gain, kernel))
            )
        first = faulty.findings[0] if faulty.findings else None
        caught = (
            f"`{first.kind}`{f' of {first.factor:.3f}' if first.factor else ''}" if first else ""
        )
        passed = f"passes {sound.cases_run} cases" if sound.ok else f"FAILS\n{sound}\n"
        print(f"| {name} | {passed} | {caught or 'MISSED'} | {time.process_time() - start:.0f} s |")


if __name__ == "__main__":
    main()
