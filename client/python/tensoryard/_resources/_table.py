"""Table: lookups, writes, optimizer steps, export and import on a hash table in the daemon."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tensoryard._base import _errors, _frames, _ragged, _tensors
from tensoryard._base._infos import ResourceInfo
from tensoryard._base._tensors import Array, DType
from tensoryard._base._values import Handle
from tensoryard._protocol import _framing
from tensoryard._protocol._framing import Op
from tensoryard._resources import _training
from tensoryard._resources._resource import Call, Resource, command, query
from tensoryard._transport._coalescer import may_coalesce
from tensoryard._transport._connection import Connection

_FLOAT32, _INT64 = np.dtype(np.float32), np.dtype(np.int64)
_COMBINERS = {name: _framing.attrs(combiner=("string", name)) for name in ("sum", "mean")}
_KEEPS_FLOAT32 = _framing.attrs(keeps_float32=("bool", True))
_NO_USE = _framing.attrs(counts_as_use=("bool", False))


class Table(Resource):
    """A hash table from keys to rows of one dtype and shape. `Container.table` opens one.

    Keys come in an array of any shape K, and their rows have shape `K + value_shape`. Lists and
    numbers are converted; an array of another dtype is converted only if that loses nothing.
    Strings may be `str` (stored as UTF-8) or `bytes`, and come back as `bytes`. An int64 table
    takes a uint64 hash as the key that has its bits.

    Keys and values may also be columns, data frames or Arrow tables. A frame's columns lie side by
    side in a row. The table keeps their names and order from the first frame or file, and matches
    later ones by name. A null becomes NaN in float values, and is an error elsewhere.

    Each call is atomic and must fit the daemon's message limit, except that the `export` and
    `replace` methods transfer any amount in pages.

    With a `combiner`, "sum" or "mean", a call pools the rows of each bag (group) of keys into one
    row. Bags start at `offsets` in a flat list of keys, or else lie along the last axis of K, or
    are the lists of a ragged list. `weights` has a factor for each key, and a mean divides by the
    sum of the bag's weights.

    Attributes:
        initializer: The Initializer that the table was created with, or None.
        optimizer: The table's Optimizer, or None, as of this object's opening or last `alter`.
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
        counts_as_use: bool = True,
        timeout: float | None = None,
    ) -> Array:
        """Returns the keys' rows, and creates none.

        An absent key gets `default`: a scalar, one row, or a row for each key. Without a default it
        gets zeros or empty strings; use `contains` to tell which keys are absent. With a
        `combiner`, an absent key counts as zeros.

        Args:
            counts_as_use: If False, the read does not delay a row's eviction or expiry.
        """
        if default is combiner is offsets is weights is timeout is None and counts_as_use:
            keys = self._keys(keys)
            # Lookups in a sharded table are not merged, or a shard that is down would delay the
            # keys of other shards.
            if keys.size == 1 and may_coalesce() and not self.key_shape and not self.sharded:
                return self._connection.coalescer(self.handle).find(keys, self._find_plainly)
            return self._find_plainly(keys)
        return self._run(
            self._find(keys, default, combiner, offsets, weights, counts_as_use), timeout
        )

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
        rate_factor: float = 1.0,
        combiner: str | None = None,
        offsets: Any = None,
        weights: Any = None,
        timeout: float | None = None,
    ) -> None:
        """Sums the gradients of equal keys, and has the optimizer take one step on each row.

        Args:
            gradients: The gradient of `lookup`'s result for these arguments. Rounded to float32.
            learning_rate: Overrides the optimizer's learning rate for this call.
            rate_factor: Multiplies the learning rate for this call, as a schedule does.

        Raises:
            InvalidArgumentError: A gradient or a result is not finite. No row has changed.
        """
        call = self._apply_gradients(
            keys, gradients, learning_rate, rate_factor, combiner, offsets, weights
        )
        self._run(call, timeout)

    def contains(self, keys: Any, *, timeout: float | None = None) -> Array:
        """Returns a bool for each key: whether the table has it."""
        return self._run(self._contains(keys), timeout)

    def prefetch(self, keys: Any, *, timeout: float | None = None) -> None:
        """Has a table with `memory_bytes` start to bring these rows into memory, for a later call.

        It does not wait for the disk, and does nothing to any other table.
        """
        inputs: dict[str, Any] = {"table_handle": self.handle, "keys": self._keys(keys)}
        self._run(command(self._keyed("TablePrefetch", inputs)), timeout)

    def top_k(
        self, queries: Any, k: int, metric: str = "dot", *, timeout: float | None = None
    ) -> tuple[Array, Array]:
        """Returns the keys and the scores of each query's `k` best rows, from the best on.

        Queries of shape `Q + value_shape` give results of shape `Q + [k]`, with a lower `k` if the
        table has fewer rows. The search is exact. Of equal scores, the lower key comes first.

        Args:
            metric: "dot" or "cosine", where higher is better, or "l2", the Euclidean distance.
        """
        return self._run(self._top_k(queries, k, metric), timeout)

    def insert(
        self,
        keys: Any,
        values: Any = None,
        *,
        key_column: str | None = None,
        value_columns: Sequence[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Stores one row for each key. If a key is repeated, its last row wins.

        Args:
            keys: The keys or, without `values`, a data frame or Arrow table with keys and values.
            key_column: That frame's column of keys, if it is not named "key".
            value_columns: The columns that make a row, in order. By default, all the others.
        """
        self._run(self._insert(*self._split(keys, values, key_column, value_columns)), timeout)

    def remove(self, keys: Any, *, timeout: float | None = None) -> None:
        """Removes the keys. An absent key is no error."""
        self._run(self._remove(keys), timeout)

    def alter(
        self,
        *,
        learning_rate: float | None = None,
        max_rows: int | None = None,
        max_bytes: int | None = None,
        eviction: str | None = None,
        time_to_live: float | None = None,
        expiry: str | None = None,
        admit_after: int | None = None,
        memory_bytes: int | None = None,
        columns: Sequence[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Changes the settings that are given, durably, while the table is in use.

        They are those of `Container.table`, and the optimizer's learning rate. 0 removes a cap or
        a time to live. A lower cap evicts rows. `columns` names the columns of a table that has no
        such names, and an empty list forgets them.
        """
        given = _training.table_attrs(
            learning_rate=learning_rate,
            max_rows=max_rows,
            max_bytes=max_bytes,
            eviction=eviction,
            time_to_live=time_to_live,
            expiry=expiry,
            admit_after=admit_after,
            memory_bytes=memory_bytes,
            columns=columns,
        )
        attrs = _framing.attrs(
            **{name: typed for name, typed in given.items() if typed[1] is not None}
        )
        self._run(command(Op("TableAlter", {"table_handle": self.handle}, attrs)), timeout)
        self.optimizer = _training.from_spec(
            _training.Optimizer, self.describe(timeout=timeout).spec
        )

    def rename(self, name: str, *, timeout: float | None = None) -> None:
        """Gives the table another name in its container. Objects that have it open follow it.

        Raises:
            AlreadyExistsError: Another table has that name.
        """
        op = Op(
            "TableRename", {"table_handle": self.handle}, _framing.attrs(new_name=("string", name))
        )
        (self.handle,) = self._connection.run(op, timeout=timeout)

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
        return keys, values, _training.Slots.of(slots, _training.slot_kind(self.optimizer))

    def export_pages(self, *, timeout: float | None = None) -> Iterator[tuple[Array, Array]]:
        """Yields keys and rows half a megabyte at a time. `timeout` is for each page.

        Writes continue during the export. A row that exists throughout is yielded exactly once, and
        never half-written. A key that is removed and stored again may appear twice, newer row last.

        Raises:
            AbortedError: An import replaced the rows meanwhile, or the daemon restarted.
        """
        return ((keys, values) for keys, values in self._scan("TableScan", timeout))

    def replace(
        self,
        keys: Any,
        values: Any = None,
        slots: Any = None,
        *,
        key_column: str | None = None,
        value_columns: Sequence[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Replaces all rows, at any size. It takes rows as `insert` does.

        `slots` are optimizer slots. See `replace_pages`.
        """
        keys, values = self._split(keys, values, key_column, value_columns)
        self._connection.start_over_after_outage(
            lambda: self.replace_pages([(keys, values, slots)], timeout=timeout), timeout
        )

    def replace_pages(
        self, pages: Iterable[tuple[Any, ...]], *, timeout: float | None = None
    ) -> None:
        """Replaces all rows with the contents of `pages`: `(keys, values)` pairs of any size.

        A page may have optimizer slots as a third item. Without them the optimizer starts afresh.
        Slots that `export_with_slots` gave for another kind of optimizer are refused.
        Readers see the old rows until the end, and then the new ones. If anything fails, including
        iterating over `pages`, the rows are unchanged. `timeout` applies to each message.
        """
        with self._connection.new_scope(timeout) as scope:
            draft = self._fill_draft(scope, pages, timeout)
            self._connection.run(Op("CommitDraft", {"draft": draft}), timeout=timeout)

    def _fill_draft(
        self, scope: int, pages: Iterable[tuple[Any, ...]], timeout: float | None
    ) -> Handle:
        layout = _framing.attrs(
            key_dtype=("dtype", self.key_dtype),
            key_shape=("shape", self.key_shape),
            value_dtype=("dtype", self.value_dtype),
            value_shape=("shape", self.value_shape),
        )
        run = self._connection.run
        converted = itertools.starmap(self._columns, pages)
        # The first page may name the table's columns, which would abort an open draft.
        first = list(itertools.islice(converted, 1))
        start = Op("TableDraft", {"table_handle": self.handle}, layout)
        draft: Handle = run(start, timeout=timeout, scope=scope)[0]
        for columns in itertools.chain(first, converted):
            for begin, end in _tensors.page_bounds(self._connection.page_bytes, *columns.values()):
                rows = {name: column[begin:end] for name, column in columns.items()}
                run(self._keyed("TableDraftAppend", {"draft": draft, **rows}), timeout=timeout)
        return draft

    def _usage(self, keys: Array) -> Array:
        """Returns how the keys' rows have been used, for a page of `_fill_draft`."""
        # Each key's answer can be several times its size, so a page of a scan takes several calls.
        pages = np.array_split(keys, len(keys) * 32 // self._connection.page_bytes + 1)
        ops = (
            self._keyed("TableUsage", {"table_handle": self.handle, "keys": page}) for page in pages
        )
        return np.concatenate([self._run(query(op), None) for op in ops])

    def _digest(self) -> int:
        """Returns a 64-bit hash of the rows, but for those that the initializer would make."""

        def add_pages() -> int:
            inputs: dict[str, Any] = {"table_handle": self.handle}
            total, done = 0, False
            while not done:
                digest, inputs["cursor"], done = self._connection.run(
                    Op("TableDigest", inputs), timeout=None
                )
                total += int(digest)
            return total % 2**64

        return self._connection.start_over_after_outage(add_pages, None)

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

    def _split(
        self, keys: Any, values: Any, key_column: str | None, value_columns: Sequence[str] | None
    ) -> tuple[Any, Any]:
        """Returns the keys and the values that `insert` and `replace` were given."""
        if values is not None and key_column is value_columns is None:
            return keys, values
        if values is not None or not _frames.is_frame(keys):
            raise self._invalid("pass keys and values, or one data frame or Arrow table")
        what = f"{self.handle}: the frame"
        keys, columns = _frames.split_off_keys(keys, key_column, value_columns, what)
        return keys, self._side_by_side(
            columns, self.value_dtype, is_ordered=value_columns is not None
        )

    def _in_row_order(self, labels: list[Any], is_ordered: bool, may_name: bool) -> list[Any]:
        """Returns a frame's column labels in the table's order, which the first frame sets.

        `is_ordered` says that the caller has chosen this order, and not just the frame.
        """
        names = tuple(map(str, labels))
        spec = self.describe().spec
        if "columns" not in spec and not may_name:
            return labels
        if "columns" not in spec and spec["type"] == "mutable":
            try:
                self.alter(columns=names)
                return labels
            except _errors.AlreadyExistsError:  # Another client has just named them.
                spec = self.describe().spec
        stored = tuple(spec.get("columns", ()))
        is_same_set = sorted(stored) == sorted(names)
        if stored == names or (not is_same_set and (is_ordered or not _frames.has_names(labels))):
            return labels
        if is_same_set and not is_ordered:
            by_name = dict(zip(names, labels, strict=True))
            return [by_name[name] for name in stored]
        if not stored:
            raise self._invalid(
                f"a {spec['type']} table keeps no names of columns; give their order with "
                "value_columns, or pass an array"
            )
        raise self._invalid(
            f"its rows have the columns {list(stored)[:20]}, got {list(names)[:20]}; pass those, "
            "or an array to go by place, or forget their names with alter(columns=[])"
        )

    def _side_by_side(
        self, columns: dict[Any, Any], dtype: DType, is_ordered: bool = False, may_name: bool = True
    ) -> Array:
        """Returns the rows that a frame's `columns` make."""
        converted = {
            name: _frames.convert_column(column, dtype, f"{self.handle}: column {name!r}")
            for name, column in columns.items()
        }
        arrays = list(converted.values())
        widths = [math.prod(array.shape[1:]) for array in arrays]
        if arrays and not len(arrays[0]):
            return np.empty((0, *self.value_shape), dtype)
        is_reshaped = (
            len(arrays) == 1 and arrays[0].ndim > 2 and arrays[0].shape[1:] != self.value_shape
        )
        if not arrays or sum(widths) != math.prod(self.value_shape) or is_reshaped:
            raise self._invalid(
                f"the columns {list(columns)[:20]} make no rows of shape {list(self.value_shape)}"
            )
        if len(arrays) > 1:
            arrays = [
                converted[name] for name in self._in_row_order(list(columns), is_ordered, may_name)
            ]
        rows = np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)
        return rows.reshape(len(rows), *self.value_shape)

    def _by_name(self, rows: Any, dtype: DType, may_name: bool = True) -> Any:
        """Puts a frame, one of its rows or a list of those into the table's order of columns."""
        if _frames.is_frame(rows):
            columns = _frames.columns_of(rows, None, f"{self.handle}: the frame")
            return self._side_by_side(columns, dtype, may_name=may_name)
        width = math.prod(self.value_shape)
        is_list = isinstance(rows, (list, tuple)) and len(rows) > 0
        if not _frames.is_named_row(rows[0] if is_list else rows, width):
            return rows
        order = functools.cache(lambda labels: self._in_row_order(list(labels), False, may_name))
        ordered = [
            row.loc[order(tuple(row.index))] if _frames.is_named_row(row, width) else row
            for row in (rows if is_list else [rows])
        ]
        return ordered if is_list else ordered[0]

    def _rows(self, keys: Any, values: Any) -> tuple[Array, Array]:
        key_array = self._keys(keys)
        if _frames.is_frame(values):
            if key_array.shape[1:] == (1,) and _frames.is_frame(keys) and not self.key_shape:
                key_array = key_array[:, 0]
            # Checked here, so that a frame which cannot be stored names no columns.
            if key_array.size != len(values) * math.prod(self.key_shape):
                raise self._invalid(
                    f"the frame has {len(values)} rows, but the keys have shape "
                    f"{list(key_array.shape)}"
                )
        if type(values) is not np.ndarray:
            values = self._by_name(values, self.value_dtype)
            if _frames.is_column(values):
                values = _frames.convert_column(values, self.value_dtype, f"{self.handle}: values")
        value_array = self._convert(values, self.value_dtype, "values")
        if key_array.shape == value_array.shape == (0,):  # Two empty lists.
            return key_array, value_array.reshape(0, *self.value_shape)
        return key_array, value_array

    def _columns(
        self, keys: Any, values: Any, slots: Any = None, usage: Array | None = None
    ) -> dict[str, Array]:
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
        if usage is not None:
            columns["usage"] = usage
        if slots is not None:
            own = _training.slot_kind(self.optimizer)
            if isinstance(slots, _training.Slots) and slots.size and slots.kind not in (own, None):
                raise self._invalid(
                    f"it has {own}, but the slots are those of {slots.kind}; leave them out"
                )
            slots = self._convert(slots, _FLOAT32, "slots")
            if slots.shape[:-1] != batch or slots.ndim == 0:
                raise self._invalid(
                    f"slots must have a row for each key of {list(batch)}, got {list(slots.shape)}"
                )
            if slots.size:
                columns["slots"] = slots.reshape(count, -1)
        return columns

    def _keyed(self, name: str, inputs: dict[str, Any], attrs: _framing.Attrs = ()) -> Op:
        return Op(name, inputs, attrs, sharding=self._sharding)

    def _keys(self, keys: Any) -> Array:
        if type(keys) is np.ndarray and keys.dtype is _INT64 is self.key_dtype:
            return keys
        try:
            return _tensors.as_keys(keys, self.key_dtype, "keys")
        except _errors.InvalidArgumentError as error:
            nulls = (
                _frames.count_nulls(keys)
                if _frames.is_column(keys) and not _frames.is_frame(keys)
                else 0
            )
            raise self._invalid(f"keys has {nulls} nulls" if nulls else str(error)) from None

    def _floats(self, value: Any, what: str, dtype: DType = _FLOAT32) -> Array:
        if type(value) is np.ndarray and value.dtype == dtype:
            return value
        if not _tensors.is_plain(value):
            value = _tensors.as_array(value, f"{self.handle}: {what}")
            if value.dtype.kind in "iuf":
                with np.errstate(over="ignore"):  # The daemon refuses non-finite values.
                    value = value.astype(dtype)
        return self._convert(value, dtype, what)

    def _bag_inputs(self, offsets: Any, weights: Any) -> dict[str, Array]:
        inputs = {}
        if offsets is not None:
            inputs["offsets"] = self._convert(offsets, np.dtype(np.int64), "offsets")
        if weights is not None:
            inputs["weights"] = self._floats(weights, "weights")
        return inputs

    def _unragged(self, keys: Any, weights: Any) -> tuple[Any, Array | None, Any]:
        """Returns keys, offsets and weights. The offsets are None unless the keys are ragged."""
        ragged = _ragged.flatten(keys, f"{self.handle}: keys")
        if ragged is None:
            return keys, None, weights
        keys, lengths = ragged
        if weights is not None and (flat := _ragged.flatten(weights, f"{self.handle}: weights")):
            weights, weight_counts = flat
            if not np.array_equal(weight_counts, lengths):
                raise self._invalid("each list of weights must be as long as its list of keys")
        return (
            self._keys(keys).reshape(int(lengths.sum()), *self.key_shape),
            _ragged.offsets_of(lengths),
            weights,
        )

    def _pooled_op(
        self, name: str, keys: Any, combiner: str | None, offsets: Any, weights: Any, **more: Array
    ) -> Op:
        if combiner is not None and offsets is None:
            keys, offsets, weights = self._unragged(keys, weights)
        inputs: dict[str, Any] = {"table_handle": self.handle, "keys": self._keys(keys), **more}
        if combiner is None and offsets is None and weights is None:
            return self._keyed(name, inputs)
        if combiner not in ("sum", "mean"):
            raise self._invalid(f'pooling needs a combiner of "sum" or "mean", got {combiner!r}')
        return self._keyed(name, inputs | self._bag_inputs(offsets, weights), _COMBINERS[combiner])

    def _read(self, op: Op) -> Call[Array]:
        """Returns the call for a lookup or a find, which may pool."""
        is_pooled = any(name == "combiner" for name, _ in op.attrs)
        if not self.sharded or not is_pooled or self.value_dtype == _FLOAT32:
            return query(op)
        # Only the whole sum is rounded to 16 bits. A shard's part could overflow where it does not.
        op = op._replace(attrs=op.attrs + _KEEPS_FLOAT32)
        return Call(op, lambda outputs: outputs[0].astype(self.value_dtype))

    def _lookup(self, keys: Any, combiner: str | None, offsets: Any, weights: Any) -> Call[Array]:
        return self._read(self._pooled_op("TableLookup", keys, combiner, offsets, weights))

    def _apply_gradients(
        self,
        keys: Any,
        gradients: Any,
        learning_rate: float | None,
        rate_factor: float,
        combiner: str | None,
        offsets: Any,
        weights: Any,
    ) -> Call[None]:
        if not isinstance(gradients, np.ndarray) or gradients.dtype != self.value_dtype:
            gradients = self._floats(self._by_name(gradients, _FLOAT32), "gradients")
        more = {"gradients": gradients}
        if more["gradients"].shape == (0,):  # An empty list.
            more["gradients"] = more["gradients"].reshape(0, *self.value_shape)
        if learning_rate is not None:
            more["learning_rate"] = self._floats(learning_rate, "learning_rate")
        if rate_factor != 1:
            more["rate_factor"] = self._convert(rate_factor, np.dtype(np.float64), "rate_factor")
        return command(
            self._pooled_op("TableApplyGradients", keys, combiner, offsets, weights, **more)
        )

    def _find(
        self,
        keys: Any,
        default: Any,
        combiner: str | None,
        offsets: Any,
        weights: Any,
        counts_as_use: bool = True,
    ) -> Call[Array]:
        use = () if counts_as_use else _NO_USE
        if combiner is not None or offsets is not None or weights is not None:
            if default is not None:
                raise self._invalid("a pooled find takes no default; absent keys count as zeros")
            op = self._pooled_op("TableFindPooled", keys, combiner, offsets, weights)
            return self._read(op._replace(attrs=op.attrs + use))
        inputs: dict[str, Any] = {"table_handle": self.handle, "keys": self._keys(keys)}
        if default is not None:
            default = self._by_name(default, self.value_dtype, may_name=False)
            inputs["default_value"] = self._convert(default, self.value_dtype, "default")
        return query(self._keyed("LookupTableFindV2", inputs, use))

    def _find_plainly(self, keys: Array, start: float | None = None) -> Array:
        """Finds keys with no options. If `start` is given, the client's timeout began then."""
        timeout = None if start is None else self._connection.seconds_left(None, start)
        op = self._keyed("LookupTableFindV2", {"table_handle": self.handle, "keys": keys})
        rows: Array = self._connection.run(op, timeout=timeout)[0]
        return rows

    def _top_k(self, queries: Any, k: int, metric: str) -> Call[tuple[Array, Array]]:
        is_float32 = type(queries) is np.ndarray and queries.dtype == _FLOAT32
        dtype = _FLOAT32 if is_float32 else np.dtype(np.float64)
        if type(queries) is not np.ndarray:
            queries = self._by_name(queries, dtype, may_name=False)
        queries = self._floats(queries, "queries", dtype)
        if queries.shape == (0,):  # An empty list.
            queries = queries.reshape(0, *self.value_shape)
        attrs = _framing.attrs(k=("int", k), metric=("string", metric))
        op = Op("TableTopK", {"table_handle": self.handle, "queries": queries}, attrs)
        return Call(op, lambda outputs: (outputs[0], outputs[1]))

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
