"""One implementation in the benchmark, with or without a fault."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial


@dataclass(frozen=True)
class Entry:
    """`impl` is called as `fp8lab.reference.<operation>` is, and both get `options`.

    `unsupported` names the features that it lacks, `triton` says that it takes torch tensors, and
    `twin` is the same implementation without the fault.

    An entry from `operations/` brings three things more. `problem(rng, seed, entry, longer)` gives
    a `problems.Problem`, `truth(problem)` gives an `oracles.Truth`, and `limits` go to `sweep`.
    """

    name: str
    operation: str
    impl: Callable
    kinds: tuple[str, ...] = ()
    options: dict = field(default_factory=dict)
    unsupported: tuple[str, ...] = ()
    triton: bool = False
    twin: Callable | None = None
    problem: Callable | None = None
    truth: Callable | None = None
    limits: dict = field(default_factory=dict)

    def sound(self, name, options=None, **keywords):
        """This entry with `keywords` for its implementation, and with more `options`."""
        return replace(
            self,
            name=f"{self.operation}/sound_{name}",
            impl=partial(self.impl, **keywords),
            options=self.options | (options or {}),
        )

    def faulty(self, fault, kinds, options=None, **keywords):
        """Like `sound`, with `fault=fault` too. `kinds` are its labels, with spaces between."""
        twin = self.sound(fault, options, **keywords)
        return replace(
            twin,
            name=f"{self.operation}/{fault}",
            impl=partial(twin.impl, fault=fault),
            kinds=tuple(kinds.split()),
            twin=twin.impl,
        )
