"""Where reports are written, and under which names."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from .. import running
from .serialise import FORMAT

ROOT = Path("fp8lab-report")
_LONGEST = 80
_MARKS = {".png": b"Software\0fp8lab", ".html": b'name="generator" content="fp8lab"'}
_JSON_START = f'{{"format": "{FORMAT}"'
_used: Counter[str] = Counter()


def default(otherwise: str = "check") -> Path:
    """A folder of its own for each failing check of this process, named after the pytest test."""
    test = running.test
    node = test.id if test else os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
    name = _name_of(node) if node else otherwise
    if test:  # another process may be running a test whose name differs by its folder or case
        twins = {other for other in test.rivals() if _name_of(other).lower() == name.lower()}
        name += f"-{_digest(node)}" * (len(twins) > 1) + f"-{test.worker}" * bool(test.worker)
    _used[name] += 1
    root = test.root if test and test.root else ROOT
    return root / (name if _used[name] == 1 else f"{name}-{_used[name]}")


def prepare(folder: Path, names: Iterable[str]) -> Path:
    """Make the folder ready for a report's files, and remove those of an earlier report there."""
    folder.mkdir(parents=True, exist_ok=True)
    own = _listed(folder)
    check_free(folder, set(names) - own)
    for path in folder.iterdir():
        if path.name in own:
            path.unlink()
    return folder


def check_free(folder: Path, names: Iterable[str]) -> None:
    """Refuse to overwrite a file that fp8lab did not write."""
    for path in (folder / name for name in sorted(names)):
        if os.path.lexists(path) and not _is_marked(path):
            raise FileExistsError(
                f"{path} exists and fp8lab did not write it, so it is not overwritten. "
                "Move it, or choose another folder"
            )


def file_names(names: Sequence[str], suffix: str) -> list[str]:
    """Names that stay inside the folder, and differ even where the file system ignores case."""
    seen: Counter[str] = Counter()
    files = []
    for name in map(safe, names):
        seen[name.lower()] += 1
        files.append(name + (f"~{seen[name.lower()]}" if seen[name.lower()] > 1 else "") + suffix)
    return files


def safe(name: str) -> str:
    """A name that had to change gets a hash of the original, so that two never meet."""
    plain = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII).strip("._")[:_LONGEST]
    return plain if plain == name and plain else f"{plain}-{_digest(name)}".lstrip("-")


def _name_of(node: str) -> str:
    path, _, name = node.partition("::")
    return safe(f"{Path(path).stem}.{name.replace('::', '.')}")


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]


def _listed(folder: Path) -> set[str]:
    """An earlier report's text and pictures. Its tensors may be the only copy, so they stay."""
    path = folder / "report.json"
    try:
        text = path.read_text(encoding="utf-8")
        if not text.rstrip().endswith("]}") and _JSON_START.startswith(text[: len(_JSON_START)]):
            # A full disk cut it short. The page and the pictures are known by their marks.
            has_text = bool(text) or _is_marked(folder / "report.html")
            return {path.name, "report.txt"} if has_text else {path.name}
        earlier = json.loads(text)
        if earlier["format"] != FORMAT:
            return set()
        images = {name for name in earlier["images"] if name.endswith(".png")}
        others = {"report.html"} & set(earlier.get("files", ()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return set()
    return {"report.json", "report.txt", *images, *others}


def _is_marked(path: Path) -> bool:
    """An empty file counts too, as nothing in it can be lost."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return not start or (path.suffix in _MARKS and _MARKS[path.suffix] in start)
