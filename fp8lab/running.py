"""What the pytest plugin, the simulator and a check tell each other. It imports none of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Test:
    """Its reports go into `root`, if that is set. `rivals` gives the ids of all the tests that may
    write there too, and `worker` tells apart processes that run the same test. Each failing check
    adds its exception, its summary and its folder to `failures`. Its pictures are drawn only if
    this test `may_draw`."""

    id: str
    root: Path | None
    save_tensors: bool
    rivals: Callable[[], list[str]]
    worker: str = ""
    may_draw: bool = True
    failures: list[tuple[BaseException, str, Path | None]] = field(default_factory=list)


test: Test | None = None
# The `TensorCore` of each simulate() block that is open, in any thread.
simulated_models: list[Any] = []
