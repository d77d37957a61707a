"""Table: lookups, writes, optimizer steps, export and import on a hash table in the daemon."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tensoryard._base import _tensors
from tensoryard._base._infos import ResourceInfo
from tensoryard._base._tensors import Array
from tensoryard._protocol import _framing
from tensoryard._protocol._framing import Op
from tensoryard._resources import _training
from tensoryard._resources._resource import Call, Resource, command, query
from tensoryard._transport._connection import Connection

_FLOAT32 = np.dtype(np.float32)
_COMBINERS = {name: _framing.attrs(combiner=("string", name)) for name in ("sum", "mean")}


class Table(Resource):
    """A hash table from keys to rows of one dtype and shape. `Container.table` opens one.

    Keys come in an array of any shape K, and their rows have shape `K + value_shape`. Lists and
    numbers are converted; an array of another dtype is converted only if that loses nothing.
    Strings may be `str` (stored as UTF-8) or `bytes`, and come back as `bytes`.

    Each call is atomic and must fit the daemon's message limit, except that the `export` and
    `replace` methods transfer any amount in pages.

    With a `combiner`, "sum" or "mean", a call pools the rows of each bag (group) of keys into one
    row. Bags start at `offsets` in a flat list of keys, or else lie along the last axis of K.
    `weights` has a factor for each key, and a mean divides by the sum of the bag's weights.

    Attributes:
        initializer: The Initializer that the table was created with, or None.
        optimizer: The Optimizer that the table was created with, or None.
        sharded: Whether a cluster spreads its rows over the shards. A call is then atomic on each
            shard, but may fail on some shards and be applied on others.
    """

    def __init__(self, connection: Connection, info: ResourceInfo) -> None:
        super().__init__(connection, info.handle)
        self.key_dtype = _tensors.as_dtype(info.spec["key_dtype"])
        self.key_shape: tuple[int, ...] = info.spec["key_shape"]  # () unless keys are vectors.
        self.value_dtype = _tensors.as_dtype(info.spec["value_dtype"])
        self.value_shape: tuple[int, ...] = info.spec["value_shape"]
        self.initializer = _training.from_spec(_training.Initializer, info.spec)
        self.optimizer = _training.from_spec(_training.Optimizer, info.spec)
        self.sharded = "sharded" in info.spec
        self._sharding = (self.key_shape, self.value_shape) if self.sharded else None

    def __repr__(self) -> str:
        keys, values = map(_tensors.dtype_name, (self.key_dtype, self.value_dtype))
        return f"<{self.handle}: {keys} -> {values}{list(self.value_shape)}>"

    def find(
        self,
        keys: Any,
        default: Any = None,
        *,
        combiner: str | None = None,
        offsets: Any = None,
        weights: Any = None,
        timeout: float | None = None,
    ) -> Array:
        """Returns the keys' rows, and creates none.

        An absent key gets `default`: a scalar, one row, or a row for each key. Without a default it
        gets zeros or empty strings; use `contains` to tell which keys are absent. With a
        `combiner`, an absent key counts as zeros.
        """
        if default is combiner is offsets is weights is timeout is None:
            keys = self._keys(keys)
            # Lookups in a sharded table are not merged, or a shard that is down would delay the
            # keys of other shards.
            if keys.size == 1 and not self.key_shape and not self.sharded:
                return self._connection.coalescer(self.handle).find(keys, self._find_plainly)
            return self._find_plainly(keys)
        return self._run(self._find(keys, default, combiner, offsets, weights), timeout)

    def lookup(
        self,
        keys: Any,
        *,
        combiner: str | None = None,
        offsets: Any = None,
        weights: Any = None,
        timeout: float | None = None,
    ) -> Array:
        """Returns the keys' rows, creating missing ones with the table's initializer.

        With `admit_after`, a key gets its row only once it has been looked up that many times.
        """
        return self._run(self._lookup(keys, combiner, offsets, weights), timeout)

    def apply_gradients(
        self,
        keys: Any,
        gradients: Any,
        *,
        learning_rate: float | None = None,
        combiner: str | None = None,
        offsets: Any = None,
        weights: Any = None,
        timeout: float | None = None,
    ) -> None:
        """Sums the gradients of equal keys, and has the optimizer take one step on each row.

        Args:
            gradients: The gradient of `lookup`'s result for these arguments. Rounded to float32.
            learning_rate: Overrides the optimizer's learning rate for this call.

        Raises:
            InvalidArgumentError: A gradient or a result is not finite. No row has changed.
        """
        call = self._apply_gradients(keys, gradients, learning_rate, combiner, offsets, weights)
        self._run(call, timeout)

    def contains(self, keys: Any, *, timeout: float | None = None) -> Array:
        """Returns a bool for each key: whether the table has it."""
        return self._run(self._contains(keys), timeout)

    def insert(self, keys: Any, values: Any, *, timeout: float | None = None) -> None:
        """Stores one row for each key. If a key is repeated, its last row wins."""
        self._run(self._insert(keys, values), timeout)

    def remove(self, keys: Any, *, timeout: float | None = None) -> None:
        """Removes the keys. An absent key is no error."""
        self._run(self._remove(keys), timeout)

    def size(self, *, timeout: float | None = None) -> int:
        op = Op("LookupTableSizeV2", {"table_handle": self.handle})
        return int(self._run(query(op), timeout))

    def __len__(self) -> int:
        return self.size()

    def __contains__(self, key: Any) -> bool:
        found = self.contains(key)
        if found.ndim:
            raise self._invalid("`in` takes one key; contains() takes several")
        return bool(found)

    def export(self, *, timeout: float | None = None) -> tuple[Array, Array]:
        """Returns all keys and rows, in no set order, at any size. See `export_pages`."""
        keys, values = self._export("TableScan", timeout)
        return keys, values

    def export_with_slots(self, *, timeout: float | None = None) -> tuple[Array, Array, Array]:
        """Like `export`, plus the rows' optimizer slots as a float32 matrix, for `replace`."""
        keys, values, slots = self._export("TableScanWithSlots", timeout)
        return keys, values, slots

    def export_pages(self, *, timeout: float | None = None) -> Iterator[tuple[Array, Array]]:
        """Yields keys and rows half a megabyte at a time. `timeout` is for each page.

        Writes continue during the export. A row that exists throughout is yielded exactly once, and
        never half-written. A key that is removed and stored again may appear twice, newer row last.

        Raises:
            AbortedError: An import replaced the rows meanwhile, or the daemon restarted.
        """
        return ((keys, values) for keys, values in self._scan("TableScan", timeout))

    def replace(
        self, keys: Any, values: Any, slots: Any = None, *, timeout: float | None = None
    ) -> None:
        """Replaces all rows, at any size. `slots` are optimizer slots. See `replace_pages`."""
        self._connection.start_over_after_outage(
            lambda: self.replace_pages([(keys, values, slots)], timeout=timeout), timeout
        )

    def replace_pages(
        self, pages: Iterable[tuple[Any, ...]], *, timeout: float | None = None
    ) -> None:
        """Replaces all rows with the contents of `pages`: `(keys, values)` pairs of any size.

        A page may have optimizer slots as a third item. Without them the optimizer starts afresh.
        Readers see the old rows until the end, and then the new ones. If anything fails, including
        iterating over `pages`, the table is unchanged. `timeout` applies to each message.
        """
        layout = _framing.attrs(
            key_dtype=("dtype", self.key_dtype),
            key_shape=("shape", self.key_shape),
            value_dtype=("dtype", self.value_dtype),
            value_shape=("shape", self.value_shape),
        )
        run = self._connection.run
        with self._connection.new_scope(timeout) as scope:
            start = Op("TableDraft", {"table_handle": self.handle}, layout)
            (draft,) = run(start, timeout=timeout, scope=scope)
            for page in pages:
                columns = self._columns(*page)
                for begin, end in _tensors.page_bounds(
                    self._connection.page_bytes, *columns.values()
                ):
                    rows = {name: column[begin:end] for name, column in columns.items()}
                    run(self._keyed("TableDraftAppend", {"draft": draft, **rows}), timeout=timeout)
            run(Op("CommitDraft", {"draft": draft}), timeout=timeout)

    def _scan(self, op: str, timeout: float | None) -> Iterator[list[Array]]:
        inputs: dict[str, Any] = {"table_handle": self.handle}
        done = False
        while not done:
            keys, values, inputs["cursor"], done, *slots = self._connection.run(
                Op(op, inputs), timeout=timeout
            )
            yield [keys, values, *slots]

    def _export(self, op: str, timeout: float | None) -> list[Array]:
        pages = self._connection.start_over_after_outage(
            lambda: list(self._scan(op, timeout)), timeout
        )
        return [np.concatenate(column) for column in zip(*pages, strict=True)]

    def _rows(self, keys: Any, values: Any) -> tuple[Array, Array]:
        key_array = self._keys(keys)
        value_array = self._convert(values, self.value_dtype, "values")
        if key_array.shape == value_array.shape == (0,):  # Two empty lists.
            return key_array, value_array.reshape(0, *self.value_shape)
        return key_array, value_array

    def _columns(self, keys: Any, values: Any, slots: Any = None) -> dict[str, Array]:
        keys, values = self._rows(keys, values)
        batch = keys.shape[: keys.ndim - len(self.key_shape)]
        if keys.shape != batch + self.key_shape or values.shape != batch + self.value_shape:
            raise self._invalid(
                f"keys must have shape K + {list(self.key_shape)} and values K + "
                f"{list(self.value_shape)}, got {list(keys.shape)} and {list(values.shape)}"
            )
        count = math.prod(batch)
        columns = {
            "keys": keys.reshape(count, *self.key_shape),
            "values": values.reshape(count, *self.value_shape),
        }
        if slots is not None:
            slots = self._convert(slots, _FLOAT32, "slots")
            if slots.shape[:-1] != batch or slots.ndim == 0:
                raise self._invalid(
                    f"slots must have a row for each key of {list(batch)}, got {list(slots.shape)}"
                )
            if slots.size:
                columns["slots"] = slots.reshape(count, -1)
        return columns

    def _keyed(self, name: str, inputs: dict[str, Any]) -> Op:
        return Op(name, inputs, sharding=self._sharding)

    def _keys(self, keys: Any) -> Array:
        return self._convert(keys, self.key_dtype, "keys")

    def _floats(self, value: Any, what: str) -> Array:
        if type(value) is np.ndarray and value.dtype == _FLOAT32:
            return value
        if not _tensors.is_plain(value):
            value = _tensors.as_array(value, f"{self.handle}: {what}")
            if value.dtype.kind in "iuf":
                with np.errstate(over="ignore"):  # The daemon refuses non-finite values.
                    value = value.astype(_FLOAT32)
        return self._convert(value, _FLOAT32, what)

    def _bag_inputs(self, offsets: Any, weights: Any) -> dict[str, Array]:
        inputs = {}
        if offsets is not None:
            inputs["offsets"] = self._convert(offsets, np.dtype(np.int64), "offsets")
        if weights is not None:
            inputs["weights"] = self._floats(weights, "weights")
        return inputs

    def _pooled_op(
        self, name: str, keys: Any, combiner: str | None, offsets: Any, weights: Any, **more: Array
    ) -> Op:
        inputs: dict[str, Any] = {"table_handle": self.handle, "keys": self._keys(keys), **more}
        if combiner is None and offsets is None and weights is None:
            return self._keyed(name, inputs)
        if combiner not in ("sum", "mean"):
            raise self._invalid(f'pooling needs a combiner of "sum" or "mean", got {combiner!r}')
        inputs |= self._bag_inputs(offsets, weights)
        return Op(name, inputs, _COMBINERS[combiner], sharding=self._sharding)

    def _lookup(self, keys: Any, combiner: str | None, offsets: Any, weights: Any) -> Call[Array]:
        return query(self._pooled_op("TableLookup", keys, combiner, offsets, weights))

    def _apply_gradients(
        self,
        keys: Any,
        gradients: Any,
        learning_rate: float | None,
        combiner: str | None,
        offsets: Any,
        weights: Any,
    ) -> Call[None]:
        if not isinstance(gradients, np.ndarray) or gradients.dtype != self.value_dtype:
            gradients = self._floats(gradients, "gradients")
        more = {"gradients": gradients}
        if more["gradients"].shape == (0,):  # An empty list.
            more["gradients"] = more["gradients"].reshape(0, *self.value_shape)
        if learning_rate is not None:
            more["learning_rate"] = self._floats(learning_rate, "learning_rate")
        return command(
            self._pooled_op("TableApplyGradients", keys, combiner, offsets, weights, **more)
        )

    def _find(
        self, keys: Any, default: Any, combiner: str | None, offsets: Any, weights: Any
    ) -> Call[Array]:
        if combiner is not None or offsets is not None or weights is not None:
            if default is not None:
                raise self._invalid("a pooled find takes no default; absent keys count as zeros")
            return query(self._pooled_op("TableFindPooled", keys, combiner, offsets, weights))
        inputs: dict[str, Any] = {"table_handle": self.handle, "keys": self._keys(keys)}
        if default is not None:
            inputs["default_value"] = self._convert(default, self.value_dtype, "default")
        return query(self._keyed("LookupTableFindV2", inputs))

    def _find_plainly(self, keys: Array, start: float | None = None) -> Array:
        """Finds keys with no options. If `start` is given, the client's timeout began then."""
        timeout = None if start is None else self._connection.seconds_left(None, start)
        op = self._keyed("LookupTableFindV2", {"table_handle": self.handle, "keys": keys})
        rows: Array = self._connection.run(op, timeout=timeout)[0]
        return rows

    def _contains(self, keys: Any) -> Call[Array]:
        return query(
            self._keyed("TableContains", {"table_handle": self.handle, "keys": self._keys(keys)})
        )

    def _insert(self, keys: Any, values: Any) -> Call[None]:
        keys, values = self._rows(keys, values)
        inputs = {"table_handle": self.handle, "keys": keys, "values": values}
        return command(self._keyed("LookupTableInsertV2", inputs))

    def _remove(self, keys: Any) -> Call[None]:
        inputs: dict[str, Any] = {"table_handle": self.handle, "keys": self._keys(keys)}
        return command(self._keyed("LookupTableRemoveV2", inputs))
