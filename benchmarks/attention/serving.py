"""Decode and padding masks, each beside its peer and its target.

With --tiny, small cases run in the simulator: their outputs are checked, and nothing is timed.
"""

import argparse
import sys
from functools import partial
from itertools import accumulate

import torch
from torch.nn.attention import SDPBackend

from fp8lab import kernels, simulate
from fp8lab.reference import Quantized

from .__main__ import MOST_ERROR, check, results_of
from .contenders import SCALE, Entry, codes_of, sdpa, training
from .timing import timings

PAGE = 16
LENGTHS = (4096, 3500, 2900, 4096, 2300, 3800, 1800, 3100)
BACKENDS = {
    "torch flash bf16": SDPBackend.FLASH_ATTENTION,
    "cuDNN bf16": SDPBackend.CUDNN_ATTENTION,
}
PAGED, DENSE, PACKED = "paged_attention", "attention, dense FP8 cache", "packed"


def decode_entries(device, batch, keys, heads, kv_heads, dim, splits):
    """Ours and torch's, by name, after a check of each against float32."""
    q = torch.randn(batch, 1, heads, dim, device=device, dtype=torch.bfloat16)
    codes = [
        codes_of(torch.randn(batch, kv_heads, keys, dim, device=device)).transpose(1, 2)
        for _ in "kv"
    ]
    table = torch.randperm(batch * keys // PAGE, device=device)
    pages = [x.view(torch.uint8).reshape(-1, PAGE, kv_heads, dim)[table.argsort()] for x in codes]
    quantized = partial(Quantized, descale=torch.tensor(1 / SCALE, device=device), format="e4m3")
    lengths = torch.full((batch,), keys, dtype=torch.int32, device=device)
    paged = partial(
        kernels.paged_attention, q, *map(quantized, pages), table.view(batch, -1).int(), lengths
    )
    k, v = (x.bfloat16() / SCALE for x in codes)  # exactly the same values
    calls = {PAGED: paged, DENSE: partial(kernels.attention, q, *map(quantized, codes))}
    calls |= {f"{PAGED}, {n} splits": partial(paged, num_splits=n) for n in splits}
    calls |= {name: partial(sdpa, backend, False, q, k, v) for name, backend in BACKENDS.items()}
    grouped = q.view(batch, kv_heads, -1, dim).transpose(1, 2)  # a KV head's heads as its queries
    exact = sdpa(SDPBackend.MATH, False, *(x.float() for x in (grouped, k, v)))
    wanted, entries = {"out": exact.transpose(1, 2).reshape(q.shape)}, {}
    for name, call in calls.items():
        entry = Entry(lambda call=call: [call()], ("out",))
        try:
            check(entry, wanted, MOST_ERROR if name == DENSE else 0.01)
            entries[name] = entry
        except RuntimeError as error:
            if name not in BACKENDS:
                raise
            print(f"  {name} is missing: {str(error)[:100]}")
    return entries


def padding_entries(device, lengths, heads, dim):
    """Both passes of a causal batch: packed, and padded on the right under two masks."""
    longest = max(lengths)
    tensors = [
        torch.randn(len(lengths), longest, heads, dim, device=device, dtype=torch.bfloat16)
        for _ in range(4)
    ]
    kept = torch.arange(longest, device=device) < torch.tensor(lengths, device=device)[:, None]
    for x in tensors:
        x[~kept] = 0  # so that the padding changes no scale and adds no gradient
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    packed = partial(kernels.attention, causal=True, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    entries = {PACKED: training(packed, [x[kept] for x in tensors])["both"]}
    wanted = {name: x.float() for name, x in results_of(entries[PACKED]).items()}
    of_keys = kept[:, None, None].expand(-1, 1, longest, -1).tril()
    masks = {"mask hides padded keys and queries": of_keys & kept[:, None, :, None]}
    masks["mask hides padded keys, as Hugging Face's"] = of_keys
    for name, mask in masks.items():
        entries[name] = training(partial(kernels.attention, mask=mask), tensors)["both"]
        check(entries[name]._replace(read=lambda x: x[kept]), wanted, MOST_ERROR / 4)
    return entries


def report(entries, milliseconds, figure):
    """Print each entry's time, and what `figure` makes of its name and of all the times."""
    times = {name: x.device for name, x in timings(entries, milliseconds).items()}
    for name, time in times.items():
        print(f"  {name:44}{time * 1e3:9.1f} us  {figure(name, times)}")


def against_torch(name, times):
    best = min(times[peer] for peer in BACKENDS if peer in times)
    return f"{best / times[name]:.2f} x torch's fastest"


def measure(splits, milliseconds):
    print("32 sequences of 8,192 keys, 32 heads on 8, dim 128. Target: 1.5 x torch")
    report(decode_entries("cuda", 32, 8192, 32, 8, 128, splits), milliseconds, against_torch)

    print("One sequence of 131,072 keys. Target: 70% of a device copy's bandwidth")
    entries, cache_bytes = (
        decode_entries("cuda", 1, 131072, 32, 8, 128, splits),
        2 * 2**17 * 8 * 128,
    )
    source, target = torch.ones(2, 2**30, dtype=torch.uint8, device="cuda")
    # In a CUDA graph, this copy runs at only 60% of its speed.
    entries["copy"] = Entry(lambda: target.copy_(source), (), graphed=False)
    moved = dict.fromkeys(entries, cache_bytes) | dict.fromkeys(BACKENDS, 2 * cache_bytes)
    moved["copy"] = 2 * len(source)  # it reads and writes

    def against_copy(name, times):
        own, copy = (moved[x] / times[x] / 1e9 for x in (name, "copy"))
        return f"{own:.2f} TB/s, {own / copy:.0%} of the copy's"

    report(entries, milliseconds, against_copy)

    print(f"Both passes, causal, 16 heads of 128, lengths {LENGTHS}. Target: +15% at most")
    entries = padding_entries("cuda", LENGTHS, 16, 128)
    report(entries, milliseconds, lambda name, times: f"{times[name] / times[PACKED] - 1:+.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--splits", nargs="+", type=int, default=[], help="to time these as well")
    parser.add_argument("--milliseconds", type=float, default=50, help="of each burst of calls")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.tiny:
        with simulate():
            entries = decode_entries("cpu", 2, 160, 4, 2, 32, arguments.splits)
            entries |= padding_entries("cpu", (40, 23), 1, 32)
        print("These give the right outputs:", "; ".join(entries))
    elif not torch.cuda.is_available():
        sys.exit("this benchmark needs a Hopper GPU, or --tiny")
    else:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
        measure(arguments.splits, arguments.milliseconds)


if __name__ == "__main__":
    main()
