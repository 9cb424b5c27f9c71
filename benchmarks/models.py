"""`compare_models` on all of SmolLM2-135M: python -m benchmarks.models CONVERSION [options]

It prints the report, the CPU time of the comparison and the peak memory of the process.
"""

import argparse
import resource
import time
from copy import deepcopy

import torch
import transformers

from fp8lab import compare_models

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The harbour froze in the second week of January, and the ferry stayed at its berth until the "
    "thaw. People on the island had expected this for years and had made no plans at all."
)
TOKENS = 32
PLANTED = "model.layers.17.mlp.down_proj"


def with_torchao(model):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    return convert_to_float8_training(model, config=Float8LinearConfig(emulate=True))


def with_fp8lab(model):
    from fp8lab import kernels

    return kernels.convert(model, recipe="rowwise", skip="lm_head")


CONVERSIONS = {"bf16": lambda model: model, "torchao": with_torchao, "fp8lab": with_fp8lab}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conversion", choices=CONVERSIONS)
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--plant", action="store_true", help=f"scale {PLANTED} by 1.01")
    parser.add_argument("--save", metavar="FOLDER")
    options = parser.parse_args()

    reference = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids[:, :TOKENS]
    model = CONVERSIONS[options.conversion](deepcopy(reference).bfloat16())
    if options.plant:
        model.get_submodule(PLANTED).register_forward_hook(lambda _, args, out: out * 1.01)
    backward = {"labels": tokens, "dout": 1.0} if options.backward else {}

    start = time.process_time()
    report = compare_models(reference, model, tokens, **backward)
    seconds = time.process_time() - start
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{report}\n{seconds:.0f} s of CPU time, {gigabytes:.1f} GiB at the peak")
    if options.save:
        report.save(options.save)


if __name__ == "__main__":
    main()
