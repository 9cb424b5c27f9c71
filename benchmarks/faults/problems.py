"""Seeded inputs. Seeds take turns at Gaussian, degenerate and real data."""

from dataclasses import dataclass, replace

import numpy as np

from tests.sound import inputs

from .numerics import F32, amax, rounded
from .quantize import quantize
from .scales import swizzle

FAMILIES = ("gaussian", "degenerate", "real")
_DEGENERATE = ("long_sink", "long", *(k for k in inputs.KINDS if k not in (*FAMILIES, "long")))
_MATRICES = ("uniform", "zero_rows", "outliers", "with_mean", "sparse_integers", "tiny")
_SCALINGS = {
    "tensor": (None, None, "amax"),
    "row": (-1, -1, "amax"),
    "block": (128, (128, 128), "amax"),
    "mx": (32, 32, "mx_rceil"),
    "swizzled": (32, 32, "mx_rceil"),
}


@dataclass(frozen=True)
class Problem:
    """Arguments for both sides, and the positional ones as they were before any cast."""

    inputs: tuple
    keywords: dict
    unquantized: tuple


def _pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _length(rng, most, longer):
    edge = _pick(rng, *range(64, most, 64)) + _pick(rng, -1, 0, 1, 2)
    return longer + _pick(rng, edge, int(rng.integers(2, most)), int(rng.integers(65, most)))


def _lengths(rng, kind, packed, most, longer):
    if kind.startswith("long"):
        return [(int(rng.integers(4, 17)), int(rng.integers(8 * most, 16 * most)))]
    equal = rng.random() < 0.5

    def draw():
        keys = _length(rng, most, longer)
        return 1 if kind == "one_query" else keys if equal else _length(rng, most, longer), keys

    if not packed:
        return [draw()] * _pick(rng, 1, 2)
    lengths = [draw() for _ in range(_pick(rng, 2, 2, 3))]
    for extra in ((0, 0), (1, 1), (int(rng.integers(1, 20)), 0)):
        if rng.random() < 0.35:
            lengths.insert(rng.integers(len(lengths) + 1), extra)
    return lengths


def _attention(rng, seed, entry, longer):
    family, packed = FAMILIES[seed % 3], rng.random() < 0.5
    kind = _DEGENERATE[seed // 3 % len(_DEGENERATE)] if family == "degenerate" else family
    if kind == "real":
        lengths, tensors = inputs._real(rng, packed)
    else:
        lengths = _lengths(rng, kind, packed, 140 if entry.triton else 200, longer)
        if kind == "gaussian":
            heads, kv_heads = _pick(rng, (4, 2), (4, 2), (2, 1), (2, 2))
            (queries, keys), dim = np.sum(lengths, axis=0), _pick(rng, 32, 64, 64, 128)
            shapes = (queries, heads), (keys, kv_heads), (keys, kv_heads), (queries, heads)
            tensors = [rng.standard_normal((*shape, dim)) for shape in shapes]
            if rng.random() < 0.5:
                tensors = [x * 2 ** rng.uniform(-1, 1, (x.shape[1], 1)) for x in tensors]
        else:
            tensors = inputs._synthetic(kind.replace("long_sink", "sink_key"), rng, lengths)

    keywords = {"causal": bool(rng.random() < (0.8 if kind == "real" else 0.5))}
    window = int(rng.integers(4, 100)), _pick(rng, -1, 0, 8)
    if rng.random() < 0.25 and "window" not in entry.unsupported and "long" not in kind:
        keywords["window"] = window
    if rng.random() < 0.25:
        keywords["softmax_scale"] = _pick(rng, 0.05, 0.1, 0.2)
    is_16_bit = entry.triton or seed % 2  # then casts meet ties
    tensors = [rounded(x, "bf16") if is_16_bit else x.astype(F32) for x in tensors]
    if packed:
        offsets = np.cumsum([(0, 0), *lengths], axis=0).T.astype(np.int32, order="C")
        keywords |= {"cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]}
    else:
        tensors = [x.reshape(len(lengths), -1, *x.shape[1:]) for x in tensors]
    if rng.random() < 0.3:
        tensors = [np.ascontiguousarray(x.swapaxes(-2, -3)).swapaxes(-2, -3) for x in tensors]
    if "backward" not in entry.unsupported:
        keywords["dout"] = tensors[3]
    return Problem(tuple(tensors[:3]), keywords, tuple(tensors[:3]))


def _matrix(rng, seed, rows, depth):
    family = FAMILIES[seed % 3]
    kind = _MATRICES[seed // 3 % len(_MATRICES)] if family == "degenerate" else family
    x = rng.standard_normal((rows, depth))
    if kind == "real":
        recorded = inputs._recording()[_pick(rng, 0, 0, 1, 2, 3)]
        tokens = rng.integers(len(recorded), size=(rows, -(-depth // recorded[0].size)))
        x = recorded[tokens].reshape(rows, -1)[:, :depth]
    elif kind == "gaussian" and rng.random() < 0.5:
        x *= 2 ** rng.uniform(-2, 2, (rows, 1))
        x *= 2 ** rng.uniform(-2, 2, depth // 32 + 1).repeat(32)[:depth]
    elif kind == "uniform":
        x = rng.random(x.shape)
    elif kind == "zero_rows":
        x[rng.integers(rows, size=rows // 8 + 1)] = 0
    elif kind == "outliers":
        x[:, rng.integers(depth, size=3)] *= 100
    elif kind == "with_mean":
        x += 3
    elif kind == "sparse_integers":
        x = rng.integers(-2, 3, x.shape) * (rng.random(x.shape) < 0.25)
    elif kind == "tiny":
        x *= 1e-6
    return x.astype(F32)


def _scaling(rng, entry):
    return _pick(rng, *(name for name in ("block", *_SCALINGS) if name not in entry.unsupported))


def _operands(a, b, scaling):
    *blocks, rule = _SCALINGS[scaling]
    pairs = zip((a, b), blocks, strict=True)
    operands = [quantize(x, format="e4m3", block=block, rule=rule) for x, block in pairs]
    if scaling == "swizzled":
        operands = [replace(x, descale=swizzle(x.descale), scale_layout="128x4") for x in operands]
    return tuple(operands)


def _depth(rng):
    return _pick(rng, 256, 384, 512, 160, 416, int(rng.integers(129, 520)))


def _scaled_matmul(rng, seed, entry, longer):
    scaling = _scaling(rng, entry)
    rows, columns, depth = _length(rng, 200, longer), _length(rng, 200, longer), _depth(rng)
    if scaling in ("tensor", "row") and rng.random() < 0.6:
        rows, columns, depth = rows // 4 + 1, columns // 4 + 1, _pick(rng, 2048, 4096, 4000)
    a, b = _matrix(rng, seed, rows, depth), _matrix(rng, seed, columns, depth)
    top, keywords = float(amax(a @ b.T)) or 1.0, {}
    if rng.random() < 0.25 and "bias" not in entry.unsupported:
        keywords["bias"] = (rng.standard_normal(columns) * top / 8).astype(F32)
    if rng.random() < 0.2 and "activation" not in entry.unsupported:
        keywords["activation"] = _pick(rng, "relu", "gelu", "gelu_tanh")
    if rng.random() < 0.3 and "fp8_out" not in entry.unsupported:
        out_scale = float(F32(448 / top * _pick(rng, 0.5, 1.5)))
        keywords |= {"out_format": "e4m3", "out_scale": out_scale}
    return Problem(_operands(a, b, scaling), keywords, (a, b))


def _grouped_matmul(rng, seed, entry, longer):
    forms = ("group_sizes", "group_sizes", "valid_rows", "group_ids")
    form = _pick(rng, *(form for form in forms if form not in entry.unsupported))
    sizes = [_length(rng, 100, longer) for _ in range(_pick(rng, 2, 3))]
    for extra in (0, 1):
        if rng.random() < 0.5:
            sizes.insert(rng.integers(len(sizes) + 1), extra)
    index, shape = sizes, (sum(sizes),)
    if form == "valid_rows":
        shape = len(sizes), max(sizes) + _pick(rng, 0, 7)
    elif form == "group_ids":
        index = [i for g, size in enumerate(sizes) for i in [g] * size + [-1] * (-size % 16)]
        shape = (len(index),)
    columns, depth = _length(rng, 140, longer), _depth(rng)
    a = _matrix(rng, seed, int(np.prod(shape)), depth).reshape(*shape, depth)
    b = np.stack([_matrix(rng, seed, columns, depth) for _ in sizes])
    keywords = {form: np.array(index, np.int32)}
    return Problem(_operands(a, b, _scaling(rng, entry)), keywords, (a, b))


def _quantize(rng, seed, entry, longer):
    x = _matrix(rng, seed, _length(rng, 260, longer), _depth(rng))
    x = rounded(x, "bf16") if rng.random() < 0.4 else x
    return Problem((x,), dict(entry.options), (x,))


_MAKERS = {
    "attention": _attention,
    "scaled_matmul": _scaled_matmul,
    "grouped_matmul": _grouped_matmul,
    "quantize": _quantize,
}


def make_problem(entry, seed, longer=0):
    """A problem that uses no feature that `entry` lacks. `longer` is added to its lengths."""
    make = entry.problem or _MAKERS[entry.operation]
    return make(np.random.default_rng(seed), seed, entry, longer)
