"""Group the tensors by the result that they came from, so that they are diagnosed together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..reference.contract.suspects import Suspects
from .clues import Sample, sample_of
from .judge import Judge


@dataclass(frozen=True)
class Family:
    """A result with failing tensors. `judges` and `labels`, the user's names, go by the names that
    `suspects` knows. `sample` is from the tensor that is likeliest to show the cause."""

    suspects: Suspects
    labels: Mapping[str, str]
    judges: Mapping[str, Judge]
    sample: Sample

    @property
    def failing(self) -> list[str]:
        return list(self.sample.clue.failing)

    @property
    def effects(self) -> list[str]:
        """The failing tensors that are computed from another failing one."""
        return list(self.suspects.effects(self.failing))

    @property
    def blame(self) -> str | None:
        return self.suspects.blame(self.failing, self.judges.keys() - self.failing)


def families_of(judges: Mapping[str, Judge]) -> Iterator[Family]:
    found: dict[Suspects, dict[str, str]] = {}
    for label, judge in judges.items():
        if judge.expected.suspects and judge.expected.name:
            found.setdefault(judge.expected.suspects, {}).setdefault(judge.expected.name, label)
    for suspects, labels in found.items():
        own = {name: judges[label] for name, label in labels.items()}
        failing = [name for name, judge in own.items() if not judge.ok]
        finite = [name for name in failing if own[name].failing]  # these tell more than NaN does
        if failing and (lead := suspects.lead(finite or failing)):
            yield Family(suspects, labels, own, sample_of(own, lead))
