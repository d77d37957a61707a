"""Turns a module's arguments into requests, and the requests' rows into the module's result."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensoryard._base._tensors import Array
from tensoryard._pytorch._request import Request
from tensoryard._resources._table import Table


@dataclasses.dataclass
class Lookup:
    """What one call of a module reads.

    Attributes:
        requests: Only the first one's rows are trained.
        device: That of the ids, if they are a tensor.
        finish: Makes the result from a tensor of rows for each request.
    """

    requests: list[Request]
    device: torch.device | None
    finish: Callable[..., torch.Tensor]


def _is_nested(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_nested


def _unnest(nested: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a nested tensor's values without gaps, and its offsets with the last one."""
    if nested.layout == torch.jagged and nested.lengths() is None:
        values, offsets = nested.values(), nested.offsets()
        if offsets[0] == 0 and offsets[-1] == len(values):
            return values, offsets
    parts = nested.unbind()
    lengths = torch.tensor([0, *map(len, parts)], device=nested.device)
    return torch.cat(parts), lengths.cumsum(0)


def _request(table: Table, ids: Any, is_training: bool) -> Request:
    return Request(table, table._keys(ids).copy(), creates=is_training, counts_as_use=is_training)


def _device_of(ids: Any) -> torch.device | None:
    return ids.device if isinstance(ids, torch.Tensor) else None


def _unpadded(request: Request, padding: Array | None) -> Array | None:
    """Returns the places of the keys that are not padding, or None if none is."""
    if padding is None:
        return None
    differs = request.flat_keys() != padding
    places = np.flatnonzero(differs.any(axis=1) if differs.ndim > 1 else differs)
    return places if len(places) < len(differs) else None


def of_rows(table: Table, ids: Any, padding: Array | None, is_training: bool) -> Lookup:
    """Returns the lookup of a row for each id. Ragged ids give a jagged tensor."""
    device, bounds = _device_of(ids), None
    if _is_nested(ids):
        ids, bounds = _unnest(ids)
    elif not isinstance(ids, torch.Tensor):
        ids, offsets, _ = table._unragged(ids, None)
        bounds = None if offsets is None else torch.from_numpy(np.append(offsets, len(ids)))
    whole = _request(table, ids, is_training)
    requests = [whole]
    places = _unpadded(whole, padding)
    if places is not None and padding is not None:
        requests = [whole.only(places), dataclasses.replace(whole, keys=padding, creates=False)]

    def finish(rows: torch.Tensor, padding_row: torch.Tensor | None = None) -> torch.Tensor:
        if padding_row is not None:
            padded = padding_row.expand(math.prod(whole.batch), *table.value_shape)
            rows = padded.index_copy(0, torch.as_tensor(places, device=rows.device), rows)
            rows = rows.reshape(whole.batch + table.value_shape)
        if bounds is None:
            return rows
        return torch.nested.nested_tensor_from_jagged(rows, bounds.to(rows.device))

    return Lookup(requests, device, finish)


def _with_offsets(
    table: Table, ids: Any, offsets: Any, weights: Any, has_last_offset: bool
) -> tuple[Any, Any, Any]:
    """Returns a bag's ids, offsets and weights in the form that the daemon takes."""
    if _is_nested(ids):
        if offsets is not None:
            raise table._invalid("nested ids have their own offsets, so they take no others")
        ids, bounds = _unnest(ids)
        if _is_nested(weights):
            weights, weight_bounds = _unnest(weights)
            if not torch.equal(bounds, weight_bounds):
                raise table._invalid("each list of weights must be as long as its list of ids")
        return ids, bounds[:-1], weights
    if offsets is None:
        return (
            (ids, None, weights) if isinstance(ids, torch.Tensor) else table._unragged(ids, weights)
        )
    if not has_last_offset:
        return ids, offsets, weights
    if len(offsets) == 0 or offsets[-1] != len(ids):
        raise table._invalid(
            f"with include_last_offset, the offsets must end with {len(ids)}, the number of ids"
        )
    return ids, offsets[:-1], weights


def of_bags(
    table: Table,
    arguments: tuple[Any, Any, Any],
    mode: str,
    padding: Array | None,
    has_last_offset: bool,
    is_training: bool,
) -> Lookup:
    """Returns the lookup of a row for each bag. `arguments` are ids, offsets and weights."""
    ids, offsets, weights = _with_offsets(table, *arguments, has_last_offset)
    request = _request(table, ids, is_training)
    if offsets is None and len(request.batch) < 2:
        raise table._invalid("a bag needs offsets, or ids with two axes, got only one")
    inputs = {name: array.copy() for name, array in table._bag_inputs(offsets, weights).items()}
    request.combiner, request.offsets, request.weights = (
        mode,
        inputs.get("offsets"),
        inputs.get("weights"),
    )
    if request.weights is not None and request.weights.shape != request.batch:
        raise table._invalid(
            f"there must be a weight for each id of {list(request.batch)}, "
            f"got {list(request.weights.shape)}"
        )
    bag_shape = request.batch[:-1] if request.offsets is None else request.offsets.shape
    shape = bag_shape + table.value_shape
    places = _unpadded(request, padding)
    if places is not None:
        request = request.only(places)
    device = _device_of(arguments[0])
    if not (
        isinstance(weights, torch.Tensor) and weights.requires_grad and torch.is_grad_enabled()
    ):
        return Lookup(
            [request], device, lambda rows: rows if rows.shape == shape else rows.reshape(shape)
        )

    # The weights need a gradient of their own, so pool here.
    def pool(rows: torch.Tensor) -> torch.Tensor:
        kept = weights if places is None else weights.flatten()[torch.from_numpy(places)]
        bags, factors = request.bags(kept)
        width = math.prod(table.value_shape)
        scaled = rows.reshape(len(bags), width) * factors[:, None]
        sums = scaled.new_zeros(math.prod(bag_shape), width).index_add(0, bags, scaled)
        return sums.reshape(shape).to(rows.dtype)

    unpooled = dataclasses.replace(request, combiner=None, offsets=None, weights=None)
    return Lookup([unpooled], device, pool)
