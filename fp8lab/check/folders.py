"""Where reports are written, and under which names."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from .serialise import FORMAT

ROOT = Path("fp8lab-report")
_LONGEST = 80
_used: Counter[str] = Counter()


def default() -> Path:
    """A folder of its own for each failing check of this process, named after the pytest test."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
    path, _, name = test.partition("::")
    name = _safe(f"{Path(path).stem}.{name.replace('::', '.')}" if test else "check")
    _used[name] += 1
    return ROOT / (name if _used[name] == 1 else f"{name}-{_used[name]}")


def prepare(folder: Path) -> Path:
    """Make the folder, and remove the images that an earlier report there lists as its own."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        earlier = json.loads((folder / "report.json").read_text(encoding="utf-8"))
        stale = set(earlier["images"]) if earlier["format"] == FORMAT else set()
    except (OSError, ValueError, KeyError, TypeError):
        return folder
    for image in folder.glob("*.png"):
        if image.name in stale:
            image.unlink()
    return folder


def file_names(names: Sequence[str], suffix: str) -> list[str]:
    """Names that stay inside the folder, and differ even where the file system ignores case."""
    seen: Counter[str] = Counter()
    files = []
    for name in map(_safe, names):
        seen[name.lower()] += 1
        files.append(name + (f"~{seen[name.lower()]}" if seen[name.lower()] > 1 else "") + suffix)
    return files


def _safe(name: str) -> str:
    """A name that had to change gets a hash of the original, so that two never meet."""
    safe = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII).strip("._")[:_LONGEST]
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
    return safe if safe == name and safe else f"{safe}-{digest}".lstrip("-")
