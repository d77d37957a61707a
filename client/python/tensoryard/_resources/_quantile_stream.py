"""QuantileStream: approximate quantiles and bucket boundaries, computed in the daemon."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensoryard._base import _errors, _frames, _tensors, _values
from tensoryard._base._infos import ResourceInfo
from tensoryard._base._tensors import Array
from tensoryard._protocol import _framing
from tensoryard._protocol._framing import Op
from tensoryard._resources._resource import Resource, command, query
from tensoryard._transport._connection import Connection

_FLOAT64: _tensors.DType = np.dtype(np.float64)


@dataclasses.dataclass(frozen=True, eq=False)
class QuantileStats:
    """Statistics of the data added since the last flush. Each array has one entry per feature."""

    error: Array  # A bound on any quantile's rank error, as a fraction of the total weight.
    weight: Array
    count: Array  # The number of raw values that make up `weight`.
    nan_count: Array


class QuantileStream(Resource):
    """Quantiles and bucket boundaries of data that arrives in parts.

    `Container.quantile_stream` opens one. Values are a matrix with a column for each feature, or a
    vector if there is only one feature. They may also be a data frame or an Arrow table, whose
    nulls count as NaN. The features' names are looked up in it, or in a dict.

    Attributes:
        features: The number of features.
        names: The features' names, or () if they have none.
        epsilon: The largest rank error allowed, as a fraction of the total weight.
    """

    def __init__(self, connection: Connection, info: ResourceInfo) -> None:
        super().__init__(connection, info.handle)
        self.features: int = info.spec["features"]
        self.names: tuple[str, ...] = info.spec["names"]
        self.epsilon: float = info.spec["epsilon"]

    def __repr__(self) -> str:
        return f"<{self.handle}: {self.features} features, epsilon {self.epsilon:g}>"

    def add(
        self,
        values: Any,
        weights: Any = None,
        *,
        part: str | int | None = None,
        timeout: float | None = None,
    ) -> bool:
        """Adds any number of rows atomically. NaNs are only counted, in `stats().nan_count`.

        Args:
            weights: One weight for each row, or one for all. A row of weight 0 is left out.
            part: A name for these rows. The stream ignores further calls with this name, even
                after a flush, so a restarted worker can safely send its rows again.

        Returns:
            False if `part` had already been added.

        Raises:
            AlreadyExistsError: `part` had been added with other rows or weights.
        """
        inputs = self._rows(values, weights)
        if (
            sum(array.nbytes for array in inputs.values())
            <= self._connection.max_message_bytes // 2
        ):
            op = Op("QuantileStreamAdd", {"stream": self.handle, **inputs, **self._part(part)})
            return bool(self._run(query(op), timeout))
        page = inputs["values"], inputs.get("weights")
        return self._connection.start_over_after_outage(
            lambda: self.add_pages([page], part=part, timeout=timeout), timeout
        )

    def add_pages(
        self, pages: Iterable[Any], *, part: str | int | None = None, timeout: float | None = None
    ) -> bool:
        """Like `add`, for pages that are each values or a `(values, weights)` tuple.

        All pages are added atomically at the end. If anything fails, including iterating over
        `pages`, none is added. `timeout` applies to each message.
        """
        run, part_input = self._connection.run, self._part(part)
        with self._connection.new_scope(timeout) as scope:
            start = Op("QuantileStreamNewPart", {"stream": self.handle})
            (source,) = run(start, timeout=timeout, scope=scope)
            for page in pages:
                values, weights = (
                    page if isinstance(page, tuple) and len(page) == 2 else (page, None)
                )
                inputs = self._rows(values, weights)
                self._check_weights(inputs.get("weights", np.ones(0)).ravel())
                columns = {name: array for name, array in inputs.items() if array.ndim}
                for begin, end in _tensors.page_bounds(
                    self._connection.page_bytes, *columns.values()
                ):
                    cut = inputs | {name: array[begin:end] for name, array in columns.items()}
                    run(Op("QuantileStreamAdd", {"stream": source, **cut}), timeout=timeout)
            merge = Op(
                "QuantileStreamMerge", {"stream": self.handle, "source": source, **part_input}
            )
            return bool(self._run(query(merge), timeout))

    def quantiles(self, probabilities: Any, *, timeout: float | None = None) -> Array:
        """Returns quantiles with shape `probabilities.shape + (features,)`. Does not flush.

        The layout is that of `numpy.quantile(..., axis=0)`. Each quantile is a value that was
        added, and the probabilities 0 and 1 give the exact extremes. A feature with no weight gives
        NaN.
        """
        quantiles: Array = self._read(probabilities, timeout)[0]
        return quantiles

    def stats(self, *, timeout: float | None = None) -> QuantileStats:
        """Returns the error bound and the counts. Does not flush."""
        return QuantileStats(*self._read([], timeout)[1:5])

    def flush(
        self, num_buckets: int, *, forget_parts: bool = False, timeout: float | None = None
    ) -> list[Array]:
        """Computes, stores and returns the bucket boundaries, and empties the stream.

        A feature's boundaries are the upper ends of `num_buckets` buckets, or of fewer if it has
        fewer values. A value that would fill a bucket gets one to itself, and the other buckets
        hold equal weights. A feature with no weight keeps its previous boundaries.

        Args:
            forget_parts: Free the ids of the parts, so that a new round can use them. By default
                the parts stay counted, and a late worker's repeat adds nothing.
        """
        count = self._convert(num_buckets, np.dtype(np.int64), "num_buckets")
        attrs = _framing.attrs(forget_parts=("bool", bool(forget_parts)))
        op = Op("QuantileStreamFlush", {"stream": self.handle, "num_buckets": count}, attrs)
        return list(self._connection.run(op, timeout=timeout)[0])

    def boundaries(self, *, timeout: float | None = None) -> list[Array]:
        """A float64 vector for each feature, from the last `flush` or `set_boundaries`."""
        op = Op("QuantileStreamBoundaries", {"stream": self.handle})
        return list(self._connection.run(op, timeout=timeout)[0])

    def set_boundaries(self, boundaries: Iterable[Any], *, timeout: float | None = None) -> None:
        """Sets each feature's boundaries from a list or dict of sorted vectors. Does not flush."""
        if isinstance(boundaries, Mapping):
            boundaries = self._by_name(boundaries, "boundaries")
        vectors = [
            self._numbers(vector, "boundaries").astype(_FLOAT64, copy=False)
            for vector in _values.as_list(boundaries, f"{self.handle}: boundaries")
        ]
        inputs: dict[str, Any] = {"stream": self.handle, "boundaries": vectors}
        self._run(command(Op("QuantileStreamSetBoundaries", inputs)), timeout)

    def bucketize(self, values: Any, *, timeout: float | None = None) -> Array:
        """Returns each value's bucket, as int32 in the shape of `values`. Sends no values.

        A value's bucket is the index of the first boundary that is not below the value, or else of
        the last boundary. NaN gets -1. A feature without boundaries has only bucket 0.

        Raises:
            FailedPreconditionError: No feature has boundaries.
        """
        array = self._values(values)
        boundaries = self.boundaries(timeout=timeout)
        if not any(map(len, boundaries)):
            raise _errors.FailedPreconditionError(
                f"{self.handle}: it has no boundaries; add values and flush, or set them"
            )
        matrix = array.reshape(len(array), self.features)
        buckets = np.empty(matrix.shape, np.int32)
        for feature, ends in enumerate(boundaries):
            buckets[:, feature] = np.searchsorted(ends[:-1], matrix[:, feature])
        buckets[np.isnan(matrix)] = -1
        return buckets.reshape(array.shape)

    def _numbers(self, value: Any, what: str) -> Array:
        """Converts `value` to float32 or float64. None and masked entries become NaN."""
        if np.ma.isMaskedArray(value):
            value = np.where(np.ma.getmaskarray(value), np.nan, self._numbers(value.data, what))
        array = _frames.with_nan_for_nulls(_tensors.as_array(value, f"{self.handle}: {what}"))
        if array.dtype.kind in "OMm" or array.dtype.names:
            raise self._invalid(
                f"{what} must be numbers, got a {type(value).__name__} of {array.dtype}"
            )
        if array.dtype == np.float32:
            return array
        if array.dtype.kind in "biuf":
            return array.astype(_FLOAT64, copy=False)
        return self._convert(array, _FLOAT64, what)

    def _by_name(self, given: Any, what: str) -> list[Any]:
        if not self.names:
            raise self._invalid(f"its features have no names, so {what} cannot be a dict")
        return list(_frames.columns_of(given, self.names, f"{self.handle}: {what}").values())

    def _unnamed_columns(self, frame: Any) -> list[Any]:
        columns = _frames.columns_of(frame, None, f"{self.handle}: values")
        if _frames.has_names(list(columns)):
            raise self._invalid(
                f"its features have no names to match the columns {list(columns)[:20]} to; create "
                "it with those names, or pass an array to go by place"
            )
        return list(columns.values())

    def _values(self, values: Any) -> Array:
        if isinstance(values, Mapping) or _frames.is_frame(values):
            is_by_name = self.names or isinstance(values, Mapping)
            given = self._by_name(values, "values") if is_by_name else self._unnamed_columns(values)
            columns = list(map(self._numbers, given, self.names or ["values"] * len(given)))
            if len(shapes := {column.shape for column in columns}) > 1:
                raise self._invalid(f"the features must be equally long, got {sorted(shapes)}")
            values = np.stack(columns, axis=-1)
        array = self._numbers(values, "values")
        if array.shape[1:] != (self.features,) and (array.ndim, self.features) != (1, 1):
            raise self._invalid(
                f"values must have shape [n, {self.features}], got {list(array.shape)}"
            )
        return array

    def _rows(self, values: Any, weights: Any) -> dict[str, Array]:
        inputs = {"values": self._values(values)}
        if weights is not None:
            inputs["weights"] = array = self._numbers(weights, "weights")
            if array.shape not in ((), (count := len(inputs["values"]),)):
                raise self._invalid(
                    f"weights must be a scalar or have shape [{count}], got {list(array.shape)}"
                )
        return inputs

    def _check_weights(self, weights: Array) -> None:
        """Checks weights here, as the daemon's error would name a private stream and a page row."""
        for row in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
            raise self._invalid(
                f"weights must be finite and not negative, but row {row} has {weights[row]:g}"
            )

    def _part(self, part: str | int | None) -> dict[str, Array]:
        if part is None:
            return {}
        try:
            text = part if isinstance(part, (str, bytes)) else str(operator.index(part))
        except TypeError:
            raise self._invalid(f"part must be a string or an integer, got {part!r}") from None
        return {"part": self._convert(text, _tensors.STRING, "part")}

    def _read(self, probabilities: Any, timeout: float | None) -> list[Any]:
        inputs: dict[str, Any] = {
            "stream": self.handle,
            "probabilities": self._numbers(probabilities, "probabilities"),
        }
        return self._connection.run(Op("QuantileStreamQuantiles", inputs), timeout=timeout)
