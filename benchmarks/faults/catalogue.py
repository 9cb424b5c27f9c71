"""The benchmark's implementations: `FAULTS` and `SOUND`.

A fault's `kinds` hold the finding that should come first, and a second one where two names are
equally right. They are model-labelled, from the fault itself and not from any report on it.
Legitimate differences, such as a top-left mask, are among the faults: they too need naming.
"""

from functools import partial
from importlib import import_module
from pkgutil import iter_modules

from . import attention, labels, launch, matmul, operations, quantize
from .entry import Entry

_NUMPY = {
    "attention": attention.attention,
    "scaled_matmul": matmul.scaled_matmul,
    "grouped_matmul": matmul.grouped_matmul,
    "quantize": quantize.quantize,
}
_TRITON_LACKS = {
    "attention": ("backward",),
    "scaled_matmul": ("mx", "swizzled", "bias", "activation", "fp8_out"),
    "grouped_matmul": ("mx", "swizzled", "group_ids"),
}

_TENSOR = {"format": "e4m3", "block": None, "rule": "amax"}
_ROW = _TENSOR | {"block": -1}
_BLOCK = _TENSOR | {"block": 128}
_MX = {"format": "e4m3", "block": 32, "rule": "mx_rceil"}
_CASTS = {
    "amax_too_small_no_clamp": _TENSOR,
    "nan_padding_in_amax": _TENSOR,
    "descales_stored_transposed": _BLOCK,
    "tail_left_out_of_amax": _BLOCK,
    "subnormals_flushed": _TENSOR,
    "ties_away_from_zero": _MX,
    "exponent_from_bf16_amax": _MX | {"rule": "mx_floor"},
    "exponent_rounded_down": _MX,
}
# What a fault's implementation, and so its twin, needs other than the defaults.
_KEYWORDS = {
    "split_not_descaled": {"splits": 2},
    "merge_base_2_lse": {"splits": 2},
    "merge_unweighted": {"splits": 2},
    "key_tail_not_masked": {"tile": 128},
    "dkdv_query_tail_dropped": {"tile": 32},
    "dkdv_key_tail_zero": {"tile": 128},
    "kv_not_descaled": {"scaling": "tensor"},
    "tile_reads_next_sequence": {"scaling": "tensor"},
    "dk_takes_k_descale": {"scaling": "tensor"},
    "fast_accumulation": {"tensor_core": True},
    "bf16_accumulator": {"promote": 32},
}


def _numpy_fault(operation, fault, kinds):
    twin = partial(_NUMPY[operation], **_KEYWORDS.get(fault, {}))
    options = _CASTS.get(fault, _ROW) if operation == "quantize" else {}
    impl = partial(twin, fault=fault)
    return Entry(f"{operation}/{fault}", operation, impl, kinds, options, twin=twin)


def _triton(operation, fault=None, kinds=()):
    sound, name = partial(getattr(launch, operation)), f"{operation}/triton_{fault or 'sound'}"
    impl, twin = (partial(sound, fault=fault), sound) if fault else (sound, None)
    return Entry(name, operation, impl, kinds, {}, _TRITON_LACKS[operation], True, twin)


def _sound(operation, name, options=None, **keywords):
    impl = partial(_NUMPY[operation], **keywords)
    return Entry(f"{operation}/sound_{name}", operation, impl, (), options or {})


def _policy(name, **policy):
    impl = partial(attention.policy_attention, scaling="tensor", **policy)
    return Entry(f"attention/sound_{name}", "attention", impl, (), {}, ("window",))


_OTHERS = [
    entry
    for module in iter_modules(operations.__path__, f"{operations.__name__}.")
    for entry in import_module(module.name).ENTRIES
]

FAULTS = tuple(
    make(operation, fault, tuple(kinds.split()))
    for make, table in ((_numpy_fault, labels.NUMPY), (_triton, labels.TRITON))
    for operation, faults in table.items()
    for fault, kinds in faults.items()
) + tuple(entry for entry in _OTHERS if entry.twin)

SOUND = (
    _sound("attention", "one_split"),
    _sound("attention", "four_splits", splits=4, tile=32),
    _sound("attention", "per_tensor_bf16", scaling="tensor", tile=128, dtype="bf16"),
    _sound("attention", "e5m2_ds", ds_format="e5m2", dtype="bf16"),
    _sound("attention", "dividing_cast", arithmetic="x / d"),
    _sound("attention", "reciprocal_cast", arithmetic="x * (1 / d)", scaling="tensor"),
    _policy("hopper_reversed", accumulator="hopper", order="reversed", exp2=True),
    _policy("rounded_denominator", rounded_denominator=True, forward_p_scale="max", ds_scale="row"),
    _policy("mx_p", forward_p_scale="mx", ds_scale="mx", delta_from="bfloat16"),
    _sound("scaled_matmul", "float32", dtype="fp32"),
    _sound("scaled_matmul", "bf16", promote=32),
    _sound("scaled_matmul", "rounded_to_fp16", promote=1 << 30, dtype="fp16"),
    _sound("scaled_matmul", "hopper", tensor_core=True, dtype="fp32"),
    _sound("grouped_matmul", "bf16"),
    _sound("grouped_matmul", "hopper", tensor_core=True, promote=64, dtype="fp32"),
    _sound("quantize", "tensor", _TENSOR),
    _sound("quantize", "row_e5m2", _ROW | {"format": "e5m2"}),
    _sound("quantize", "dividing", _BLOCK, arithmetic="x / d"),
    _sound("quantize", "reciprocal", _BLOCK, arithmetic="x * (1 / d)"),
    _sound("quantize", "descale_from_scale", _ROW, arithmetic="d = 1 / s"),
    _sound("quantize", "128x128_pow2", _TENSOR | {"block": (128, 128), "rule": "pow2"}),
    _sound("quantize", "mx_rceil", _MX),
    _sound("quantize", "mx_floor", _MX | {"rule": "mx_floor"}),
    *map(_triton, _TRITON_LACKS),
    *(entry for entry in _OTHERS if not entry.twin),
)
