"""Record q, k, v and dout of one attention layer of SmolLM2-135M-Instruct for the demo.

Needs torch and transformers, and downloads the model: python scripts/make_demo_data.py
"""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8lab

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 12
TARGET = Path(__file__).parents[1] / "fp8lab" / "cli" / "data" / "smollm2_attention.npz"

# Token count -> text. The counts lie just past, on, between and under the edges of 64-token tiles.
TEXTS = {
    135: "The harbour froze in the second week of January, and the ferry stayed at its berth "
    "until the thaw. People on the island had expected this for years and had made no "
    "plans at all. The baker ran out of flour first, then the school ran out of heating "
    "oil, and by February the children were having their lessons in the bakery, which "
    "was empty and still warm. Every morning two fishermen walked out on the ice with a "
    "drill and a tape, and every morning they wrote a number on the door of the post "
    "office. When the number reached thirty centimetres, the doctor drove to the mainland "
    "and came back before dark with flour, oil and six weeks of letters. Nobody asked her "
    "whether she had been afraid.",
    64: "def merge(left, right):\n    result = []\n    while left and right:\n"
    "        if left[0] <= right[0]:\n            result.append(left.pop(0))\n"
    "        else:\n            result.append(right.pop(0))\n    return result + left + right\n\n"
    "print(merge([1, 4, 9], [2, 3, 10]))\n",
    97: "<|im_start|>user\nWhy does a long sum of floating-point numbers lose accuracy?"
    "<|im_end|>\n<|im_start|>assistant\nEach addition rounds its result to a fixed number of "
    "digits. Once the running total is much larger than the next term, most of that term's "
    "digits fall off the end. If the rounding always goes the same way, the losses add up "
    "instead of cancelling. Summing in small groups, and then adding the groups, keeps the "
    "terms close in size and avoids most of the damage.<|im_end|>\n",
    41: "A train leaves at 9:40 and travels 180 km at 72 km/h. The trip takes 2.5 hours, so the "
    "train arrives at 12:10, ten minutes after noon.",
}


def record(model, tokens):
    """One sequence's tensors as (token, head, dim); dout is the next-token loss's gradient."""
    with fp8lab.capture(model, layers=f"*.{LAYER}.*") as calls:
        model(tokens, labels=tokens).loss.backward()
    (call,) = calls.values()
    return {name: torch.from_numpy(getattr(call, name)[0]) for name in ("q", "k", "v", "dout")}


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    sequences = []
    for length, text in TEXTS.items():
        tokens = tokenizer(text, return_tensors="pt").input_ids[:, :length]
        assert tokens.shape[1] == length, f"only {tokens.shape[1]} of {length} tokens"
        sequences.append(record(model, tokens))
    bits = {
        name: torch.cat([s[name] for s in sequences]).bfloat16().view(torch.uint16).numpy()
        for name in ("q", "k", "v", "dout")
    }
    np.savez_compressed(TARGET, cu_seqlens=np.cumsum([0, *TEXTS], dtype=np.int32), **bits)


if __name__ == "__main__":
    main()
