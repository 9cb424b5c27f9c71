"""Train a small transformer with each recipe's attention, beside torch's in bf16.

python -m benchmarks.training [FOLDER] writes training.csv and training.png, by default to docs/.
The text is the source of Python's standard library, byte by byte. Under one seed, every run has
the same initial weights and batches. One run also has every Linear converted. With --tiny, that run
and bf16's take a few steps of a small model in the simulator, and no file is written.
"""

import argparse
import csv
import math
import multiprocessing
import statistics
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import nn

from fp8lab import kernels, simulate
from fp8lab.reference import CUDNN, FP8LAB_128

DIM, RATE, SEEDS, LOG_EVERY = 64, 2e-3, (0, 1, 2), 10
WHOLE_MODEL = "fp8lab_train, rowwise Linear"
MOST_GAP, MOST_WHOLE_MODEL_GAP = 0.02, 0.01


class Size(NamedTuple):
    layers: int
    heads: int
    length: int
    batch: int
    steps: int
    held_out_batches: int


FULL = Size(layers=4, heads=4, length=512, batch=32, steps=500, held_out_batches=16)
TINY = Size(layers=1, heads=1, length=64, batch=2, steps=30, held_out_batches=4)


def attention_for(name):
    """A function of (batch, head, seq, dim) tensors, or a module if it keeps state."""
    if name == "bf16":
        return partial(nn.functional.scaled_dot_product_attention, is_causal=True)
    if name == "cudnn, delayed":
        hybrid = CUDNN.with_formats(gradients="e5m2")
        return kernels.DelayedScalingAttention(hybrid, history_length=16, margin=1)
    recipe = FP8LAB_128 if name == FP8LAB_128.name else name.partition(",")[0]
    return partial(kernels.scaled_dot_product_attention, is_causal=True, recipe=recipe)


NAMES = (
    "bf16",
    "fp8lab",
    "fp8lab_128",
    "fp8lab_fast",
    "fp8lab_train",
    "rocm",
    "mxfp8",
    "cudnn_mxfp8",
    "cudnn, delayed",
    WHOLE_MODEL,
)


def rotated(x):
    """Rotary position embedding."""
    speeds = 1e4 ** -torch.linspace(0, 1, DIM // 2, device=x.device)
    angles = torch.arange(x.shape[-2], device=x.device)[:, None] * speeds
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


class Block(nn.Module):
    def __init__(self, name, heads):
        super().__init__()
        width = heads * DIM
        self.attention = attention_for(name)
        stateful = isinstance(self.attention, nn.Module)
        self.options = {"causal": True, "layout": "bhsd"} if stateful else {}
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, DIM)).permute(2, 0, 3, 1, 4)
        heads = self.attention(rotated(q), rotated(k), v, **self.options)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def corpus(device):
    """Training and held-out bytes; every tenth file is held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    parts = [f for i, f in enumerate(files) if i % 10], files[::10]
    texts = (bytearray(b"".join(f.read_bytes() for f in part)) for part in parts)
    return [torch.frombuffer(text, dtype=torch.uint8).to(device).long() for text in texts]


def loss_on(model, text, generator, size):
    starts = torch.randint(len(text) - size.length, (size.batch, 1), generator=generator)
    tokens = text[(starts + torch.arange(size.length + 1)).to(text.device)]
    with torch.autocast(text.device.type, torch.bfloat16):
        logits = model(tokens[:, :-1])
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


def train(name, seed, device="cuda", size=FULL):
    """The mean training loss of each `LOG_EVERY` steps, and the held-out loss at the end."""
    torch.manual_seed(seed)
    blocks, width = [Block(name, size.heads) for _ in range(size.layers)], size.heads * DIM
    model = nn.Sequential(
        nn.Embedding(256, width), *blocks, nn.LayerNorm(width), nn.Linear(width, 256)
    ).to(device)
    if name == WHOLE_MODEL:
        kernels.convert(model, "rowwise")
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95), fused=True)
    text, held_out = corpus(device)
    batches, losses = torch.Generator().manual_seed(seed), []
    for step in range(size.steps):
        decay = 0.5 + 0.5 * math.cos(math.pi * step / size.steps)
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / (size.steps // 10), decay)
        loss = loss_on(model, text, batches, size)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        for module in model.modules():
            if isinstance(module, kernels.DelayedScalingAttention):
                module.update()
        losses.append(loss.detach())
    model.eval()
    with torch.no_grad():
        batches.manual_seed(99)
        final = [loss_on(model, held_out, batches, size) for _ in range(size.held_out_batches)]
    return torch.stack(losses).view(-1, LOG_EVERY).mean(1).tolist(), torch.stack(
        final
    ).mean().item()


def train_all_seeds(name):
    return [train(name, seed) for seed in SEEDS]


def save(runs, folder):
    steps = range(LOG_EVERY, FULL.steps + 1, LOG_EVERY)
    curves = {name: torch.tensor([c for c, _ in seeds]).mean(0) for name, seeds in runs.items()}
    with (folder / "training.csv").open("w", newline="") as file:
        rows = ([step, *(f"{c[i]:.4f}" for c in curves.values())] for i, step in enumerate(steps))
        csv.writer(file, lineterminator="\n").writerows([["step", *curves], *rows])
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, curve in curves.items():
        left.plot(steps, curve, label=name, linewidth=1)
        right.plot(steps, 100 * (curve / curves["bf16"] - 1), linewidth=1)
    left.set(xlabel="step", ylabel=f"training loss, mean of {len(SEEDS)} seeds")
    right.set(xlabel="step", ylabel="over bf16's, %")
    left.legend()
    figure.savefig(folder / "training.png", dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default="docs", type=Path)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if options.tiny:
        print(f"the simulator, torch {torch.__version__}")
        with simulate():
            runs = {name: [train(name, 0, "cpu", TINY)] for name in ("bf16", WHOLE_MODEL)}
    elif not torch.cuda.is_available():
        sys.exit("this benchmark needs a Hopper GPU, or --tiny")
    else:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
        with ProcessPoolExecutor(len(NAMES), multiprocessing.get_context("spawn")) as pool:
            runs = dict(zip(NAMES, pool.map(train_all_seeds, NAMES), strict=True))
        save(runs, options.folder)
    beyond = []
    for name, seeds in runs.items():
        losses = [loss for _, loss in seeds]
        gaps = [loss / base - 1 for loss, (_, base) in zip(losses, runs["bf16"], strict=True)]
        by_seed = ", ".join(f"{gap:+.2%}" for gap in gaps)
        print(f"{name:30}held-out loss {statistics.mean(losses):.4f}, against bf16: {by_seed}")
        most = MOST_WHOLE_MODEL_GAP if name == WHOLE_MODEL else MOST_GAP
        if not all(abs(gap) < most for gap in gaps):
            beyond.append(f"{name} ended more than {most:.0%} from bf16's loss")
    if beyond:
        sys.exit("\n".join(beyond))


if __name__ == "__main__":
    main()
