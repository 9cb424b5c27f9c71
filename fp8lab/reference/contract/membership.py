"""The groups that the indices of one axis belong to, such as the experts of each token."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..numerics.arrays import Array
from .limits import NEARLY_ALL


@dataclass(frozen=True, eq=False)
class Membership:
    """Index i of `axis` belongs to the groups `ids[i]`, in which -1 stands for none. `name` says
    what the groups are. Unlike `Segments`, they may overlap and lie in any order."""

    axis: str
    name: str
    ids: Array

    @cached_property
    def table(self) -> Array:
        """(index, group): True where the index belongs to the group."""
        table = np.zeros((len(self.ids), self.ids.max(initial=0) + 2), bool)
        np.put_along_axis(table, self.ids, True, axis=1)  # -1 goes to the spare last column
        return table[:, :-1]

    def blamed(self, failing: Array) -> Array:
        """Marks the groups that a mask of failing indices points to.

        A bad expert spoils tokens that other experts have too. So a group is singled out if it has
        all the failures that are left, or if nearly all of it fails. Otherwise every group that has
        a failure is marked.
        """
        table = self.table
        blamed, left = np.zeros(table.shape[1], bool), failing & table.any(1)
        spoilt = table[failing].sum(0) >= NEARLY_ALL * table.sum(0)
        while left.any():
            counts = table[left].sum(0)
            if counts.max() == left.sum():
                return blamed | (counts == counts.max())
            if not counts[spoilt].any():
                return blamed | (counts > 0)
            worst = np.argmax(counts * spoilt)
            blamed[worst] = True
            left &= ~table[:, worst]
        return blamed
