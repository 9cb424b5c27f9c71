"""Draw a sound matmul with everything at random, and judge it."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import torch

from fp8lab import compare, reference

from ..matmuls import SCALINGS, operands
from .matmul import INPUTS, matmul

_DTYPES = {
    "fp32": np.float32,
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "e4m3": ml_dtypes.float8_e4m3fn,
}
_ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}


def sound_run(
    seed, kind, sides=(1, 7, 64, 150), depths=(5, 32, 100, 128, 300, 1024, 4096), core=None
):
    """The report, and what was drawn. With a `core`, the kernel runs on that, and the budget is its
    own or the one for any core."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    depth, scaling = pick(*depths), pick("tensor", "row", *SCALINGS)
    a, b = (
        reference.quantize(INPUTS[k](rng, pick(*sides), depth), pick("e4m3", "e4m3", "e5m2"), **x)
        for k, x in zip((kind, pick(kind, kind, "gaussian")), SCALINGS[scaling], strict=True)
    )
    accumulator = pick("promoted", "fast")
    kernel = {
        "every": pick(128, 128, 64, 32)
        if accumulator == "promoted"
        else pick(None, None, None, 512),
        "splits": pick(1, 1, 2, 5),
        "backwards": pick(False, False, True),
        "model": pick("hopper", "hopper", "hopper", "hopper", reference.ADA, None),
    }
    budget = core and pick(core, core, "any")
    if core:
        kernel["model"] = core
        if budget is core and core.keeps_float32:  # then no kernel needs to promote
            kernel["every"] = pick(None, kernel["every"])
    y = torch.tensor(matmul(a, b, **kernel))
    options = {"activation": pick(None, None, *_ACTIVATIONS), "out_format": pick(*_DTYPES)}
    if pick(False, True):
        options["bias"] = (rng.standard_normal(y.shape[1]) * float(y.abs().mean())).astype("f4")
        y += torch.tensor(options["bias"])
    y = _ACTIVATIONS[options["activation"]](y).numpy()
    amax = np.abs(y).max()
    options["out_scale"] = np.float32(pick(100, 1000) / max(amax, 1e-30))
    out = y * options["out_scale"]
    out = np.clip(out, -448, 448) if options["out_format"] == "e4m3" else out
    expected = reference.scaled_matmul(a, b, accumulator=accumulator, core=budget, **options)
    report = compare({"out": out.astype(_DTYPES[options["out_format"]]), "amax": amax}, expected)
    drawn = seed, kind, a.shape, b.shape, a.format.name, b.format.name, scaling, accumulator, kernel
    return report, (*drawn, options["activation"], options["out_format"], budget)


def faulty_runs(seed, accumulator, shape=(256, 256, 2048)):
    """Each planted fault's name and report, for Gaussian inputs and a bf16 output."""
    rng, (m, n, k) = np.random.default_rng(seed), shape
    every = 128 if accumulator == "promoted" else None

    def kernel(a, b, gain=1):
        return (matmul(a, b, every=every) * np.float32(gain)).astype(ml_dtypes.bfloat16)

    a, b = operands(rng, (m, k), (n, k))
    expected = reference.scaled_matmul(a, b, accumulator=accumulator)
    zeroed, short = kernel(a, b), replace(a, codes=a.codes.copy())
    zeroed[rng.integers(m)], short.codes[:, rng.integers(k)] = 0, 0
    yield "one zeroed row", compare(zeroed, expected)
    yield "a gain of 1.005", compare(kernel(a, b, 1.005), expected)
    yield "a gain of 0.995", compare(kernel(a, b, 0.995), expected)
    yield "one dropped K element", compare(kernel(short, b), expected)

    a, b = (
        reference.quantize(rng.standard_normal((rows, k)), "e4m3", block=block)
        for rows, block in ((m, 128), (n, (128, 128)))
    )
    turned = replace(b, descale=b.descale.T.reshape(b.descale.shape))
    expected = reference.scaled_matmul(a, b, accumulator=accumulator)
    yield "transposed scales", compare(kernel(a, turned), expected)

    (a, b), cut = operands(rng, (m, k), (2, n, k)), rng.integers(1, m - 1)
    outs = [kernel(a, replace(b, codes=b.codes[g], descale=b.descale[g])) for g in range(2)]
    expected = reference.grouped_matmul(a, b, group_sizes=[cut, m - cut], accumulator=accumulator)
    out = np.concatenate([outs[0][: cut + 1], outs[1][cut + 1 :]])
    yield "one row for the wrong expert", compare(out, expected)
