"""Turn each tensor's causes into findings, the likeliest first."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ..reference.contract import limits
from ..reference.contract.common_values import likely_sources
from ..reference.contract.expected import Expected
from .gains import gain_text
from .outcome import Finding
from .patterns import Cause
from .places import joined_indices, locate
from .slices import slices_of

# The kinds that show in a tensor alone, with no catalogue of faults, the likeliest first.
PATTERN_KINDS = (
    "tail",
    "misplaced",
    "saturation",
    "underflow",
    "rounding_mode",
    "nonfinite",
    "unwritten",
    "gain",
    "unexplained",
)


def findings_of(
    causes: Mapping[str, Sequence[Cause]],
    expected: Mapping[str, Expected],
    consequences: Collection[str],
    alone: bool,
) -> tuple[Finding, ...]:
    """`alone` says that no known fault has been named, from which these might follow. The
    tensors in `consequences` are computed from one that fails, so their findings come last."""
    merged: list[tuple[Finding, list[str]]] = []
    pairs = [(name, cause) for name, found in causes.items() for cause in found]
    pairs.sort(key=lambda pair: (pair[0] in consequences, PATTERN_KINDS.index(pair[1].kind)))
    for name, cause in pairs:
        place = locate(cause.mask, expected[name])
        new = Finding(cause.kind, (name,), *place, cause.text, cause.factor, cause.params)
        twin = next((i for i, (old, _) in enumerate(merged) if _alike(old, new)), None)
        if twin is None:
            merged.append((new, _sources(cause, expected[name])))
        else:
            merged[twin] = _joined(merged[twin][0], new), merged[twin][1]
    alone &= all(finding.kind == "gain" for finding, _ in merged)
    findings = []
    for finding, sources in merged:
        if finding.factor is not None:
            text = gain_text(finding.factor, alone, sources)
            finding = replace(finding, cause=text, params={"sources": tuple(sources)})
        findings.append(finding)
    return tuple(findings)


def merged_matches(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """One finding for a known fault that several calls share, as the matmuls of a list may."""
    merged: dict[str, Finding] = {}
    for new in findings:
        old = merged.get(new.cause)
        if old and old.place != new.place:
            old = replace(old, place=f"{old.place}; {new.place}")
        merged[new.cause] = _joined(old, new) if old else new
    return tuple(merged.values())


def _sources(cause: Cause, expected: Expected) -> list[str]:
    """What a gain may come from, in each of the first slices that have it."""
    if cause.factor is None:
        return []
    if not (expected.catalogue and expected.name):
        return likely_sources(cause.factor, {})
    places = [piece.place for piece in slices_of(expected) if cause.mask[piece.index].any()][:4]
    each = [
        likely_sources(cause.factor, expected.catalogue.factors(expected.name, p)) for p in places
    ]
    return [words for words in (each or [[]])[0] if all(words in others for others in each)]


def _joined(old: Finding, new: Finding) -> Finding:
    """One finding for tensors that have the same thing wrong."""
    where = joined_indices(old.where, new.where)
    factor = old.factor
    if factor is not None and new.factor is not None:
        factor += (new.factor - factor) / (len(old.tensors) + 1)
    return replace(old, tensors=old.tensors + new.tensors, where=where, factor=factor)


def _alike(a: Finding, b: Finding) -> bool:
    if (a.kind, a.place) != (b.kind, b.place) or b.tensors[0] in a.tensors:
        return False
    if a.factor is not None and b.factor is not None:
        return abs(a.factor - b.factor) <= limits.SAME_GAIN * abs(a.factor)
    return a.cause == b.cause or a.kind == "unexplained"
