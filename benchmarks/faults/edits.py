"""Faults as edits to the text of `triton_kernels`. None makes an access leave its tensor."""

import functools
import linecache
import sys
from pathlib import Path
from types import ModuleType

# For each fault, a piece of one line and what replaces it.
EDITS = {
    "head_modulo": ("kv_head = head // (heads // kv_heads)", "kv_head = head % kv_heads"),
    "diagonal_hidden": ("(ahead <= right)", "(ahead < right)"),
    "top_left_mask": ("own = rows + keys - queries", "own = rows"),
    "key_tail_not_masked": ("seen = seen & inside[None, :]", "pass"),
    "key_tail_dropped": ("range(tl.cdiv(keys, TILE))", "range(keys // TILE)"),
    "output_not_rescaled": ("acc = acc * rescale[:, None]", "pass"),
    "p_scale_not_undone": ("(v_descale / p_scale)", "v_descale"),
    "log2e_missing": ("softmax_scale * 1.4426950408889634", "softmax_scale"),
    "lse_in_base_2": ("(top + tl.log2(total)) * 0.6931471805599453", "top + tl.log2(total)"),
    "keys_of_first_sequence": ("(k_start + columns) * kv_heads", "columns * kv_heads"),
    "k_tail_dropped": ("for block in range(blocks)", "for block in range(K // DEPTH)"),
    "a_descale_not_advanced": ("ADescale + rows * blocks + block", "ADescale + rows * blocks"),
    "a_descales_transposed": ("ADescale + rows * blocks + block", "ADescale + block * M + rows"),
    "b_bitcast_to_e5m2": ("tl.dot(a, b)", "tl.dot(a, b.to(tl.float8e5, bitcast=True))"),
    "weights_of_first_group": ("b_rows = group * N + columns", "b_rows = columns"),
    "last_row_unwritten": (
        "offsets < tl.load(Counts + group)",
        "offsets < tl.load(Counts + group) - 1",
    ),
}


def source(fault):
    """The kernels' text with `fault`, or as it is for None."""
    text = Path(__file__).with_name("triton_kernels.py").read_text()
    if fault is None:
        return text
    old, new = EDITS[fault]
    if text.count(old) != 1:
        raise ValueError(f"{old!r} must occur once in the kernels, got {text.count(old)} times")
    return text.replace(old, new)


@functools.cache
def kernels(fault):
    """A module that holds the kernels with `fault`."""
    name = f"{__package__}.triton_kernels_{fault or 'sound'}"
    text, path = source(fault), f"{name}.py"
    # Triton reads a kernel's text through linecache, which keeps an entry that has no time.
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = path
    exec(compile(text, path, "exec"), vars(module))
    return module
