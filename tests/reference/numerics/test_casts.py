import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest

from fp8lab.reference import E4M3, Format, code_distance, decode, encode

DTYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
}
GFLOAT = {
    "e4m3": gfloat.formats.format_info_ocp_e4m3,
    "e5m2": gfloat.formats.format_info_ocp_e5m2,
    "e2m1": gfloat.formats.format_info_ocp_e2m1,
    "bf16": gfloat.formats.format_info_bfloat16,
    "fp16": gfloat.formats.format_info_binary16,
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:(tests|gfloat).*")


def every_code(name):
    bits = ml_dtypes.finfo(DTYPES[name]).bits
    return np.arange(1 << bits, dtype=np.uint8 if bits <= 8 else np.uint16)


def values_and_ties(name, dtype):
    """Every value, every tie up to the one past the maximum, and the neighbours of them all."""
    values = every_code(name).view(DTYPES[name]).astype(np.float64)
    values = np.unique(np.abs(values[np.isfinite(values)]))
    values = np.append(values, 2 * values[-1] - values[-2])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [1e38, np.inf]]).astype(dtype)
    points = np.concatenate([points, *(np.nextafter(points, dtype(to)) for to in (0, np.inf))])
    return np.concatenate([points, -points])


@pytest.mark.parametrize("name", DTYPES)
def test_every_code_decodes_as_in_ml_dtypes(name):
    codes = every_code(name)
    ours, theirs = decode(codes, name), codes.view(DTYPES[name]).astype(np.float32)
    assert ours.dtype == np.float32
    np.testing.assert_array_equal(ours, theirs)
    number = ~np.isnan(theirs)
    np.testing.assert_array_equal(np.signbit(ours[number]), np.signbit(theirs[number]))


@pytest.mark.parametrize("widen", [False, True], ids=["float32", "float64"])
@pytest.mark.parametrize("name", DTYPES)
def test_encoding_equals_ml_dtypes_on_every_code_and_beside_every_tie(name, widen):
    x = values_and_ties(name, np.float32)
    if name == "e8m0":  # ml_dtypes rounds float32's subnormals up, not to the nearest
        x = x[~((x > 2.0**-127) & (x < 1.5 * 2.0**-127))]
    ours = encode(x.astype(np.float64) if widen else x, name, saturate=name == "e2m1")
    np.testing.assert_array_equal(ours, x.astype(DTYPES[name]).view(ours.dtype))


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("rounding", "mode"),
    [("nearest_even", gfloat.RoundMode.TiesToEven), ("toward_zero", gfloat.RoundMode.TowardZero)],
)
@pytest.mark.parametrize("name", GFLOAT)
def test_rounding_equals_gfloat_so_float64_is_rounded_once(name, rounding, mode, dtype, saturate):
    saturate |= name == "e2m1"
    x = values_and_ties(name, dtype)
    x = x[np.isfinite(x)]
    ours = decode(encode(x, name, rounding=rounding, saturate=saturate), name)
    theirs = gfloat.round_ndarray(GFLOAT[name], x.astype(np.float64), mode, sat=saturate)
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", [name for name in DTYPES if name != "e2m1"])
def test_saturation_catches_inf_but_not_nan(name):
    got = decode(encode([np.inf, np.nan], name), name)
    assert got[0] == float(ml_dtypes.finfo(DTYPES[name]).max)
    assert np.isnan(got[1])


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        (Format("e3m4", 3, 4, bias=3), ml_dtypes.float8_e3m4),
        (Format("e3m2", 3, 2, bias=3, specials="none"), ml_dtypes.float6_e3m2fn),
        (Format("e4m3b11", 4, 3, bias=11, specials="fnuz"), ml_dtypes.float8_e4m3b11fnuz),
    ],
)
def test_a_format_of_ones_own(format, dtype, rng):
    x = (rng.standard_normal(5000) * np.exp(rng.uniform(-8, 4, 5000))).astype(np.float32)
    ours = encode(x, format, saturate=format.nan_code is None)
    np.testing.assert_array_equal(ours, x.astype(dtype).view(np.uint8))


def test_stochastic_rounding_is_seeded_unbiased_and_picks_a_neighbour():
    x = np.full(100_000, -1.03)
    codes = encode(x, E4M3, rounding="stochastic", seed=1)
    assert set(decode(codes, E4M3)) == {-1.0, -1.125}
    assert decode(codes, E4M3).mean() == pytest.approx(-1.03, abs=1e-3)
    np.testing.assert_array_equal(codes, encode(x, E4M3, rounding="stochastic", seed=1))
    assert (codes != encode(x, E4M3, rounding="stochastic", seed=2)).any()


@pytest.mark.parametrize("name", ["e4m3", "e5m2", "e4m3fnuz", "e8m0", "e2m1"])
def test_code_distance_counts_the_values_between(name):
    codes = every_code(name)
    values = decode(codes, name)
    codes, values = codes[~np.isnan(values)], values[~np.isnan(values)]
    rank = np.searchsorted(np.unique(values), values)
    np.testing.assert_array_equal(
        code_distance(codes[:, None], codes, name), np.abs(rank[:, None] - rank)
    )


def test_code_distance_of_nan():
    assert code_distance([0x7F, 0x7F], [0xFF, 0x7E], E4M3).tolist() == [0, np.inf]


def test_any_shape_and_strides(rng):
    x = rng.standard_normal((300, 401)).astype(np.float32)[::2].T
    np.testing.assert_array_equal(encode(x, E4M3), x.astype(DTYPES["e4m3"]).view(np.uint8))
    assert encode(1.0, E4M3).shape == ()
    assert decode(encode(np.zeros((0, 3)), E4M3), E4M3).shape == (0, 3)
    assert decode(np.int8(-72), E4M3) == -1.0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: encode([1.0], "e4m4"), "format must be a Format or one of e4m3, .* got 'e4m4'"),
        (lambda: encode([1.0], "fp32"), "format must have at most 16 bits"),
        (lambda: encode([1.0], E4M3, rounding="up"), "rounding must be one of .* got 'up'"),
        (lambda: encode([1.0], E4M3, rounding="stochastic"), "seed and rounding"),
        (lambda: encode([1.0], E4M3, seed=1), "seed and rounding"),
        (lambda: encode([np.nan], "e2m1"), "x must hold no NaN"),
        (lambda: encode([1.0], "e2m1", saturate=False), "saturate must be True"),
        (lambda: encode([1j], E4M3), "x must be an array of floats"),
        (lambda: decode([1.0], E4M3), "codes must be integers .* got float64"),
        (lambda: decode([256], E4M3), "codes must be from 0 to 255 for e4m3, got 256"),
        (lambda: decode(np.uint8([16]), "e2m1"), "codes must be from 0 to 15"),
        (lambda: Format("odd", 4, 3, 7, specials="some"), "specials must be one of"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
