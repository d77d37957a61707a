"""Splits ops on sharded tables among the shards, and joins the shards' outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensoryard._base import _buffers, _errors
from tensoryard._base._tensors import Array
from tensoryard._protocol import _hash_slots
from tensoryard._protocol._framing import Op, Reply
from tensoryard.v1 import ops_pb2

_Split = ops_pb2.ArgDef


class SplitRule(NamedTuple):
    """How one op is split, as the daemon declares it in ListOps."""

    keys: str  # The name of the input that has the keys.
    others: dict[str, int]  # The ArgDef.Split of each other input that may be divided.
    pooled_by: str


def rules_of(ops: ops_pb2.ListOpsResponse) -> dict[str, SplitRule]:
    """Returns the rules by op name, for the ops that can be split."""
    rules = {}
    for op in ops.ops:
        splits: dict[str, int] = {each.name: each.split for each in op.inputs if each.split}
        keys = [name for name, split in splits.items() if split == _Split.KEYS]
        # A later daemon may have further rules.
        if keys and set(splits.values()) <= set(_Split.Split.values()):
            del splits[keys[0]]
            rules[op.name] = SplitRule(keys[0], splits, op.pooled_by)
    return rules


class KeyedOp(NamedTuple):
    """An op on a sharded table, with its keys assigned to shards.

    A pooled op (one with a combiner) is not split: each shard that owns any of its keys gets the
    whole op and pools its own keys, and the results are summed.
    """

    op: Op
    batch: tuple[int, ...]
    columns: dict[str, Array]  # The per-key inputs, with the batch flattened to one axis.
    places: list[Array]  # For each shard, the indices of its keys in `columns`.
    is_pooled: bool

    @staticmethod
    def of(op: Op, rule: SplitRule, shard_of_hash_slot: Array, shard_count: int) -> KeyedOp | None:
        """Assigns the keys to shards. Returns None for a wrong shape or a non-finite gradient.

        Such an op must go unsplit to one daemon, which refuses it before any shard has changed.
        """
        assert op.sharding is not None
        key_shape, value_shape = op.sharding
        inputs: Any = op.inputs
        keys = inputs[rule.keys]
        batch = keys.shape[: max(keys.ndim - len(key_shape), 0)]
        if keys.shape != batch + key_shape:
            return None
        count = math.prod(batch)
        is_pooled = any(name == rule.pooled_by for name, _ in op.attrs)
        columns = {rule.keys: keys.reshape(count, *key_shape)}
        for name, split in () if is_pooled else rule.others.items():
            entries = inputs.get(name)
            if entries is None or (
                split == _Split.ROWS_OR_ONE and entries.shape in ((), value_shape)
            ):
                continue
            entry = entries.shape[len(batch) :] if split == _Split.ENTRIES else value_shape
            if entries.shape != batch + entry or (
                split == _Split.FINITE_ROWS and not np.isfinite(entries).all()
            ):
                return None
            columns[name] = entries.reshape(count, *entry)
        shards = shard_of_hash_slot.take(
            _hash_slots.of_keys(keys.reshape(count, math.prod(key_shape)))
        )
        places = [np.flatnonzero(shards == shard) for shard in range(shard_count)]
        return KeyedOp(op, batch, columns, places, is_pooled)

    def part(self, shard: int) -> Op:
        """Returns the op to send to `shard`."""
        if self.is_pooled:
            return self.op
        places = self.places[shard]
        columns = self.columns
        if len(places) < math.prod(self.batch):
            columns = {name: column.take(places, 0) for name, column in columns.items()}
        return self.op._replace(inputs={**self.op.inputs, **columns})

    def join(self, shards: Sequence[int], parts: Sequence[Array]) -> Array:
        """Combines `parts`, the outputs of `shards`, into the output of the unsplit op."""
        first = parts[0]
        if self.is_pooled:
            total = first.copy()  # Table asks for the parts in float32.
            for part in parts[1:]:
                total += part
            return total
        whole = _buffers.empty((math.prod(self.batch), *first.shape[1:]), first.dtype)
        for shard, part in zip(shards, parts, strict=True):
            whole[self.places[shard]] = part
        return whole.reshape(self.batch + first.shape[1:])


def join_replies(ops: Sequence[KeyedOp], shards: Sequence[int], replies: Sequence[Reply]) -> Reply:
    """Merges the shards' replies into one, which ends at the first op that failed on any shard."""
    shortest = min(replies, key=lambda reply: len(reply.outputs))
    if shortest.error is None and len(shortest.outputs) != len(ops):
        raise _errors.InternalError("a shard has left out some outputs")
    outputs = [
        [ops[op].join(shards, [reply.outputs[op][0] for reply in replies])] if given else []
        for op, given in enumerate(shortest.outputs)
    ]
    return Reply(outputs, shortest.error)
