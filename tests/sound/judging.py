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
