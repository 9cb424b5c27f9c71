"""`fp8lab check attention`: judge a dump's results by the reference on its inputs."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .. import reference
from ..check import Report, compare
from ..diff import Finding
from ..reference.ops.attention.cudnn import SUFFIXES
from ..reference.ops.attention.shapes import KEY_SIDE
from . import names, output
from .descales import is_fp8, with_descale
from .dumps import Dump, offsets_of, read_dumps

_FORWARD, _GRADIENTS = ("out", "lse"), ("dq", "dk", "dv", "dbias", "dsinks")
_CUDNN = {f"{kind}_{end}" for kind in ("scale", "descale") for end in SUFFIXES.values()}


def run(options: Namespace) -> int:
    output.drawing(options)
    given = (*names.INPUTS, *(*_FORWARD, "delta") * options.backward)
    (dump,) = read_dumps(options, [options.dump], given)
    held = [
        name
        for name, x in dump.entries.items()
        if x is not None and (name in dump.chosen or names.usual(name) in given)
    ]
    roles = (*names.INPUTS, *_FORWARD, *_GRADIENTS, *["delta"] * options.backward)
    found = {role: name for role in roles if (name := names.find(held, role))}
    if "mask" in found and "bias" not in found and _is_additive(dump.entries[found["mask"]]):
        found["bias"] = found.pop("mask")
    _check_complete(found, dump, held, options.backward)
    _check_no_rivals(found, held, given, options)
    settings, used = _settings(options, dump, names.split(found["q"])[0])
    judge = partial(_judged, dump, found, held, used, options.backward)
    if "layout" in settings or len(dump.entries[found["q"]].shape) != 4:
        report, notes = judge(settings)
    else:
        report, notes = _in_either_layout(judge, settings)
    return output.finish(report, notes, options, options.dump[:1])


def _in_either_layout(
    judge: Callable[[dict[str, Any]], tuple[Report, list[str]]], settings: dict[str, Any]
) -> tuple[Report, list[str]]:
    """A dump that does not fit fp8lab's layout may be in torch's, with the heads first."""
    refusal = None
    try:
        report, notes = judge(settings)
        if not report.findings:
            return report, notes
    except ValueError as error:
        refusal = error
    try:
        other, other_notes = judge(settings | {"layout": "bhsd"})
    except ValueError:
        other = None
    if other is not None and other.ok:
        cause = "the tensors are (batch, head, seq, dim), as torch has them: pass --layout bhsd"
        finding = Finding(
            "layout", tuple(other.tensors), {}, "everywhere", cause, fix="--layout bhsd"
        )
        return replace(other, verdict="convention", findings=(finding,), notes=()), other_notes
    if refusal and other is not None:
        raise ValueError(f"{refusal}. The shapes do fit --layout bhsd") from None
    if refusal:
        raise refusal
    return report, notes


def _judged(
    dump: Dump,
    found: dict[str, str],
    held: list[str],
    used: set[str],
    backward: bool,
    settings: dict[str, Any],
) -> tuple[Report, list[str]]:
    """The report, and notes on how the dump was read. `found` has the entry for each role."""
    tensors, notes = {}, []
    for role, name in found.items():
        offsets = settings.get("cu_seqlens_k" if role in KEY_SIDE else "cu_seqlens_q")
        layout = settings.get("layout") or ("bshd" if offsets is None else "thd")
        if role == "mask":
            tensors[role] = _as_boolean(dump.entries[name])
        elif "fp8_params" in settings:
            tensors[role] = dump.tensor(name)
        else:
            tensors[role], taken = with_descale(dump, name, layout, offsets)
            if is_fp8(tensors[role]):
                notes.append(f"{name} has no {role}_descale, so 1 was taken")
            used.update(taken)
        used.add(name)

    judged = _GRADIENTS if backward else (*_FORWARD, *_GRADIENTS)
    actual = {role: tensors.pop(role) for role in judged if role in tensors}
    if backward:
        expected = reference.attention_backward(**{"out": None, **tensors}, **settings)
    else:
        expected = reference.attention(**tensors, **settings)
    report = compare(actual, expected)
    if rest := [name for name in held if name not in used]:
        notes.append(f"not used: {names.listed(rest)}")
    if not report.ok:
        shown = {"recipe": "generic", "causal": False} | settings
        words = (
            f"{name}={x!r}" for name, x in shown.items() if not isinstance(x, np.ndarray | dict)
        )
        notes.append(f"judged with {', '.join(words)}; each argument has a flag, as in --causal")
    return report, notes


def _is_additive(mask: Any) -> bool:
    """torch adds a mask of floats to the scores. One of zeros and ones is meant otherwise."""
    if not isinstance(mask, np.ndarray) or mask.dtype.kind in "iub":
        return False
    return not (mask.any() and np.isin(mask, (0, 1)).all())


def _as_boolean(mask: Any) -> Any:
    """C and CUDA code holds a mask in zeros and ones. Anything else the reference refuses."""
    return mask != 0 if isinstance(mask, np.ndarray) and np.isin(mask, (0, 1)).all() else mask


def _check_no_rivals(
    found: dict[str, str], held: list[str], given: Collection[str], options: Namespace
) -> None:
    """Of two names for one result, the one left unjudged may be the kernel's."""
    named_by_user = {text.rpartition("=")[0] for text in options.name}
    for role, name in found.items():
        rivals = [other for other in held if names.split(other) == names.split(name)]
        if role not in given and name not in named_by_user and len(rivals) > 1:
            raise ValueError(
                f"{names.listed(rivals)} could each be {role}: choose with --only {rivals[-1]}"
            )


def _check_complete(found: dict[str, str], dump: Dump, held: list[str], backward: bool) -> None:
    wanted = ["q", "k", "v", *["dout"] * (backward or not found.keys().isdisjoint(_GRADIENTS))]
    wanted += [name[1:] for name in ("dbias", "dsinks") if name in found]
    missing = [role for role in (*wanted, *["lse"] * backward) if role not in found]
    results = _GRADIENTS if backward else (*_FORWARD, *_GRADIENTS)
    if found.keys().isdisjoint(results):
        missing.append(f"a result to judge ({', '.join(results)})")
    if missing:
        raise ValueError(
            f"{dump.path} lacks {', '.join(missing)}. It holds {names.listed(held)}. "
            "Say which is which with --name NEW=OLD, as in --name out=result"
        )


def _settings(options: Namespace, dump: Dump, path: str) -> tuple[dict[str, Any], set[str]]:
    """The reference's options, from the command or else the dump, and the entries that gave any."""
    settings, used = {}, set()
    for key in (*names.OPTIONS, *names.OFFSETS):
        value = getattr(options, key, None)
        if value is None:
            value = dump.value(key, path)
        used |= {name for name in dump.entries if names.usual(name) == key}
        if isinstance(value, np.ndarray) and key not in ("alibi_slopes", "dropout_mask"):
            value = value.item() if value.size == 1 else value.tolist()
        if value is not None and key in names.OPTIONS:
            settings[key] = value
    for side in "qk":
        if (offsets := offsets_of(options, [dump], side, path)) is not None:
            settings[f"cu_seqlens_{side}"] = offsets
    if not settings.get("dropout_p") and options.dropout_seed is None:
        settings.pop("dropout_seed", None)  # a dump holds its seed even when nothing is dropped
    if settings.get("recipe") == "cudnn":
        params = {
            name: last for name in dump.entries if (last := name.rpartition(".")[2]) in _CUDNN
        }
        if params:
            settings["fp8_params"] = {last: dump.entries[name] for name, last in params.items()}
            used |= params.keys()
    return settings, used
