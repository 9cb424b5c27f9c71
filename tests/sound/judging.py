"""Hand the sound implementations' results to fp8lab."""

import numpy as np

from fp8lab import compare, reference

from . import flash, inputs


def expected_of(case):
    operands = (case.q, case.k, case.v, case.dout)
    quantized = [reference.Quantized(x.codes, x.descale, x.format) for x in operands]
    return reference.attention(*quantized, **case.options)


def sound_run(kind, seed):
    """A report on a random policy and a random case of one kind, with both."""
    rng = np.random.default_rng([seed, inputs.KINDS.index(kind)])
    case, policy = inputs.make_case(kind, rng), flash.random_policy(rng)
    return compare(flash.attention(case, policy), expected_of(case)), case, policy


def faulty_runs(seed):
    """(fault, report) for each planted fault, on Gaussian inputs of 200 to 500 tokens."""
    rng = np.random.default_rng(seed)
    heads, kv_heads = [(1, 1), (2, 1), (2, 2)][seed % 3]
    length, dim = int(rng.integers(200, 501)), int(rng.choice([32, 64, 128]))
    case = inputs.gaussian_case(
        rng, length=length, heads=heads, kv_heads=kv_heads, dim=dim, causal=seed % 2 == 1
    )
    policy, expected = flash.random_policy(rng), expected_of(case)
    sound = flash.attention(case, policy)
    for name in ("out", "dq", "dk", "dv"):
        x, holed = sound[name], sound[name].copy()
        holed[0, rng.integers(1, length), 0] = 0  # a causal dq is zero in row 0 anyway
        for fault, wrong in (
            ("gain of 2%", x.astype(np.float32) * rng.choice([0.98, 1.02])),
            ("one zeroed row", holed),
            ("all NaN", np.full_like(x, np.nan)),
            ("all zeros", np.zeros_like(x)),
        ):
            yield fault, compare({name: wrong.astype(x.dtype)}, expected)
    for fault in flash.FAULTS:
        if case.options["causal"] or "mask" not in fault:
            results = flash.attention(case, policy, fault)
            yield fault, compare(results, expected)
            yield f"{fault}, out alone", compare(results["out"], expected)
