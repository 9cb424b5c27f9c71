"""A Linear layer's three matmuls in numpy, under each training recipe, with their faults."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from tests.sound import hopper

from .. import scales
from ..entry import Entry
from ..numerics import DTYPES, F32, LARGEST, amax_scales, rounded, scaled_by, tiles
from ..oracles import Truth
from ..problems import Problem, _matrix, _pick

# The block of x and dout, that of w, and the kind of scale.
_RECIPES = {
    "tensorwise": (None, None, "amax"),
    "rowwise": ((1, -1), (1, -1), "power of two"),
    "blockwise": ((1, 128), (128, 128), "power of two"),
    "mxfp8": ((1, 32), (1, 32), "power of two"),
    "nvfp4": ((1, 16), (16, 16), "two levels"),
}
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], F32)
_SIGNS = np.array([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1], F32)
_HADAMARD = np.array([[(-1) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)], F32)
_REUSED = {"x_cast_reused": "x", "w_cast_reused": "w", "dout_cast_reused": "dout"}


@dataclass(frozen=True)
class _Cast:
    """`grid` has a descale for each block, and `whole` is the tensor's."""

    codes: np.ndarray
    grid: np.ndarray
    block: tuple | None
    format: str
    whole: float = 1.0

    def descales(self):
        return scales.spread(self.grid, self.block, self.codes.shape)

    def values(self):
        return self.codes.astype(np.float64) * self.descales() * self.whole


def _amaxes(x, block):
    for axis, size in enumerate(scales.block_sizes(block, x.shape)):
        x = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[axis], size), axis)
    return x


def _fp4(scaled, rng, random_bits):
    size = np.minimum(np.abs(scaled), 6)
    if rng is None:
        return np.copysign(size.astype(ml_dtypes.float4_e2m1fn).astype(F32), scaled)
    below = np.minimum(np.searchsorted(_FP4, size, "right") - 1, 6)
    draw = (rng.integers(1 << random_bits, size=size.shape) + 0.5) / (1 << random_bits)
    up = draw < (size - _FP4[below]) / np.diff(_FP4)[below]
    return np.copysign(_FP4[below + up], scaled)


def _cast(x, block, kind, format, arithmetic, rng, random_bits):
    top = _amaxes(x, block)

    def spread(grid):
        return scales.spread(grid, block, x.shape)

    if kind == "two levels":
        scale = F32(2688) / (top.max() or F32(2688))
        if arithmetic == "x / d":
            grid = rounded(top / F32(6) * scale)
            scaled = x / spread(np.where(grid == 0, np.inf, grid / scale))
        else:
            grid = rounded(top * (scale * F32(1 / 6)))
            scaled = x * spread(1 / np.where(grid == 0, np.inf, grid * (1 / scale)))
        return _Cast(_fp4(scaled, rng, random_bits), grid, block, "e2m1", 1 / scale)
    scale, descale = amax_scales(top, format)
    if kind == "power of two":
        descale = np.exp2(
            np.ceil(np.log2(np.where(top == 0, 1, top / np.float64(LARGEST[format]))))
        )
        scale, descale = (1 / descale).astype(F32), descale.astype(F32)
    scaled, descale = scaled_by(x, scale, descale, arithmetic, spread)
    return _Cast(rounded(scaled, format), descale, block, format)


def _rotated(x, dtype):
    x = np.pad(x, [(0, 0), (0, -x.shape[1] % 16)])
    return rounded((x.reshape(-1, 16) * _SIGNS) @ _HADAMARD, dtype).reshape(x.shape)


def _misread(x, fault):
    if x.block == (16, 16):  # Tensor cores read a scale for each row.
        x = replace(x, grid=x.grid.repeat(16, 0)[: len(x.codes)], block=(1, 16))
    rows, columns = (grid := x.grid).shape
    if fault == "scales_transposed":
        grid = grid.T.reshape(rows, columns)
    elif fault == "linear_scales_read_as_swizzled":
        grid = grid.take(scales.swizzle_offsets(rows, columns), mode="wrap")
    elif fault == "swizzled_scales_read_as_linear":
        grid = scales.swizzle(grid)[: grid.size].reshape(rows, columns)
    elif fault == "scales_of_previous_group":
        grid = grid[:, np.maximum(np.arange(columns) - 1, 0)]
    elif fault == "scales_of_first_group":
        grid = grid[:, [0] * columns]
    elif fault == "row_scales_of_first_tile":
        grid = grid[np.arange(rows) % 64]
    elif fault == "global_scale_inverted" and x.format == "e2m1":
        return replace(x, whole=1 / x.whole)
    elif fault == "global_scale_inverted":
        grid = 1 / grid
    elif fault == "global_scale_dropped":
        return replace(x, whole=1.0)
    return replace(x, grid=grid)


def _product(a, b, tensor_core, fast, dropped_tail):
    depth = a.codes.shape[1]
    step = min(scales.block_sizes(x.block, x.codes.shape)[1] for x in (a, b))
    total, left, right = np.zeros((len(a.codes), len(b.codes)), F32), a.descales(), b.descales()
    for part in tiles(depth // 64 * 64 if dropped_tail else depth, step):
        operands = a.codes[:, part], b.codes[:, part].T
        if tensor_core and a.format != "e2m1":
            sums = hopper.dot(*operands, a.format, b.format, None if fast else 128)
        else:
            sums = np.matmul(*operands)
        total += sums * (left[:, part.start, None] * right[:, part.start])
    return total * F32(a.whole) * F32(b.whole)


def _operands(tensors, recipe, arithmetic="x * s", rotate_in="bf16", random_bits=23, fault=None):
    """The pair of casts that each result multiplies."""
    rng, (block, w_block, kind) = np.random.default_rng(random_bits), _RECIPES[recipe]

    def cast(name, values, rotate=False):
        if rotate and recipe == "nvfp4":
            padded = np.pad(values, [(0, 0), (0, -values.shape[1] % 16)])
            values = padded if fault == f"{name}_not_rotated" else _rotated(values, rotate_in)
        format = "e5m2" if (name, recipe) == ("dout", "tensorwise") else "e4m3"
        options = (kind, format, arithmetic, rng if name == "dout" else None, random_bits)
        return _cast(values, w_block if name == "w" else block, *options)

    first, second = {name: cast(name, x) for name, x in tensors.items()}, {}
    for name, x in tensors.items():
        if _REUSED.get(fault) == name:
            x = first[name].values().astype(F32)
        second[name] = cast(name, x.T, rotate=name != "w")
        if fault == f"{name}_codes_reused":
            second[name] = replace(second[name], codes=first[name].codes.T)
        elif fault == f"{name}_cast_transposed":  # the codes are moved, and the scales are not
            grid = np.resize(first[name].grid, second[name].grid.shape)
            second[name] = replace(second[name], codes=first[name].codes.T, grid=grid)
    if "dout" not in tensors:
        return {"out": (first["x"], first["w"])}
    return {
        "out": (first["x"], first["w"]),
        "dx": (first["dout"], second["w"]),
        "dw": (second["dout"], second["x"]),
    }


def _matrices(x, w, dout):
    given = {"x": x, "w": w, "dout": dout}
    return {
        k: np.asarray(v, F32).reshape(-1, v.shape[-1]) for k, v in given.items() if v is not None
    }


def _shaped(results, x):
    return {
        k: v.reshape(*x.shape[:-1], -1) if k in ("out", "dx") else v for k, v in results.items()
    }


@np.errstate(all="ignore")
def linear(
    x, w, bias=None, *, dout=None, recipe, tensor_core=False, unfused_bias=False, dtype="bf16",
    fault=None, where=("out", "dx", "dw"), sides="ab", **casting,
):  # fmt: skip
    """A misread scale befalls the operands in `sides` of the results in `where`."""
    tensors, results = _matrices(x, w, dout), {}
    for name, pair in _operands(tensors, recipe, fault=fault, **casting).items():
        a, b = (
            _misread(operand, fault) if name in where and side in sides else operand
            for side, operand in zip("ab", pair, strict=True)
        )
        tail = name == "dw" and fault == "token_tail_dropped"
        results[name] = _product(a, b, tensor_core, name == "out", tail)
    if bias is not None:
        product = rounded(results["out"], dtype) if unfused_bias else results["out"]
        results["out"] = product + np.asarray(bias, F32) * (fault != "bias_dropped")
        results |= {} if dout is None else {"dbias": tensors["dout"].sum(0)}
    return {name: y.astype(DTYPES[dtype]) for name, y in _shaped(results, x).items()}


def _problem(rng, seed, entry, longer):
    tokens = longer + _pick(rng, 128, 256, 4 * int(rng.integers(1, 70)))
    features, depth = (_pick(rng, 128, 256, 384, 16 * int(rng.integers(2, 24))) for _ in "nk")
    shapes = (tokens, depth), (features, depth), (tokens, features), (1, features)
    x, w, dout, bias = (_matrix(rng, seed, *shape) for shape in shapes)
    if rng.random() < 0.3:  # features and gradients whose sizes differ by orders of magnitude
        x, w, dout = (y * 2 ** rng.uniform(-14, 4, y.shape[1]) for y in (x, w, dout))
    elif rng.random() < 0.7:  # tiles whose sizes differ
        x, w, dout = (
            y
            * scales.spread(
                2 ** rng.uniform(-2, 2, scales.grid_shape((128, 128), y.shape)), (128, 128), y.shape
            )
            for y in (x, w, dout)
        )
    if rng.random() < 0.5:
        x, dout = (y.reshape(1 if tokens % 2 else 2, -1, y.shape[1]) for y in (x, dout))
    inputs = (x, w / depth**0.5, bias[0])[: _pick(rng, 2, 3)]
    *inputs, dout = (rounded(y, "bf16") for y in (*inputs, dout))
    return Problem(tuple(inputs), entry.options | {"dout": dout}, tuple(inputs))


def _truth(problem):
    """Under nvfp4 this has the sound entry's own draw, so a fault counts even within its noise."""
    x, w, *bias = problem.inputs
    tensors = _matrices(x, w, problem.keywords["dout"])

    def results(pairs):
        found = {name: a.astype(np.float64) @ b.T for name, (a, b) in pairs.items()}
        if bias:
            found["out"] += bias[0]
            found["dbias"] = tensors["dout"].sum(0, np.float64)
        return _shaped(found, x)

    a, b, d = tensors.values()
    casts = _operands(tensors, problem.keywords["recipe"])
    dequantized = results({name: [y.values() for y in pair] for name, pair in casts.items()})
    baseline = {name: rounded(y, "bf16").astype(np.float64) for name, y in dequantized.items()}
    return Truth(results({"out": (a, b), "dx": (d, b.T), "dw": (d.T, a.T)}), dequantized, baseline)


_BASE = Entry("", "linear", linear, problem=_problem, truth=_truth, limits={"grad": "returned"})


def _sound(recipe, name, **keywords):
    return _BASE.sound(f"{recipe}_{name}", {"recipe": recipe}, recipe=recipe, **keywords)


def _faulty(recipe, fault, kinds, **keywords):
    entry = _BASE.faulty(fault, kinds, {"recipe": recipe}, recipe=recipe, **keywords)
    return replace(entry, name=f"linear/{recipe}_{fault}")


ENTRIES = (
    _sound("tensorwise", "hopper", tensor_core=True),
    _sound("tensorwise", "divided", arithmetic="x / d", unfused_bias=True),
    _sound("tensorwise", "reciprocal", arithmetic="x * (1 / d)", dtype="fp32"),
    _sound("rowwise", "hopper", tensor_core=True, unfused_bias=True),
    _sound("blockwise", "hopper", tensor_core=True),
    _sound("mxfp8", "fp32", dtype="fp32"),
    _sound("nvfp4", "bf16", unfused_bias=True),
    _sound("nvfp4", "divided", arithmetic="x / d", rotate_in="fp32", random_bits=8),
    _faulty("rowwise", "x_cast_reused", "cast_reused"),
    _faulty("rowwise", "w_codes_reused", "cast_reused"),
    _faulty("rowwise", "dout_cast_transposed", "cast_reused"),
    _faulty("blockwise", "x_cast_transposed", "cast_reused"),
    _faulty("blockwise", "dout_cast_reused", "cast_reused"),
    _faulty("mxfp8", "w_cast_reused", "cast_reused"),
    _faulty("mxfp8", "x_codes_reused", "cast_reused"),
    _faulty("nvfp4", "x_cast_reused", "cast_reused"),
    _faulty("blockwise", "scales_transposed", "scale_layout", where=("dx",), sides="b"),
    _faulty("mxfp8", "scales_transposed", "scale_layout", where=("dw",)),
    _faulty("nvfp4", "scales_transposed", "scale_layout", where=("dx", "dw"), sides="a"),
    _faulty("mxfp8", "linear_scales_read_as_swizzled", "scale_layout"),
    _faulty("nvfp4", "swizzled_scales_read_as_linear", "scale_layout", sides="b"),
    _faulty("blockwise", "scales_of_previous_group", "scale_layout", sides="a"),
    _faulty("mxfp8", "scales_of_first_group", "scale_layout", where=("dx",), sides="b"),
    _faulty("rowwise", "row_scales_of_first_tile", "scale_layout", where=("dw",), sides="a"),
    _faulty("nvfp4", "global_scale_inverted", "gain", sides="b"),
    _faulty("tensorwise", "global_scale_inverted", "gain", where=("dx", "dw"), sides="a"),
    _faulty("nvfp4", "global_scale_dropped", "gain", where=("dw",), sides="b"),
    _faulty("nvfp4", "x_not_rotated", "rotation"),
    _faulty("rowwise", "token_tail_dropped", "tail"),
    _faulty("blockwise", "bias_dropped", "epilogue"),
)
