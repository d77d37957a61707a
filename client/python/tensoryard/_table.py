from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tensoryard import _framing, _tensors
from tensoryard._connection import Connection
from tensoryard._framing import Op
from tensoryard._resource import Call, Resource, command, query
from tensoryard._tensors import Array
from tensoryard._values import ResourceInfo


class Table(Resource):
    """A hash table from keys to rows of one dtype and shape. `Container.table` opens one.

    Keys come in an array of any shape K, and their rows have shape `K + value_shape`. Lists and
    numbers are converted; an array of another dtype is converted only if that loses nothing.
    Strings may be `str` (stored as UTF-8) or `bytes`, and come back as `bytes`.

    Each call but the paged ones is atomic, and must fit the daemon's message limit.
    """

    def __init__(self, connection: Connection, info: ResourceInfo) -> None:
        super().__init__(connection, info.handle)
        self.key_dtype = _tensors.as_dtype(info.spec["key_dtype"])
        self.key_shape: tuple[int, ...] = info.spec["key_shape"]  # () unless keys are vectors.
        self.value_dtype = _tensors.as_dtype(info.spec["value_dtype"])
        self.value_shape: tuple[int, ...] = info.spec["value_shape"]

    def __repr__(self) -> str:
        keys, values = map(_tensors.dtype_name, (self.key_dtype, self.value_dtype))
        return f"<{self.handle}: {keys} -> {values}{list(self.value_shape)}>"

    def find(self, keys: Any, default: Any = None, *, timeout: float | None = None) -> Array:
        """The keys' rows.

        An absent key gets `default`: a scalar, one row, or a row for each key. Without one it
        gets zeros or empty strings; `contains` tells which keys those are.
        """
        return self._run(self._find(keys, default), timeout)

    def contains(self, keys: Any, *, timeout: float | None = None) -> Array:
        """One bool for each key."""
        return self._run(self._contains(keys), timeout)

    def insert(self, keys: Any, values: Any, *, timeout: float | None = None) -> None:
        """Stores one row for each key. The last of equal keys wins."""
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
        """All keys and rows, in no set order, however many. See `export_pages`."""
        pages = self._connection.start_over_after_outage(
            lambda: list(self.export_pages(timeout=timeout))
        )
        keys, values = zip(*pages, strict=True)
        return np.concatenate(keys), np.concatenate(values)

    def export_pages(self, *, timeout: float | None = None) -> Iterator[tuple[Array, Array]]:
        """Yields keys and rows a few megabytes at a time. `timeout` is for each page.

        Writers carry on meanwhile. A row that is there throughout comes once and whole. A key
        that is removed and stored again may come twice, the later row last.

        Raises:
            AbortedError: An import replaced the rows meanwhile, or the daemon restarted.
        """
        inputs: dict[str, Any] = {"table_handle": self.handle}
        done = False
        while not done:
            keys, values, inputs["cursor"], done = self._connection.run(
                Op("TableScan", inputs), timeout=timeout
            )
            yield keys, values

    def replace(self, keys: Any, values: Any, *, timeout: float | None = None) -> None:
        """Replaces all the rows, however many. See `replace_pages`."""
        self._connection.start_over_after_outage(
            lambda: self.replace_pages([(keys, values)], timeout=timeout)
        )

    def replace_pages(
        self, pages: Iterable[tuple[Any, Any]], *, timeout: float | None = None
    ) -> None:
        """Replaces all the rows with those of the `(keys, values)` pairs, of any size.

        Readers see the old rows until the end, and then the new. If anything fails, `pages`
        included, the table stays as it was. `timeout` is for each message.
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
                keys, values = self._flat_rows(*page)
                for begin, end in _tensors.page_bounds(self._connection.page_bytes, keys, values):
                    rows = {"keys": keys[begin:end], "values": values[begin:end]}
                    run(Op("TableDraftAppend", {"draft": draft, **rows}), timeout=timeout)
            run(Op("CommitDraft", {"draft": draft}), timeout=timeout)

    def _rows(self, keys: Any, values: Any) -> tuple[Array, Array]:
        key_array = self._keys(keys)
        value_array = self._convert(values, self.value_dtype, "values")
        if key_array.shape == value_array.shape == (0,):  # Two empty lists.
            return key_array, value_array.reshape(0, *self.value_shape)
        return key_array, value_array

    def _flat_rows(self, keys: Any, values: Any) -> tuple[Array, Array]:
        keys, values = self._rows(keys, values)
        batch = keys.shape[: keys.ndim - len(self.key_shape)]
        if keys.shape != batch + self.key_shape or values.shape != batch + self.value_shape:
            raise self._invalid(
                f"keys must have shape K + {list(self.key_shape)} and values K + "
                f"{list(self.value_shape)}, got {list(keys.shape)} and {list(values.shape)}"
            )
        count = math.prod(batch)
        return keys.reshape(count, *self.key_shape), values.reshape(count, *self.value_shape)

    def _keys(self, keys: Any) -> Array:
        return self._convert(keys, self.key_dtype, "keys")

    def _find(self, keys: Any, default: Any) -> Call[Array]:
        inputs: dict[str, Any] = {"table_handle": self.handle, "keys": self._keys(keys)}
        if default is not None:
            inputs["default_value"] = self._convert(default, self.value_dtype, "default")
        return query(Op("LookupTableFindV2", inputs))

    def _contains(self, keys: Any) -> Call[Array]:
        return query(Op("TableContains", {"table_handle": self.handle, "keys": self._keys(keys)}))

    def _insert(self, keys: Any, values: Any) -> Call[None]:
        keys, values = self._rows(keys, values)
        inputs = {"table_handle": self.handle, "keys": keys, "values": values}
        return command(Op("LookupTableInsertV2", inputs))

    def _remove(self, keys: Any) -> Call[None]:
        inputs: dict[str, Any] = {"table_handle": self.handle, "keys": self._keys(keys)}
        return command(Op("LookupTableRemoveV2", inputs))
