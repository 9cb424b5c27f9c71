from itertools import pairwise, product

import ml_dtypes
import numpy as np
import pytest
import torch

from fp8lab.reference import E4M3, Quantized, quantize

DTYPES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


def uneven(rng, *shape):
    return (rng.standard_normal(shape) * np.exp(rng.uniform(-6, 6, shape))).astype(np.float32)


def by_hand(x, name):
    top, amax = np.float32(ml_dtypes.finfo(DTYPES[name]).max), np.abs(x).max()
    return np.clip(x * (top / amax), -top, top).astype(DTYPES[name]).view(np.uint8), amax / top


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("block", [(-1,), (1, 128), (128, 128), (2, -1, 7), (32, 1), (500,), 32])
def test_each_block_is_cast_on_its_own(name, block, rng):
    x = uneven(rng, 3, 130, 200)
    got = quantize(x, name, block=block)
    sizes = (1, 1, 1, *np.atleast_1d(block))[-3:]
    sizes = [length if n == -1 else n for n, length in zip(sizes, x.shape, strict=True)]
    assert got.descale.shape == tuple(-(-np.array(x.shape) // sizes))
    restored = got.dequantize()
    for at in product(*map(range, got.descale.shape)):
        part = tuple(slice(i * n, (i + 1) * n) for i, n in zip(at, sizes, strict=True))
        codes, descale = by_hand(x[part], name)
        assert (got.codes[part] == codes).all()
        assert got.descale[at] == descale
        assert (restored[part] == codes.view(DTYPES[name]).astype(np.float32) * descale).all()


def test_one_scale(rng):
    x = uneven(rng, 5, 7)
    got, (codes, descale) = quantize(x, E4M3), by_hand(x, "e4m3")
    assert got.descale.shape == ()
    assert got.descale == descale
    assert (got.codes == codes).all()


def test_one_scale_for_each_sequence_and_head(rng):
    x, offsets = uneven(rng, 20, 2, 8), [0, 0, 7, 7, 20, 20]
    got = quantize(x, E4M3, block=(-1, 1, -1), cu_seqlens=offsets)
    assert got.descale.shape == (5, 2, 1)
    for (i, (start, stop)), head in product(enumerate(pairwise(offsets)), range(2)):
        if stop > start:
            codes, descale = by_hand(x[start:stop, head], "e4m3")
            assert (got.codes[start:stop, head] == codes).all()
            assert got.descale[i, head, 0] == descale
    assert quantize(x, E4M3, cu_seqlens=offsets).descale.shape == (5, 1, 1)


def test_blocks_start_anew_in_each_sequence(rng):
    x = uneven(rng, 20, 8)
    got = quantize(x, E4M3, block=(4, -1), cu_seqlens=[0, 7, 20])
    apart = [quantize(part, E4M3, block=(4, -1)).dequantize() for part in (x[:7], x[7:])]
    np.testing.assert_array_equal(got.dequantize(), np.concatenate(apart))


def test_pow2_takes_the_smallest_descale_that_does_not_clip():
    amax = np.float32([448, np.nextafter(np.float32(448), 999), 224, 225, 1])
    assert quantize(amax, E4M3, block=1, rule="pow2").descale.tolist() == [1, 2, 0.5, 1, 2**-8]


@pytest.mark.parametrize("rule", ["amax", "pow2"])
def test_zero_tiny_and_nonfinite_blocks(rule):
    x = np.float32([[0, 0], [1e-44, 0], [3e38, 1], [np.inf, 1], [np.nan, 1]])
    got = quantize(x, E4M3, block=-1, rule=rule).dequantize()
    assert (got[0] == 0).all()
    assert np.isfinite(got[1:3]).all()
    assert np.isnan(got[3:]).all()


def test_amax_floor_and_cap():
    x = np.float32([[1e-9], [100]])
    got = quantize(x, E4M3, block=-1, amax_floor=448e-4, amax_cap=44.8)
    np.testing.assert_allclose(got.descale[:, 0], [1e-4, 0.1], rtol=1e-6)
    assert got.dequantize()[1, 0] == pytest.approx(44.8)


def test_dividing_parts_from_multiplying_at_a_few_ties(rng):
    x = rng.standard_normal((2000, 64)).astype(ml_dtypes.bfloat16).astype(np.float32)
    divided = quantize(x, E4M3, block=-1, cast="divide")
    wanted = np.clip(x / divided.descale, -448, 448).astype(DTYPES["e4m3"]).view(np.uint8)
    assert (divided.codes == wanted).all()
    assert 0 < (divided.codes != quantize(x, E4M3, block=-1).codes).mean() < 0.01


def test_codes_may_come_in_their_own_dtype():
    x = np.float32([[1, -2], [3, 448]])
    for codes in (x.astype(DTYPES["e4m3"]), torch.tensor(x.T).to(torch.float8_e4m3fn).T):
        got = Quantized(codes, torch.tensor([[2.0], [0.5]]).bfloat16(), "e4m3", (-1,))
        np.testing.assert_array_equal(got.dequantize(), x * [[2], [0.5]])
        np.testing.assert_array_equal(got.to_numpy().dequantize(), x * [[2], [0.5]])


CODES = np.zeros((4, 6), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Quantized(CODES, np.ones(4), E4M3, (-1,)), r"descale .* \(4, 1\) .* got \(4,\)"),
        (lambda: Quantized(CODES, 1.0, E4M3, (2, 2)), r"descale must have shape \(2, 3\)"),
        (lambda: Quantized(CODES, np.ones(4), E4M3), r"descale must have shape \(\)"),
        (lambda: Quantized(CODES * 1.0, 1.0, E4M3), "codes must be uint8 codes of e4m3"),
        (lambda: Quantized(CODES.view(DTYPES["e5m2"]), 1.0, E4M3), "got float8_e5m2"),
        (lambda: Quantized(CODES, np.uint8(127), E4M3), "pass scale_format='e8m0'"),
        (lambda: quantize(CODES, E4M3, block=(1, 1, 1)), "block must have at most one size"),
        (lambda: quantize(CODES, E4M3, block=(0, 1)), "block must hold positive integers"),
        (lambda: quantize(CODES, E4M3, rule="max"), "rule must be one of"),
        (lambda: quantize(CODES, E4M3, amax_floor=2, amax_cap=1), "amax_floor must be"),
        (lambda: quantize(CODES, E4M3, cu_seqlens=[0, 3]), "cu_seqlens must end at .* 4, got 3"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
