"""`fp8lab demo`: a correct kernel and a faulty one, on a real model's activations."""

from __future__ import annotations

from argparse import Namespace
from contextlib import nullcontext
from functools import partial
from importlib.resources import files
from itertools import pairwise
from typing import Any

import numpy as np
from rich.console import Console

from .. import kernels, reference  # first, for its message if torch or triton is missing
from ..check import compare_kernel
from ..sim import simulate

import torch  # isort: skip

_TILE = 64
_HOPPER = (9, 0)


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

    reports = []
    planted = f"dK and dV skip each sequence's last partial tile of {_TILE} keys"
    for title, kernel in (
        ("1. fp8lab.kernels.attention, forward and backward", kernels.attention),
        (f"2. A copy with a PLANTED FAULT: {planted}", attention_with_planted_fault),
    ):
        console.print(f"\n{title}", style="bold")
        with nullcontext() if device == "cuda" else simulate():
            report = compare_kernel(
                reference.attention,
                partial(kernel, return_lse=True),
                q, k, v,
                dout=data["dout"],
                causal=True,
                cu_seqlens_q=offsets,
                cu_seqlens_k=offsets,
                recipe="fp8lab",
            )  # fmt: skip
        console.print(report)
        reports.append(report)

    sound, faulty = reports
    images = [path.name for path in faulty.save(out_dir, tile=_TILE) if path.suffix == ".png"]
    console.print(f"\nImages in {out_dir}: {', '.join(images)}", soft_wrap=True)
    console.print(f"All on one page: {out_dir / 'report.html'}", soft_wrap=True)
    return 0 if sound.ok and faulty.verdict == "fault" else 1
