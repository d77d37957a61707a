"""The table lookups that the PyTorch modules make, and conversion between tensors and arrays."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from tensoryard._base import _ragged
from tensoryard._base._tensors import Array
from tensoryard._resources._resource import Call
from tensoryard._resources._table import Table
from tensoryard._transport._connection import Connection

TableId = tuple[str, int]


def id_of(table: Table) -> TableId:
    """Returns what all objects for one table share, whatever its name or its daemon's address."""
    return table.handle.container, table.handle.incarnation


def to_torch(array: Array) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@dataclasses.dataclass(eq=False)
class Request:
    """One lookup in a table. The arrays are copies, since the step uses them later."""

    table: Table
    keys: Array
    creates: bool  # Whether absent keys get rows.
    counts_as_use: bool
    combiner: str | None = None
    offsets: Array | None = None
    weights: Array | None = None

    @property
    def batch(self) -> tuple[int, ...]:
        """The shape of the keys, without that of one key."""
        return self.keys.shape[: self.keys.ndim - len(self.table.key_shape)]

    def read(self) -> Call[Array]:
        pooling = self.combiner, self.offsets, self.weights
        if self.creates and self.table.initializer is not None:
            return self.table._lookup(self.keys, *pooling)
        return self.table._find(self.keys, None, *pooling, self.counts_as_use)

    def asks_the_same(self, other: Request) -> bool:
        ways = {(r.table, r.combiner, r.creates, r.counts_as_use) for r in (self, other)}
        arrays = ((r.keys, r.offsets, r.weights) for r in (self, other))
        return len(ways) == 1 and all(
            a is b or np.array_equal(a, b) for a, b in zip(*arrays, strict=True)
        )

    def flat_keys(self) -> Array:
        return self.keys.reshape(-1, *self.table.key_shape)

    def bag_sizes(self) -> Array:
        if self.offsets is None:
            return np.full(math.prod(self.batch[:-1]), self.batch[-1])
        sizes: Array = np.diff(self.offsets, append=self.batch[0])
        if len(self.batch) != 1 or (sizes < 0).any() or sizes.sum() != self.batch[0]:
            raise self.table._invalid(
                f"offsets must rise from 0 to at most the number of ids, which must be a vector; "
                f"got ids of shape {list(self.batch)} and offsets {self.offsets}"
            )
        return sizes

    def bags(self, weights: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each key's bag index and its factor in that bag, as the daemon computes them."""
        sizes = self.bag_sizes()
        factors = torch.ones(self.batch) if weights is None else torch.as_tensor(weights).float()
        factors = factors.flatten()
        bags = torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes)).to(factors.device)
        if self.combiner == "mean":
            totals = factors.new_zeros(len(sizes)).index_add(0, bags, factors)[bags]
            factors = factors / totals.masked_fill(totals == 0, math.inf)
        return bags, factors

    def unpool(self, gradients: torch.Tensor) -> tuple[Array, torch.Tensor]:
        """Returns the keys as a flat list and a flat gradient for each, undoing any pooling."""
        gradients = gradients.reshape(-1, math.prod(self.table.value_shape))
        if self.combiner is not None:
            bags, factors = self.bags(self.weights)
            gradients = gradients.index_select(0, bags).mul_(factors[:, None])
        return self.flat_keys(), gradients

    def only(self, places: Array) -> Request:
        """Returns this request for the keys at the rising `places` of `flat_keys`."""
        kept = dataclasses.replace(self, keys=self.flat_keys()[places])
        if self.combiner is not None:
            kept.offsets = np.searchsorted(places, _ragged.offsets_of(self.bag_sizes()))
            kept.weights = None if self.weights is None else self.weights.ravel()[places]
        return kept


def run_all(connection: Connection, calls: Sequence[Call[Any]]) -> list[Any]:
    """Runs `calls` in one request, and returns their results."""
    outputs, error = connection.execute([call.op for call in calls], None)
    if error is not None:
        raise error
    return [call.read(each) for call, each in zip(calls, outputs, strict=True)]


def read_all(requests: Sequence[Request]) -> list[Array]:
    return run_all(requests[0].table._connection, [request.read() for request in requests])
