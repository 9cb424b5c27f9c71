"""The names that people give to attention's tensors and options."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from ..reference import attention

_TENSORS = ("q", "k", "v", "out", "lse", "bias", "sinks")  # those that may have a gradient
INPUTS = ("q", "k", "v", "dout", "mask", "bias", "sinks", "dlse")
OFFSETS = ("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k")
# The reference's keywords that a dump may hold under their own name.
_NOT_IN_DUMPS = (*INPUTS, *OFFSETS, "fp8_params", "return_amax", "sample_heads", "like")
OPTIONS = tuple(name for name in attention.parameters if name not in _NOT_IN_DUMPS)

# fp8lab's name for each spelling, which is in lower case and has no underscores.
_USUAL = {}
for _name in (*OPTIONS, *attention.aliases):
    for _alias in (_name, *attention.aliases.get(_name, ())):
        _alias = _alias.replace("_", "")
        _USUAL[_alias] = _name
        if _name in _TENSORS:
            _USUAL |= dict.fromkeys((f"d{_alias}", f"grad{_alias}", f"{_alias}grad"), f"d{_name}")
_PARTS = {
    "descale": r"descale_?(.+)|(.+?)_?(?:descale|scale_inv)",
    "scale": r"scale_(.+)|(.+)_scales?",
    "block": r"block_(q|k|v)|(.+)_block",
}


def split(name: str) -> tuple[str, str]:
    """The path of a nested name, and its last part as fp8lab spells it: "dO" is "dout", "q.grad"
    is "dq", and "descale_Q" is "q_descale"."""
    path, _, last = re.sub(r"\.(grad|descale)$", r"_\1", name).rpartition(".")
    return path, _usual(last.lower())


def usual(name: str) -> str:
    return split(name)[1]


def is_input(name: str) -> bool:
    return usual(name) in (*INPUTS, "x", "input", "weight") or is_companion(name)


def is_companion(name: str) -> bool:
    """Whether an entry says how to read others: an option, offsets, or a tensor's scales."""
    return usual(name) in (*OPTIONS, *OFFSETS) or usual(name).endswith(tuple(_PARTS))


def _usual(last: str) -> str:
    plain = re.sub(r"[_ -]", "", re.sub(r"(_fp8|(?<=[a-z])8)$", "", last))
    if plain in _USUAL:
        return _USUAL[plain]
    for part, pattern in _PARTS.items():
        if found := re.fullmatch(pattern, last):
            return f"{_usual(found[1] or found[2])}_{part}"
    return last


def find(names: Collection[str], wanted: str, path: str | None = None) -> str | None:
    """The entry that stands for `wanted`. Of several, the one in `path` or of that name."""
    found = [name for name in names if usual(name) == wanted]
    if path is not None:  # its own, or else one that encloses it
        paths = {name: split(name)[0] for name in found}
        near = [name for name, own in paths.items() if f"{path}.".startswith(own and f"{own}.")]
        longest = max((len(paths[name]) for name in near), default=0)
        found = [name for name in near if len(paths[name]) == longest] or found * (len(found) == 1)
    if wanted in found:
        return wanted
    if len(found) > 1:
        raise ValueError(
            f"{listed(found)} could each be {wanted}: choose one with --name {wanted}={found[0]}"
        )
    return found[0] if found else None


def matched(actual: Collection[str], expected: Collection[str]) -> dict[str, str]:
    """The name in `expected` for each one in `actual` that has exactly one."""
    pairs = {name: name for name in actual if name in expected}
    for key in (split, usual):
        sides: list[dict[object, list[str]]] = [{}, {}]
        for side, names, taken in ((0, actual, set(pairs)), (1, expected, set(pairs.values()))):
            for name in names:
                if name not in taken:
                    sides[side].setdefault(key(name), []).append(name)
        for common in sides[0].keys() & sides[1].keys():
            mine, theirs = sides[0][common], sides[1][common]
            paths = {split(name)[0] for name in (*mine, *theirs)}
            numbered = len(paths) > 1 and all(re.search(r"\d", path) for path in paths)
            if len(mine) == len(theirs) == 1 and not numbered:  # layer 0 is not layer 1
                pairs[mine[0]] = theirs[0]
    return {name: pairs[name] for name in actual if name in pairs}


def listed(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more or "nothing"
