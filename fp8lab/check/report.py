"""The result of a comparison, and what can be done with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from .. import running
from ..diff import Actual, Outcome
from ..vis import page, text
from . import folders
from .judged import Judged
from .serialise import to_json
from .writing import MAX_SEQUENCES, MAX_TENSORS, check_drawing, write_report

_NOTEBOOK_TENSORS = 3
_LARGE, _SEQUENCES_IF_LARGE = 1 << 22, 8


@dataclass(frozen=True, eq=False, repr=False)
class Report(Judged):
    """A verdict with its `findings`, likeliest cause first, and each tensor's own result.

    `logic` is "same" or "different" if the two sides were compared with rounding switched off, and
    otherwise "not run". Where it is the same, `roundings` lists the kernel's lines that round, the
    costliest first.
    """

    @classmethod
    def of(
        cls,
        outcome: Outcome,
        not_checked: Sequence[str],
        stored: Mapping[str, Actual] | None = None,
    ) -> Report:
        return cls(**vars(outcome), not_checked=tuple(not_checked), _stored=stored or {})

    def check(
        self,
        out_dir: str | PathLike[str] | None = None,
        *,
        max_sequences: int | Literal["auto"] | None = "auto",
        max_tensors: int | None = MAX_TENSORS,
        tile: int | None = None,
        msg: str | Callable[[str], str] | None = None,
    ) -> None:
        """Return if `ok`. Otherwise write the images and raise AssertionError with the report.

        `out_dir` defaults to a folder in `fp8lab-report/`, named after the running pytest test.
        The rest is as in `save`; "auto" is its default, or fewer where a tensor is large. `msg` is
        put before the report, or if it is a function, makes the message from it.
        """
        __tracebackhide__ = True
        if max_sequences == "auto":  # judging it has taken seconds, and the test is waiting
            large = any(result.error.size > _LARGE for result in self.tensors.values())
            max_sequences = _SEQUENCES_IF_LARGE if large else MAX_SEQUENCES
        check_drawing(max_sequences, max_tensors, tile)
        if not (msg is None or isinstance(msg, str) or callable(msg)):
            raise TypeError(f"msg must be a string or a function of one, got {msg!r}")
        if self.ok:
            return
        lines, test, written = self._lines(), running.test, None
        if self.findings:
            folder = folders.default() if out_dir is None else Path(out_dir).expanduser()
            try:
                tensors = bool(test and test.save_tensors)
                draw = test is None or test.may_draw or out_dir is not None
                limits = max_sequences, max_tensors, tile
                lines += write_report(self, folder, *limits, tensors, draw)[1]
                written = folder.absolute()
            except Exception as error:  # the verdict matters more than its pictures
                lines.append(("images", f"not written to {folder}: {error!r}"))
        summary = text.summary(self)
        words = f"{summary}\n{text.plain(lines)}"
        failure = AssertionError(
            msg(words) if callable(msg) else f"{msg}: {words}" if msg else words
        )
        if test:
            test.failures.append((failure, summary, written))
        raise failure

    def save(
        self,
        dir: str | PathLike[str],
        *,
        max_sequences: int | None = MAX_SEQUENCES,
        max_tensors: int | None = MAX_TENSORS,
        tile: int | None = None,
        tensors: bool = False,
    ) -> list[Path]:
        """Write report.txt, report.json, report.html and the images, and return their paths.

        The worst `max_tensors` failing tensors get two images each, and their worst failing
        sequences one each, up to `max_sequences` in all; None is no limit. `tile` is the size of
        the kernel's tiles, whose edges are drawn. With `tensors`, the failing ones are saved for
        `fp8lab diff`. An earlier report in `dir` is replaced, and no other file.
        """
        return write_report(
            self, Path(dir).expanduser(), max_sequences, max_tensors, tile, tensors
        )[0]

    def to_json(self) -> str:
        return to_json(self, [])

    def __bool__(self) -> bool:
        """So that `assert compare(...)` cannot pass by mistake."""
        return self.ok

    def __repr__(self) -> str:
        return text.plain(self._lines())

    def __rich__(self) -> Any:
        return text.styled(self._lines())

    def _repr_html_(self) -> str:
        """The worst tensor's two images, and the first of the next ones."""
        lines, pictures = self._words(), self._overview()
        if failed := text.failed_results(self):
            from ..vis.images import albums

            found, _ = albums(self, 0, _NOTEBOOK_TENSORS)
            pictures += found[0].pictures + [album.whole for album in found[1:]]
            if len(failed) > len(found):
                lines.append(("note", f"save() draws {len(failed) - len(found)} more tensors"))
        lines = [line for line in lines if line[0] != "rounding"]  # the chart has them
        return page.fragment(text.plain(lines), pictures, self.roundings)

    def _lines(self) -> list[text.Line]:
        return self._words() + text.map_lines(self)
