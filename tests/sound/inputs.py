"""Random FP8 attention problems, with the kinds of data that people test kernels on."""

import functools
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from .hopper import DTYPES

KINDS = (
    "gaussian",
    "real",
    "repeated_tokens",
    "padding_tokens",
    "zero_q",
    "constant_v",
    "v_with_mean",
    "uniform",
    "sparse_integers",
    "one_query",
    "extreme_logits",
    "very_negative_rows",
    "sink_key",
    "outlier_channels",
    "tiny_gradients",
    "dout_ones",
    "uneven_heads",
    "uneven_rows",
    "long",
)

_RECORDING = Path(__file__).resolve().parents[2] / "fp8lab/cli/data/smollm2_attention.npz"


@dataclass
class Operand:
    """An FP8 tensor with one descale, which float32 holds exactly."""

    codes: np.ndarray
    descale: float
    format: str

    @property
    def unscaled(self):
        """The FP8 values without the descale, in float32."""
        return self.codes.view(DTYPES[self.format]).astype(np.float32)

    @property
    def values(self):
        """The numbers that the tensor stands for, in float64."""
        return self.unscaled.astype(np.float64) * self.descale


@dataclass
class Case:
    """One problem. `options` holds some of causal, softmax_scale, cu_seqlens_q, cu_seqlens_k."""

    q: Operand
    k: Operand
    v: Operand
    dout: Operand
    options: dict


def _pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def _quantize(x, format="e4m3", power_of_two=False):
    largest = float(ml_dtypes.finfo(DTYPES[format]).max)
    descale = float(np.abs(x).max()) / largest or 1.0
    if power_of_two:
        descale = 2.0 ** np.ceil(np.log2(descale))
    descale = float(np.float32(descale))
    scaled = np.clip(x / descale, -largest, largest).astype(np.float32, order="C")
    return Operand(scaled.astype(DTYPES[format]).view(np.uint8), descale, format)


def _length(rng):
    draw = rng.random()
    if draw < 0.4:
        return _pick(rng, 16, 32, 64, 128, 192, 256) + _pick(rng, -1, 0, 0, 1)
    if draw < 0.5:
        return int(rng.integers(1, 16))
    if draw < 0.97:
        return int(rng.integers(16, 301))
    return int(rng.integers(301, 521))


def _lengths(kind, rng, packed):
    """The (queries, keys) of each sequence. At least one sequence has both."""
    equal = rng.random() < 0.55

    def draw():
        keys = _length(rng)
        return 1 if kind == "one_query" else keys if equal else _length(rng), keys

    if kind == "long":
        pair = int(rng.integers(1, 17)), int(rng.integers(2000, 8001))
        lengths = [pair if rng.random() < 0.6 else pair[::-1]]
    elif packed:
        lengths = [draw() for _ in range(rng.integers(1, 4))]
    else:
        lengths = [draw()] * _pick(rng, 1, 1, 2)
    while packed and rng.random() < 0.35:
        n = _length(rng)
        queries = 1 if kind == "one_query" else n
        unequal = [] if equal else [(0, n), (queries, 0), (1, n), (queries, 1)]
        lengths.insert(rng.integers(len(lengths) + 1), _pick(rng, (0, 0), (1, 1), *unequal))
    return lengths


def _spans(lengths):
    """The slices of the packed queries and keys that each sequence takes."""
    ends = np.cumsum(lengths, axis=0)
    return [(slice(i - m, i), slice(j - n, j)) for (m, n), (i, j) in zip(lengths, ends)]


def _repeat_tokens(rng, q, k, v, dout):
    vocabulary = _pick(rng, 1, 2, 3, 8, 20)
    key_ids = rng.integers(vocabulary, size=len(k)) % len(k)
    query_ids = key_ids if len(q) == len(k) else rng.integers(vocabulary, size=len(q)) % len(q)
    return q[query_ids], k[key_ids], v[key_ids], dout[query_ids] if rng.random() < 0.5 else dout


def _pad(rng, lengths, q, k, v, dout):
    """Overwrite one end of each sequence with zeros or with copies of one token."""
    zeros, left = rng.random(2) < 0.5
    tokens = [np.zeros_like(x[0]) if zeros else x[0].copy() for x in (q, k, v)]
    gradient = _pick(rng, None, np.zeros_like(dout[0]), dout[0].copy())
    for queries, keys in _spans(lengths):
        share = rng.uniform(0.1, 0.9)
        for x, token in zip((q[queries], k[keys], v[keys], dout[queries]), (*tokens, gradient)):
            count = round(share * len(x))
            if token is not None:
                x[slice(count) if left else slice(len(x) - count, None)] = token


def _shift_logits(rng, q, k, queries, keys, shift):
    """Add about `shift` to the logits, at the default scale, between `queries` and `keys`."""
    dim = q.shape[-1]
    direction = rng.standard_normal(dim) if rng.random() < 0.5 else np.eye(dim)[rng.integers(dim)]
    direction = direction / np.linalg.norm(direction)
    size = np.sqrt(abs(shift) * np.sqrt(dim))
    q[queries] += np.sign(shift) * size * direction
    k[keys] += size * direction


def _synthetic(kind, rng, lengths):
    """Packed q, k, v and dout."""
    heads, kv_heads = _pick(rng, (1, 1), (1, 1), (2, 2), (2, 1), (3, 3), (3, 1), (4, 2), (4, 1))
    if kind == "uneven_heads":
        heads, kv_heads = _pick(rng, (2, 2), (2, 1), (3, 3), (4, 2), (4, 4))
    dim = 256 if rng.random() < 0.03 else _pick(rng, 32, 64, 64, 68, 96, 128)
    queries, keys = np.sum(lengths, axis=0)
    q_shape, k_shape = (queries, heads, dim), (keys, kv_heads, dim)
    shapes = q_shape, k_shape, k_shape, q_shape
    q, k, v, dout = (rng.standard_normal(shape) for shape in shapes)

    if kind == "repeated_tokens":
        q, k, v, dout = _repeat_tokens(rng, q, k, v, dout)
    elif kind == "padding_tokens":
        _pad(rng, lengths, q, k, v, dout)
    elif kind == "zero_q":
        q[:] = 0
    elif kind == "constant_v":
        v[:] = _pick(rng, 1.0, rng.standard_normal(), v[0].copy())
    elif kind == "v_with_mean":
        v += _log_uniform(rng, 0.5, 20) * _pick(rng, 1.0, rng.standard_normal(k_shape[1:]))
    elif kind == "uniform":
        q, k, v = (rng.random(shape) for shape in shapes[:3])
        dout = _pick(rng, dout, rng.random(q_shape))
    elif kind == "sparse_integers":
        density = _pick(rng, 0.05, 0.2, 0.2, 0.5)
        q, k, v, dout = (
            rng.choice([-2.0, -1.0, 1.0, 2.0], shape) * (rng.random(shape) < density)
            for shape in shapes
        )
    elif kind == "extreme_logits":
        gain = np.sqrt(_log_uniform(rng, 8, 1000))
        q, k = q * gain, k * gain
    elif kind == "very_negative_rows":
        rows = rng.random(queries) < _pick(rng, 0.1, 0.5, 1.0)
        rows[rng.integers(queries)] = True
        _shift_logits(rng, q, k, rows, slice(None), -_log_uniform(rng, 20, 500))
    elif kind == "sink_key":
        sinks = [span.start for _, span in _spans(lengths) if span.stop > span.start]
        _shift_logits(rng, q, k, slice(None), sinks, rng.uniform(4, 16))
        v[sinks] *= _pick(rng, 1.0, 0.05)
    elif kind == "outlier_channels":
        channels = rng.choice(dim, rng.integers(1, 5), replace=False)
        for x in _pick(rng, (k,), (q, k), (v, dout), (q, k, v, dout)):
            x[..., channels] *= _log_uniform(rng, 4, 50)
    elif kind == "tiny_gradients":
        dout *= _log_uniform(rng, 1e-12, 1e-4)
    elif kind == "dout_ones":
        dout[:] = 1
    elif kind in ("uneven_heads", "uneven_rows"):
        for x, least, most in ((q, 0.1, 3), (k, 0.1, 3), (v, 1e-2, 10), (dout, 1e-3, 10)):
            shape = (x.shape[1], 1) if kind == "uneven_heads" else (len(x), 1, 1)
            x *= _log_uniform(rng, least, most, shape)
    elif kind == "long":
        v += _pick(rng, 0.0, 0.0, 2.0)
    return q, k, v, dout


@functools.cache
def _recording():
    with np.load(_RECORDING) as file:
        names = ("q", "k", "v", "dout")
        tensors = [file[name].view(ml_dtypes.bfloat16).astype(np.float64) for name in names]
        return *tensors, file["cu_seqlens"]


def _real(rng, packed):
    """Lengths and packed tensors: prefixes of a model's sequences, with all or the last queries."""
    q, k, v, dout, offsets = _recording()
    available = np.diff(offsets)
    chosen = rng.choice(len(available), rng.integers(1, 4 if packed else 3), replace=False)
    equal = rng.random() < 0.75

    def draw(limit):
        keys = int(limit if rng.random() < 0.4 else rng.integers(1, limit + 1))
        return keys if equal else int(rng.integers(1, keys + 1)), keys

    if packed:
        lengths = [draw(available[i]) for i in chosen]
    else:
        lengths = [draw(available[chosen].min())] * len(chosen)
    queries = np.concatenate(
        [offsets[i] + np.arange(n - m, n) for i, (m, n) in zip(chosen, lengths)]
    )
    keys = np.concatenate([offsets[i] + np.arange(n) for i, (_, n) in zip(chosen, lengths)])

    count, group = _pick(rng, (1, 1), (1, 2), (1, 3), (2, 1), (2, 2), (3, 1))
    full_group = q.shape[1] // k.shape[1]
    kv_heads = rng.choice(k.shape[1], count, replace=False)
    heads = np.concatenate([h * full_group + rng.permutation(full_group)[:group] for h in kv_heads])
    iq, ik = np.ix_(queries, heads), np.ix_(keys, kv_heads)
    return lengths, (q[iq], k[ik], v[ik], dout[iq])


def make_case(kind, rng):
    """A problem of one of `KINDS`, with random layout, shapes, mask and scales."""
    if kind not in KINDS:
        raise ValueError(f"unknown kind {kind!r}: expected one of {KINDS}")
    packed = rng.random() < 0.4
    if kind == "real":
        lengths, tensors = _real(rng, packed)
        options = {"causal": bool(rng.random() < 0.8)}
    else:
        lengths = _lengths(kind, rng, packed)
        tensors = _synthetic(kind, rng, lengths)
        options = {"causal": bool(rng.random() < 0.5)}
        if rng.random() < 0.2:
            dim = tensors[0].shape[-1]
            options["softmax_scale"] = _pick(rng, 1 / dim, 0.1, 0.25, 0.5, 1.0)
    if packed:
        offsets = np.cumsum([(0, 0), *lengths], axis=0)
        options["cu_seqlens_q"] = offsets[:, 0].astype(np.int32)
        options["cu_seqlens_k"] = offsets[:, 1].astype(np.int32)
    else:
        tensors = [x.reshape(len(lengths), -1, *x.shape[1:]) for x in tensors]
    power_of_two = rng.random() < 0.4
    formats = "e4m3", "e4m3", "e4m3", _pick(rng, "e4m3", "e4m3", "e5m2")
    return Case(*(_quantize(x, f, power_of_two) for x, f in zip(tensors, formats)), options)


def gaussian_case(rng, *, length, heads, kv_heads, dim, causal):
    """A dense batch of one sequence of standard normal values, in e4m3 with amax scales."""
    counts = heads, kv_heads, kv_heads, heads
    operands = (_quantize(rng.standard_normal((1, length, count, dim))) for count in counts)
    return Case(*operands, {"causal": causal})
