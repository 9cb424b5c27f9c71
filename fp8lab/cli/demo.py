"""`fp8lab demo`: a correct kernel and two faulty ones, on a real model's activations."""

from __future__ import annotations

import inspect
import math
from argparse import Namespace
from contextlib import nullcontext
from functools import partial
from importlib.resources import files
from itertools import pairwise
from typing import Any

import numpy as np
from rich.console import Console

from .. import kernels, reference  # first, for its message if torch or triton is missing
from ..check import Report, compare_kernel
from ..sim import simulate

import torch  # isort: skip

_TILE = 64
_HOPPER = (9, 0)


def torch_attention(q: Any, k: Any, v: Any, offsets: Any) -> Any:
    outs = []
    for start, stop in pairwise(offsets.tolist()):
        queries, keys, values = (x[start:stop].float().transpose(0, 1) for x in (q, k, v))
        scores = queries @ keys.mT * 0.125
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        outs.append(scores.masked_fill(future, -math.inf).softmax(-1) @ values)
    return torch.cat(outs, 1).transpose(0, 1)


def fp8_attention(q: Any, k: Any, v: Any, offsets: Any, log2e: float = math.log2(math.e)) -> Any:
    """With another `log2e`, it gives what a kernel with that constant before its exp2 would."""
    packing = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    scale = 0.125 * log2e * math.log(2)
    return kernels.attention(q, k, v, causal=True, softmax_scale=scale, **packing)


def attention_with_planted_fault(q: Any, k: Any, v: Any, **options: Any) -> Any:
    """PLANTED FAULT: fp8lab's kernel, with what a dK/dV loop over `length // 64` tiles would give.

    The last partial tile of each sequence keeps the zeros that its buffer started with.
    """
    skipped = torch.zeros(len(k), 1, 1, dtype=torch.bool, device=k.device)
    for start, stop in pairwise(options["cu_seqlens_k"].tolist()):
        skipped[stop - (stop - start) % _TILE : stop] = True
    k, v = (torch.where(skipped, x.detach(), x) for x in (k, v))
    return kernels.attention(q, k, v, **options)


def load_activations(device: str) -> dict[str, torch.Tensor]:
    """q, k, v, dout and cu_seqlens of one layer of SmolLM2-135M-Instruct: see data/README.md."""
    with (files(__package__) / "data" / "smollm2_attention.npz").open("rb") as file:
        tensors = {name: torch.from_numpy(x) for name, x in np.load(file).items()}
    return {
        name: (x.view(torch.bfloat16) if x.dtype == torch.uint16 else x).to(device)
        for name, x in tensors.items()
    }


def run(options: Namespace) -> int:
    out_dir, device = options.out_dir, options.device
    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("--device cuda needs a GPU, and torch sees none")
    if device is None:
        hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == _HOPPER
        device = "cuda" if hopper else "cpu"
    out_dir.mkdir(parents=True, exist_ok=True)
    data = load_activations(device)
    q, k, v, offsets = data["q"], data["k"], data["v"], data["cu_seqlens"]
    console = Console(markup=False, highlight=False, emoji=False)
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU, simulating Hopper"
    console.print(
        f"One attention layer of SmolLM2-135M-Instruct: {q.shape[1]} query heads, {k.shape[1]} KV "
        f"heads, sequences of {', '.join(map(str, offsets.diff().tolist()))} tokens.\n"
        f"The Triton kernels run on {where}."
    )

    console.print("\nThe reference is plain torch, and no tolerance is given:\n")
    console.print(inspect.getsource(torch_attention).replace(": Any", "").replace(" -> Any", ""))

    def check(title: str, *arguments: Any, **options: Any) -> Report:
        console.print(title, style="bold")
        with nullcontext() if device == "cuda" else simulate():
            report = compare_kernel(*arguments, **options)
        console.print(report, "")
        return report

    group = q[:, : q.shape[1] // k.shape[1]], k[:, :1], v[:, :1], offsets  # of the first KV head
    sound = check("1. fp8lab.kernels.attention", torch_attention, fp8_attention, *group)
    hidden = check(
        "2. With a PLANTED FAULT far under the FP8 noise: log2(e) is written as 1.44",
        torch_attention, partial(fp8_attention, log2e=1.44), *group,
    )  # fmt: skip
    faulty = check(
        f"3. With a PLANTED FAULT in the backward pass: dK and dV skip each sequence's last "
        f"partial tile of {_TILE} keys. The reference is fp8lab's own, which knows such faults",
        reference.attention, partial(attention_with_planted_fault, return_lse=True), q, k, v,
        dout=data["dout"], causal=True, cu_seqlens_q=offsets, cu_seqlens_k=offsets, recipe="fp8lab",
    )  # fmt: skip

    sound.save(out_dir / "roundings")
    page = out_dir / "roundings" / "report.html"
    console.print(f"Each rounding of 1, beside the kernel's source: {page}", soft_wrap=True)
    images = [path.name for path in faulty.save(out_dir, tile=_TILE) if path.suffix == ".png"]
    console.print(f"Images of 3 in {out_dir}: {', '.join(images)}", soft_wrap=True)
    console.print(f"All on one page: {out_dir / 'report.html'}", soft_wrap=True)
    return 0 if sound.ok and hidden.verdict == faulty.verdict == "fault" else 1
