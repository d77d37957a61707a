"""ReplayBuffer: keeps recent items, and samples them by priority."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import ItemsView, Iterator, Mapping
from typing import Any

import numpy as np

from tensoryard._base import _bridge, _errors, _tensors
from tensoryard._base._infos import ResourceInfo
from tensoryard._base._tensors import Array
from tensoryard._protocol import _framing
from tensoryard._protocol._framing import Op
from tensoryard._resources._resource import Call, Resource, command
from tensoryard._transport._connection import Connection

_INT64: _tensors.DType = np.dtype(np.int64)
_FLOAT64: _tensors.DType = np.dtype(np.float64)
_AT_ONCE = _framing.attrs(wait=("bool", False))


@dataclasses.dataclass(frozen=True, eq=False)
class ReplayBatch:
    """Sampled items. `batch[name]` is one component of all, along its first axis.

    Attributes:
        components: All components by name.
        keys: The items' keys, for `update_priorities`.
        probabilities: The chance that one draw had of giving each item.
        buffer_size: How many items the sample was drawn from, as importance weights need.
    """

    components: dict[str, Array]
    keys: Array
    probabilities: Array
    buffer_size: int

    def __getitem__(self, name: str) -> Array:
        return self.components[name]

    def __contains__(self, name: object) -> bool:
        return name in self.components

    def __len__(self) -> int:
        return len(self.keys)

    def items(self) -> ItemsView[str, Array]:
        return self.components.items()


@functools.lru_cache(maxsize=64)
def _sample_attrs(count: int) -> _framing.Attrs:
    return _framing.attrs(count=("int", count))


class ReplayBuffer(Resource):
    """The last `capacity` items that were added. `Container.replay_buffer` opens one.

    An item has a fixed set of named components, a key that the buffer gives it, and a priority.
    `add` and `sample` may wait, and have no deadline unless they are given a `timeout`. When that
    runs out, they change nothing and raise DeadlineExceededError, which says what they waited for.

    Attributes:
        names: The components' names.
        dtypes: The components' dtypes, in the order of `names`.
    """

    def __init__(self, connection: Connection, info: ResourceInfo) -> None:
        super().__init__(connection, info.handle)
        self.names: tuple[str, ...] = info.spec["names"]
        self.dtypes = tuple(map(_tensors.as_dtype, info.spec["dtypes"]))
        self._is_paced: bool = info.spec["samples_per_insert"] > 0
        self._unclaimed: dict[int, list[list[Any]]] = {}  # Outputs of samples, by their size.

    def __repr__(self) -> str:
        typed = (
            f"{name}: {_tensors.dtype_name(dtype)}"
            for name, dtype in zip(self.names, self.dtypes, strict=True)
        )
        return f"<{self.handle}: {', '.join(typed)}>"

    def add(
        self, values: Mapping[str, Any], priorities: Any = None, *, timeout: float | None = None
    ) -> Array:
        """Adds a batch of items, and returns their keys. The oldest items make way at capacity.

        Args:
            values: Every component by name. The first axis of each runs over the items. The first
                batch fixes the shapes of an item's components.
            priorities: One for each item, or one for all. By default the highest so far, or 1.
        """
        return self._run(self._add(values, priorities), timeout)

    def sample(self, count: int, *, timeout: float | None = None) -> ReplayBatch:
        """Draws `count` items with replacement, each in proportion to priority ** exponent."""
        call = self._sample(count)
        if not self._is_paced or not _bridge.is_active():
            return self._run(call, timeout)
        # What a cancelled call drew has counted toward the rate, so the next call gets it.
        if unclaimed := self._unclaimed.get(count):
            return call.read(unclaimed.pop())

        def keep(_: Op, outputs: list[Any]) -> None:
            self._unclaimed.setdefault(count, []).append(outputs)

        call.op = call.op._replace(recall=_framing.Recall(_AT_ONCE, keep))
        return self._run(call, timeout)

    def update_priorities(
        self, keys: Any, priorities: Any, *, timeout: float | None = None
    ) -> None:
        """Sets the priorities of the items that are still there. A repeated key gets its last.

        Raises:
            InvalidArgumentError: A priority is negative or not finite. Nothing was changed.
        """
        self._run(self._update_priorities(keys, priorities), timeout)

    def scan(
        self, *, timeout: float | None = None
    ) -> Iterator[tuple[Array, Array, dict[str, Array]]]:
        """Yields the items in pages, oldest first: their keys, priorities and components."""
        inputs: dict[str, Any] = {"buffer": self.handle, "start": np.array(0, _INT64)}
        while True:
            keys, priorities, values, _ = self._connection.run(
                Op("ReplayBufferScan", inputs), timeout=timeout
            )
            if not len(keys):
                return
            inputs["start"] = np.array(keys[-1] + 1)
            yield keys, priorities, dict(zip(self.names, values, strict=True))

    def size(self, *, timeout: float | None = None) -> int:
        """Returns the number of items."""
        return self.describe(timeout=timeout).size

    def __len__(self) -> int:
        return self.size()

    def _add(self, values: Mapping[str, Any], priorities: Any) -> Call[Array]:
        if not isinstance(values, Mapping) or values.keys() != set(self.names):
            got = list(values) if isinstance(values, Mapping) else type(values).__name__
            raise self._invalid(f"values must be a dict of all of {list(self.names)}, got {got}")
        arrays = [
            self._convert(values[name], dtype, name)
            for name, dtype in zip(self.names, self.dtypes, strict=True)
        ]
        inputs: dict[str, Any] = {"buffer": self.handle, "values": arrays}
        if priorities is not None:
            inputs["priorities"] = self._priorities(priorities)
        count = len(arrays[0]) if arrays[0].ndim else 0
        op = Op("ReplayBufferAdd", inputs, waits=True)
        return Call(op, lambda outputs: np.arange(count, dtype=_INT64) + outputs[0])

    def _sample(self, count: int) -> Call[ReplayBatch]:
        def read(outputs: list[Any]) -> ReplayBatch:
            keys, probabilities, values, size = outputs
            return ReplayBatch(
                dict(zip(self.names, values, strict=True)), keys, probabilities, int(size)
            )

        return Call(
            Op("ReplayBufferSample", {"buffer": self.handle}, _sample_attrs(count), waits=True),
            read,
        )

    def _update_priorities(self, keys: Any, priorities: Any) -> Call[None]:
        inputs: dict[str, Any] = {
            "buffer": self.handle,
            "keys": self._convert(keys, _INT64, "keys"),
            "priorities": self._priorities(priorities),
        }
        return command(Op("ReplayBufferUpdatePriorities", inputs))

    def _priorities(self, priorities: Any) -> Array:
        try:
            array = _tensors.as_array(priorities, "priorities")
        except _errors.InvalidArgumentError as error:
            raise self._invalid(str(error)) from None
        # Rounding a huge integer is harmless here.
        return self._convert(
            array.astype(_FLOAT64) if array.dtype.kind in "iu" else array, _FLOAT64, "priorities"
        )
