"""Tell the user how far a long loop has got."""

from __future__ import annotations

import sys
import time

_QUIET_SECONDS = 5.0


class Progress:
    """Silent while the loop is short. After that it writes a line to stderr every few seconds."""

    def __init__(self, task: str, total: int, unit: str) -> None:
        self._task, self._total, self._unit = task, total, unit
        self._done = 0
        self._started = self._shown = time.monotonic()

    def advance(self) -> None:
        self._done += 1
        now = time.monotonic()
        if now - self._shown >= _QUIET_SECONDS and self._done < self._total:
            self._shown = now
            left = (now - self._started) / self._done * (self._total - self._done)
            print(
                f"fp8lab: {self._task}: {self._done:,} of {self._total:,} {self._unit}, "
                f"about {left:,.0f} s to go",
                file=sys.stderr,
                flush=True,
            )
