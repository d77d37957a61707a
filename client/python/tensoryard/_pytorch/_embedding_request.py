"""The table lookups that the PyTorch modules make, and conversion between tensors and arrays."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from tensoryard._base._tensors import Array
from tensoryard._resources._resource import Call
from tensoryard._resources._table import Table


def to_torch(array: Array) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


@dataclasses.dataclass(eq=False)
class Request:
    """One feature's lookup in a table. The arrays are copies, since the update uses them later."""

    table: Table
    keys: Array
    device: torch.device | None
    combiner: str | None = None
    offsets: Array | None = None
    weights: Array | None = None

    def read(self, creates: bool) -> Call[Array]:
        pooling = self.combiner, self.offsets, self.weights
        if creates and self.table.initializer is not None:
            return self.table._lookup(self.keys, *pooling)
        return self.table._find(self.keys, None, *pooling)

    def asks_the_same(self, other: Request) -> bool:
        arrays = ((r.keys, r.offsets, r.weights) for r in (self, other))
        return (self.table, self.combiner) == (other.table, other.combiner) and all(
            a is b or np.array_equal(a, b) for a, b in zip(*arrays, strict=True)
        )

    def unpool(self, gradients: Array) -> tuple[Array, Array]:
        """Returns the keys as a flat list and a gradient for each, undoing any pooling."""
        keys = self.keys.reshape(-1, *self.table.key_shape)
        gradients = gradients.reshape(-1, math.prod(self.table.value_shape))
        if self.combiner is not None:
            bags, factors = self.bags(self.weights)
            gradients = gradients[bags.numpy()] * factors.numpy()[:, None]
        return keys, gradients.reshape(-1, *self.table.value_shape)

    def bags(self, weights: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each key's bag index and its factor in that bag, as the daemon computes them."""
        batch = self.keys.shape[: self.keys.ndim - len(self.table.key_shape)]
        if self.offsets is None:
            sizes = np.full(math.prod(batch[:-1]), batch[-1])
        else:
            sizes = np.diff(self.offsets, append=batch[0])
        factors = torch.ones(batch) if weights is None else torch.as_tensor(weights).float()
        factors = factors.flatten()
        bags = torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes)).to(factors.device)
        if self.combiner == "mean":
            totals = factors.new_zeros(len(sizes)).index_add(0, bags, factors)[bags]
            factors = factors / totals.masked_fill(totals == 0, math.inf)
        return bags, factors


def run_all(table: Table, calls: Sequence[Call[Any]]) -> list[Any]:
    """Runs `calls` in one request on the connection of `table`, and returns their results."""
    outputs, error = table._connection.execute([call.op for call in calls], None)
    if error is not None:
        raise error
    return [call.read(each) for call, each in zip(calls, outputs, strict=True)]


def read_all(requests: Sequence[Request], creates: bool) -> list[Array]:
    return run_all(requests[0].table, [request.read(creates) for request in requests])
