"""What the table benchmarks ask of a store."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Ids = npt.NDArray[np.int64]
Keys = npt.NDArray[Any]  # Ids, or `bytes` objects.
Rows = npt.NDArray[np.float32]

WIDTH = 64
_SCATTER = 2_654_435_761  # A prime, so that popular rows are no neighbours.


class Layout(NamedTuple):
    """A table of `rows` ids. benchmarks/workload.h makes the same keys and rows."""

    rows: int
    width: int = WIDTH
    has_strings: bool = False

    def keys_for(self, ids: Ids) -> Keys:
        if not self.has_strings:
            return ids
        return np.array([b"user:%011d" % each for each in ids.tolist()], object)

    def rows_for(self, ids: Ids) -> Rows:
        return (ids[:, None] + np.arange(self.width)).astype(np.float32)

    def pages(self) -> list[Ids]:
        """All ids, about 4 MiB of rows at a time."""
        return np.array_split(np.arange(self.rows), max(1, self.rows * self.width >> 20))


class Case(NamedTuple):
    op: str  # "find" or "insert".
    batch: int
    clients: int = 1
    is_zipf: bool = False
    is_journaled: bool = False  # Tells results apart. The race sets tensoryard's durability.

    def draw(self, random: np.random.Generator, rows: int, calls: int) -> Ids:
        """Ids by client, call and key. By Zipf's law, the n-th comes in proportion to 1 / n."""
        shape = self.clients, calls, self.batch
        if not self.is_zipf:
            return random.integers(0, rows, shape)
        ranks = ((rows + 1) ** random.random(shape)).astype(np.int64) - 1
        return ranks * _SCATTER % rows
