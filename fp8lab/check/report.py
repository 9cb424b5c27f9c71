"""The result of a comparison, and what can be done with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from ..diff import Outcome
from ..vis import text
from . import folders
from .serialise import to_json

_SEQUENCE_IMAGES = 30


@dataclass(frozen=True, eq=False, repr=False)
class Report(Outcome):
    """A verdict with its `findings`, likeliest cause first, and each tensor's own result."""

    not_checked: tuple[str, ...] = ()

    @classmethod
    def of(cls, outcome: Outcome, not_checked: Sequence[str]) -> Report:
        return cls(**vars(outcome), not_checked=tuple(not_checked))

    def check(self, out_dir: str | PathLike[str] | None = None) -> None:
        """Return if `ok`. Otherwise write the images and raise AssertionError with the report.

        `out_dir` defaults to a folder in `fp8lab-report/`, named after the running pytest test.
        """
        __tracebackhide__ = True
        if self.ok:
            return
        lines = self._lines()
        if self.findings:
            folder = folders.default() if out_dir is None else Path(out_dir)
            try:
                self.save(folder)
                lines.append(("images", str(folder)))
            except Exception as error:  # the verdict matters more than its pictures
                lines.append(("images", f"not written to {folder}: {error!r}"))
        raise AssertionError("\n" + text.plain(lines))

    def save(
        self, dir: str | PathLike[str], *, max_sequences: int | None = _SEQUENCE_IMAGES
    ) -> list[Path]:
        """Write report.txt, report.json and the images, and return their paths.

        Each failing tensor gets one image, and each of its failing sequences one more, up to
        `max_sequences` in all (None for no limit). Images of an earlier report in `dir` go.
        """
        from ..vis.images import images

        if max_sequences is not None and (not isinstance(max_sequences, int) or max_sequences < 0):
            raise ValueError(f"max_sequences must be 0 or more, or None, got {max_sequences!r}")
        folder = folders.prepare(Path(dir))
        pictures, left_out = images(self, max_sequences)
        names = folders.file_names([picture.name for picture in pictures], ".png")
        lines = self._lines()
        if left_out:
            lines.append(("note", f"{left_out} more sequence images need max_sequences=None"))
        written = {
            "report.txt": text.plain(lines) + "\n",
            "report.json": to_json(self, self.not_checked, names),
        }
        for name, content in written.items():
            (folder / name).write_text(content, encoding="utf-8")
        for name, picture in zip(names, pictures, strict=True):
            (folder / name).write_bytes(picture.png())
        return [folder / name for name in (*written, *names)]

    def to_json(self) -> str:
        return to_json(self, self.not_checked, [])

    def __bool__(self) -> bool:
        """So that `assert compare(...)` cannot pass by mistake."""
        return self.ok

    def __repr__(self) -> str:
        return text.plain(self._lines())

    def __rich__(self) -> Any:
        return text.styled(self._lines())

    def _repr_html_(self) -> str:
        from ..vis.images import images

        pictures, _ = images(self, max_sequences=0)
        return text.html(self._lines(), [picture.png() for picture in pictures])

    def _lines(self) -> list[text.Line]:
        return text.lines(self, self.not_checked)
