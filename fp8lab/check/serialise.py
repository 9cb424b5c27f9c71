"""A report as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ..diff import TensorResult
from ..reference.contract.sites import RoundingSite
from .judged import Judged

FORMAT = "fp8lab-report"
VERSION = 1  # later versions add keys; none changes its meaning
_OF_FINDINGS = ("kind", "tensors", "where", "place", "cause", "factor", "message", "fix", "ties")


def to_json(outcome: Judged, images: Sequence[str], files: Sequence[str] = ()) -> str:
    findings = [{key: getattr(x, key) for key in _OF_FINDINGS} for x in outcome.findings]
    document = {
        "format": FORMAT,
        "version": VERSION,
        "verdict": outcome.verdict,
        "ok": outcome.ok,
        "findings": findings,
        "tensors": {name: _tensor(result, outcome.ok) for name, result in outcome.tensors.items()},
        "not_checked": list(outcome.not_checked),
        "logic": outcome.logic,
        "roundings": [_site(site) for site in outcome.roundings],
        "notes": outcome.notes,
        **outcome._more_json(),
        "images": list(images),
        "files": list(files),
    }
    return json.dumps(document, allow_nan=False)


def _tensor(result: TensorResult, passed: bool) -> dict[str, Any]:
    """Finding a sensitivity takes time, which a failing check does not spend."""
    return {
        "ok": result.ok,
        "shape": result.expected.shape,
        "axes": result.expected.axes,
        "failing": int(result.failing.sum()),
        "affected": int(result.affected.sum()),
        "worst": _finite(result.worst),
        "worst_index": result.worst_index,
        "unit": result.unit,
        "limit": result.limit,
        "zeros_pass": result.zeros_pass,
        "sensitivity": result.sensitivity if passed else None,
        "channel_sensitivity": result.channel_sensitivity if passed else None,
    }


def _site(site: RoundingSite) -> dict[str, Any]:
    return asdict(site) | {"share": {name: _finite(x) for name, x in site.share.items()}}


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None
