"""Verdicts that need no fp8lab: whether a fault's run counts, and other projects' pass rules."""

import numpy as np

_CLEARLY = 4
_CLEARLY_IN_A_ROW = 10
_LEAST_NOISE = 2.0**-10  # About what a 16-bit output adds, as a share of the values.
_LEAST_LSE_NOISE = 2.0**-6


def _rms(x, axis=None):
    return np.sqrt(np.mean(x**2, axis))


def _exceeds_noise(name, faulty, twin, exact):
    judged, finite = ~np.isnan(exact), np.isfinite(exact)
    if (judged & (np.isfinite(faulty) != np.isfinite(twin))).any():
        return True
    if name == "lse":
        change, error = (np.abs(x - twin)[finite] for x in (faulty, exact))
        return change.max(initial=0) > _CLEARLY * error.max(initial=_LEAST_LSE_NOISE)
    rows = judged.all(axis=-1)
    change, error, exact = (faulty - twin)[rows], (twin - exact)[rows], exact[rows]
    if _rms(change) > _CLEARLY * max(_rms(error), _LEAST_NOISE * _rms(exact)):
        return True
    own = _rms(error, -1)
    share = max(_rms(error) / _rms(exact), _LEAST_NOISE) if exact.any() else 0
    noise = np.maximum(np.maximum(own, np.median(own)), share * _rms(exact, -1))
    return (_rms(change, -1) > _CLEARLY_IN_A_ROW * noise).any()


@np.errstate(all="ignore")
def exceeds_noise(faulty, twin, exact):
    """Whether a fault changes some tensor by more than its noise.

    The noise is the twin's RMS error against float64 on the same FP8 operands. The change from the
    twin must be 4 times that over the tensor, or 10 times in one row, or change which elements are
    finite. A row needs more because one rounding can rule it, so that two sound kernels part by
    several times the error of either. Its noise is the largest of its own error, the median row's,
    and the tensor's relative error at the row's size. An LSE goes by its largest change, and its
    noise is at least 2^-6, because a sound kernel may sum the rounded P.
    """
    return any(_exceeds_noise(name, faulty[name], twin[name], exact[name]) for name in exact)


def _rocm(x, unquantized, dequantized, baseline):
    """At most 0.5% of elements are off by over 0.25, both absolutely and relative to `x`."""
    error = np.abs(x - unquantized)
    return np.mean((error > 0.25) & (error / np.maximum(x, 1e-6) > 0.25)) <= 0.005


def _deepgemm(x, unquantized, dequantized, baseline):
    """The squared error is under 1e-3 of the two squared norms' sum."""
    total = (x**2 + unquantized**2).sum()
    return total == 0 or ((x - unquantized) ** 2).sum() / total < 1e-3


def _flash_attention(x, unquantized, dequantized, baseline):
    """The largest error is at most twice that of a low-precision baseline."""
    return np.abs(x - dequantized).max() <= 2 * np.abs(baseline - dequantized).max()


def _cosine(x, unquantized, dequantized, baseline):
    """The cosine is at least 0.96, as in aiter's tests."""
    if not (x.any() or unquantized.any()):
        return True
    return x @ unquantized / np.linalg.norm(x) / np.linalg.norm(unquantized) >= 0.96


# The rules that were made for some operations, after those operations.
HOME = {
    "attention": (("attention",), ("ROCm", "FlashAttention", "cosine")),
    "matmul": (("scaled_matmul", "grouped_matmul"), ("DeepGEMM",)),
}
PEERS = {
    "ROCm": _rocm,
    "DeepGEMM": _deepgemm,
    "FlashAttention": _flash_attention,
    "cosine": _cosine,
}


@np.errstate(all="ignore")
def peers_passing(results, truth):
    """The rules that pass every tensor, the LSE too, wherever the right value is finite."""
    sides = results, truth.unquantized, truth.dequantized, truth.baseline
    judged = {name: np.isfinite(exact) for name, exact in truth.dequantized.items()}
    tensors = [[side[name][where] for side in sides] for name, where in judged.items()]
    return frozenset(name for name, rule in PEERS.items() if all(rule(*x) for x in tensors))
