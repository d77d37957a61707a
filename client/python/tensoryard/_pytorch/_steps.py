"""Sends gradients to the tables, as one step on each."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from tensoryard._base import _errors
from tensoryard._pytorch._anchor import Anchor
from tensoryard._pytorch._request import Request, id_of, run_all
from tensoryard._resources._resource import Call


@dataclasses.dataclass
class Part:
    """The gradient of a request's result, and the rate at which it is to be applied."""

    request: Request
    gradients: torch.Tensor  # float32, on the CPU.
    learning_rate: float | None
    rate_factor: float = 1.0


def part_of(anchor: Anchor, learning_rate: float | None, rate_factor: float = 1.0) -> Part | None:
    """Returns the gradients that `anchor` holds, if it holds any."""
    if (held := anchor.held()) is None:
        return None
    table, (keys, gradients) = anchor.table, held
    request = Request(table, keys, creates=True, counts_as_use=True)
    return Part(request, gradients.view(len(keys), *table.value_shape), learning_rate, rate_factor)


def send(parts: Iterable[Part]) -> None:
    """Takes one step on each table. On one daemon, a container's tables step all or none."""
    by_table = collections.defaultdict(list)
    for part in parts:
        by_table[id_of(part.request.table), part.learning_rate, part.rate_factor].append(part)
    requests = collections.defaultdict(list)
    for same in by_table.values():
        table = same[0].request.table
        container = None if table._connection.is_cluster else table.handle.container
        requests[table._connection.address, container].append((table, _call_for(same)))
    if len(by_table) > 1 and (len(requests) > 1 or next(iter(requests))[1] is None):
        _check_finite(each for request in requests.values() for each in request)
    for (_, container), steps in requests.items():
        calls = [call for _, call in steps]
        if container is not None and len(calls) > 1:
            for call in calls:
                call.op = call.op._replace(sharding=None, is_in_transaction=True)
        run_all(steps[0][0]._connection, calls)


def send_held(parts: Iterable[tuple[Anchor, Part]]) -> None:
    """Like `send`, for parts from `part_of`. One rank sends those that all ranks of DDP hold."""
    own, shared = [], collections.defaultdict(list)
    for anchor, part in parts:
        if anchor.is_averaged:
            shared[anchor.replicas.process_group].append(part)
        else:
            own.append(part)
    send(own)
    for group, same in shared.items():
        _send_from_first_rank(same, group)


def _send_from_first_rank(parts: Sequence[Part], group: Any) -> None:
    """The other ranks wait, so that their next lookups see the step, and raise the same error."""
    outcome: list[Exception | None] = [None]
    if torch.distributed.get_rank(group) == 0:
        try:
            send(parts)
        except _errors.Error as error:
            outcome = [error]
    first = torch.distributed.get_global_rank(group, 0)
    torch.distributed.broadcast_object_list(outcome, first, group)
    if outcome[0] is not None:
        raise outcome[0]


def _call_for(parts: Sequence[Part]) -> Call[None]:
    """Returns the step for parts that share a table and a rate."""
    first, request = parts[0], parts[0].request
    keys, gradients = request.keys, first.gradients
    pooling = request.combiner, request.offsets, request.weights
    if len(parts) > 1:
        flat = [part.request.unpool(part.gradients) for part in parts]
        keys = np.concatenate([keys for keys, _ in flat])
        gradients = torch.cat([each for _, each in flat]).view(-1, *request.table.value_shape)
        pooling = None, None, None
    return request.table._apply_gradients(
        keys, gradients.numpy(), first.learning_rate, first.rate_factor, *pooling
    )


def _check_finite(steps: Iterable[tuple[Any, Call[None]]]) -> None:
    """Keeps steps that are not one transaction from applying in part for the commonest cause."""
    for table, call in steps:
        gradients: Any = call.op.inputs["gradients"]
        if not np.isfinite(gradients).all():
            raise table._invalid("gradients must be finite, but some are not")
