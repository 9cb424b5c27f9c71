"""Train a small transformer with each recipe's attention, beside torch's in bf16.

python -m benchmarks.training [FOLDER] writes training.csv and training.png, by default to docs/.
The text is the source of Python's standard library, byte by byte. Under one seed, every run has
the same initial weights and batches.
"""

import csv
import math
import multiprocessing
import statistics
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

from fp8lab import kernels
from fp8lab.reference import CUDNN, FP8LAB_128

LAYERS, HEADS, DIM, LENGTH, BATCH = 4, 4, 64, 512, 32
STEPS, WARMUP, RATE, SEEDS = 500, 50, 2e-3, (0, 1, 2)
HELD_OUT_BATCHES, LOG_EVERY = 16, 10
MOST_GAP = 0.02
WIDTH = HEADS * DIM


def attention_for(name):
    """A function of (batch, head, seq, dim) tensors, or a module if it keeps state."""
    if name == "bf16":
        return partial(nn.functional.scaled_dot_product_attention, is_causal=True)
    if name == "cudnn, delayed":
        hybrid = CUDNN.with_formats(gradients="e5m2")
        return kernels.DelayedScalingAttention(hybrid, history_length=16, margin=1)
    recipe = FP8LAB_128 if name == FP8LAB_128.name else name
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
)


def rotated(x):
    """Rotary position embedding."""
    speeds = 1e4 ** -torch.linspace(0, 1, DIM // 2, device=x.device)
    angles = torch.arange(x.shape[-2], device=x.device)[:, None] * speeds
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


class Block(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.attention = attention_for(name)
        stateful = isinstance(self.attention, nn.Module)
        self.options = {"causal": True, "layout": "bhsd"} if stateful else {}
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, DIM)).permute(2, 0, 3, 1, 4)
        heads = self.attention(rotated(q), rotated(k), v, **self.options)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def corpus(device):
    """Training and held-out bytes; every tenth file is held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    parts = [f for i, f in enumerate(files) if i % 10], files[::10]
    texts = (bytearray(b"".join(f.read_bytes() for f in part)) for part in parts)
    return [torch.frombuffer(text, dtype=torch.uint8).to(device).long() for text in texts]


def loss_on(model, text, generator):
    starts = torch.randint(len(text) - LENGTH, (BATCH, 1), generator=generator)
    tokens = text[(starts + torch.arange(LENGTH + 1)).to(text.device)]
    with torch.autocast(text.device.type, torch.bfloat16):
        logits = model(tokens[:, :-1])
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


def train(name, seed, device="cuda"):
    """The mean training loss of each `LOG_EVERY` steps, and the held-out loss at the end."""
    torch.manual_seed(seed)
    blocks = [Block(name) for _ in range(LAYERS)]
    model = nn.Sequential(
        nn.Embedding(256, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95), fused=True)
    text, held_out = corpus(device)
    batches, losses = torch.Generator().manual_seed(seed), []
    for step in range(STEPS):
        decay = 0.5 + 0.5 * math.cos(math.pi * step / STEPS)
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / WARMUP, decay)
        loss = loss_on(model, text, batches)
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
        final = torch.stack([loss_on(model, held_out, batches) for _ in range(HELD_OUT_BATCHES)])
    return torch.stack(losses).view(-1, LOG_EVERY).mean(1).tolist(), final.mean().item()


def train_all_seeds(name):
    return [train(name, seed) for seed in SEEDS]


def save(runs, folder):
    steps = range(LOG_EVERY, STEPS + 1, LOG_EVERY)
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


def main(folder="docs"):
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a Hopper GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with ProcessPoolExecutor(len(NAMES), multiprocessing.get_context("spawn")) as pool:
        runs = dict(zip(NAMES, pool.map(train_all_seeds, NAMES), strict=True))
    save(runs, Path(folder))
    within = True
    for name, seeds in runs.items():
        losses = [loss for _, loss in seeds]
        gaps = [loss / base - 1 for loss, (_, base) in zip(losses, runs["bf16"], strict=True)]
        by_seed = ", ".join(f"{gap:+.2%}" for gap in gaps)
        print(f"{name:16}held-out loss {statistics.mean(losses):.4f}, against bf16: {by_seed}")
        within &= all(abs(gap) < MOST_GAP for gap in gaps)
    if not within:
        sys.exit(f"a run ended more than {MOST_GAP:.0%} from bf16's loss")


if __name__ == "__main__":
    main(*sys.argv[1:])
