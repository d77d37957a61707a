"""Dataset: registers a pipeline with the daemon, and reads its elements."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tensoryard._base import _errors, _structure, _tensors
from tensoryard._base._values import Handle
from tensoryard._datasets import _graph, _reader
from tensoryard._datasets._element import LeasedElement
from tensoryard._datasets._pipeline import Pipeline
from tensoryard._protocol import _framing
from tensoryard._protocol._framing import Op
from tensoryard._resources import _consumer
from tensoryard._resources._resource import Resource, command
from tensoryard._transport._connection import Connection
from tensoryard.v1 import graph_pb2

DEFAULT_LEASE = 30.0


@dataclasses.dataclass(frozen=True)
class JobInfo:
    """A named job's progress through its latest epoch, in elements."""

    epoch: int
    acknowledged: int
    leased: int
    length: int | None  # None until the end has been seen, if the pipeline does not tell it.
    failed: tuple[int, ...] = ()  # The indices of the elements that are set aside.


def register(
    connection: Connection, pipeline: Pipeline, container: str, name: str, timeout: float | None
) -> str:
    """Registers `pipeline`, uploading its large arrays first, and returns the dataset's id."""
    if not isinstance(pipeline, Pipeline):
        raise _errors.InvalidArgumentError(
            f"expected a pipeline from tensoryard.data, got {type(pipeline).__name__}; "
            "TensorFlow's go through tf.data.experimental.service.register_dataset"
        )
    names = _name_attrs(container, name)

    def find_columns(
        file_format: str, patterns: _tensors.Array, columns: _tensors.Array
    ) -> list[Any]:
        attrs = names + _framing.attrs(format=("string", file_format))
        return connection.run(
            Op("DatasetFindColumns", {"patterns": patterns, "columns": columns}, attrs),
            timeout=timeout,
        )

    pipeline = pipeline._resolve(find_columns)
    writer = _graph.GraphWriter(inline_bytes=64 << 10)
    graph = writer.write(pipeline._source)
    spec = _structure.to_proto(pipeline.element_spec).SerializeToString()
    attrs = _framing.attrs(element_spec=("bytes", spec))
    return _send(
        connection,
        graph,
        len(writer.constants),
        writer.constants.__getitem__,
        names,
        attrs,
        timeout,
    )


def _name_attrs(container: str, name: str) -> _framing.Attrs:
    return _framing.attrs(container=("string", container), requested_dataset_id=("string", name))


def _send(
    connection: Connection,
    graph: bytes,
    constant_count: int,
    constant: Callable[[int], _tensors.Array],
    names: _framing.Attrs,
    attrs: _framing.Attrs,
    timeout: float | None,
) -> str:
    """Registers a graph, whose large arrays `constant` gives by their numbers. Returns the id."""
    texts = {"dataset": graph, "address": "", "protocol": "grpc"}
    inputs: dict[str, Any] = {
        key: _tensors.convert(text, _tensors.STRING, key) for key, text in texts.items()
    }

    def send() -> str:
        run = functools.partial(connection.run, timeout=timeout)
        with contextlib.ExitStack() as stack:
            if constant_count:
                scope = stack.enter_context(connection.new_scope(timeout))
                (inputs["draft"],) = run(Op("DatasetDraft", {}, names), scope=scope)
            for number in range(constant_count):
                run(
                    Op(
                        "DatasetDraftAppend",
                        {"draft": inputs["draft"], "constants": [constant(number)]},
                    )
                )
            (dataset_id,) = run(Op("RegisterDatasetV2", inputs, names + attrs))
        return str(dataset_id.item().decode())

    return connection.start_over_after_outage(send, timeout)


class Dataset(Resource):
    """A registered pipeline. `Container.dataset` gives one, and looping over it reads it whole.

    Elements keep their tuples and dicts. Their components are NumPy arrays and scalars, and
    `bytes`.

    Attributes:
        id: The id to pass to TensorFlow's `from_dataset_id`.
        cardinality: The number of elements, `math.inf`, or None if that is not known.
    """

    def __init__(self, connection: Connection, handle: Handle, timeout: float | None) -> None:
        super().__init__(connection, handle)
        (stored,) = connection.run(Op("DatasetMetadata", {"dataset": handle}), timeout=timeout)
        metadata = graph_pb2.Metadata.FromString(stored.item())
        self._reached: dict[str, int] = {}  # For JobReader.
        self._structure = metadata.element_spec
        self.id = f"{handle.container}/{handle.name}"
        self.cardinality: float | None = {-1: np.inf, -2: None}.get(
            metadata.cardinality, metadata.cardinality
        )

    def __repr__(self) -> str:
        return f"<{self.handle}: {self.element_spec}>"

    @property
    def element_spec(self) -> Any:
        """A `TensorSpec` for each component, nested as the elements are. None if unknown."""
        return (
            _structure.from_proto(graph_pb2.Structure.FromString(self._structure))
            if self._structure
            else None
        )

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read())

    def read(
        self,
        job: str | None = None,
        *,
        epoch: int = 0,
        lease: float = DEFAULT_LEASE,
        max_attempts: int | None = _reader.DEFAULT_MAX_ATTEMPTS,
        allow_failed: bool = False,
        timeout: float | None = None,
    ) -> Iterable[Any]:
        """Yields the elements of one epoch: all of them, or this reader's share of a named job.

        In a job, an element counts as done when the loop asks for the next one. If the loop ends
        early, its unfinished elements go to the other readers at once, or after `lease` seconds if
        the process dies. The loop ends once every element of the epoch is done, by any reader. If
        the work goes on after the loop's body, as in a pool or a task, use `take` instead.

        Args:
            job: Readers that name the same job share one pass, whose progress the daemon stores.
            epoch: Each epoch has its own shuffle. Asking for a later epoch ends the job's current
                one for good, and an epoch that has ended yields no elements.
            max_attempts: An element is set aside once this many exceptions or crashes have hit it.
                None means never.
            allow_failed: Whether the loop may end normally with elements set aside.
            timeout: Seconds for each wait. By default there is no limit.

        Raises:
            FailedPreconditionError: The epoch ends with failed elements. Or another reader has
                ended the epoch during the loop, or a rollback has gone to an earlier one.
        """

        def elements() -> Iterator[Any]:
            if job is None:
                rows = _reader.read_whole(
                    self._connection, self.handle, epoch, _reader.random_id(), (0, 1), timeout
                )
            else:
                rows = _reader.JobReader(
                    self._connection,
                    self.handle,
                    self._reached,
                    job,
                    epoch,
                    lease,
                    timeout,
                    max_attempts,
                    allow_failed,
                ).read()
            with contextlib.closing(rows):
                yield from map(self._builder(), rows)

        return _consumer.Loop(elements)

    def take(
        self,
        job: str,
        *,
        epoch: int = 0,
        lease: float = DEFAULT_LEASE,
        max_attempts: int | None = _reader.DEFAULT_MAX_ATTEMPTS,
        allow_failed: bool = False,
        timeout: float | None = None,
    ) -> LeasedElement:
        """Waits for a free element of the job, and leases it for `lease` seconds.

        Acknowledge the element in that time, or another reader gets it. A `with` block renews the
        lease while it runs, and acknowledges at its end. While the last elements are leased, this
        call waits, since they may come back.

        Raises:
            OutOfRangeError: Every element of the epoch has been acknowledged.
            FailedPreconditionError: The epoch ends with failed elements and `allow_failed` is
                false, another reader has ended it early, or an earlier epoch is not finished.
        """
        reader = _reader.JobReader(
            self._connection,
            self.handle,
            self._reached,
            job,
            epoch,
            lease,
            timeout,
            max_attempts,
            allow_failed,
        )
        if (taken := reader.take_one()) is None:
            raise _errors.OutOfRangeError(
                f"{self.handle}: the job {job!r} has finished epoch {epoch}"
            )
        return LeasedElement(reader, taken[0], self._builder()(taken[1]))

    def jobs(self, *, timeout: float | None = None) -> dict[str, JobInfo]:
        """Returns the progress of each named job."""
        ops = [
            Op(name, {"dataset": self.handle}, is_in_transaction=True)
            for name in ("DatasetJobs", "DatasetJobsFailed")
        ]
        outputs, error = self._connection.execute(ops, timeout)
        if error is not None:
            raise error
        (names, *columns), (_, failed_runs) = outputs
        failed = (tuple(i for run in runs.tolist() for i in range(*run)) for runs in failed_runs)
        rows = zip(names, *(column.tolist() for column in columns), failed, strict=True)
        return {
            name.decode(): JobInfo(epoch, done, leased, None if length < 0 else length, indices)
            for name, epoch, done, leased, length, indices in rows
        }

    def requeue(self, job: str, *, timeout: float | None = None) -> None:
        """Makes the job's failed elements free again, and resets their counts of attempts."""
        op = Op("DatasetJobRequeue", {"dataset": self.handle}, _framing.attrs(job=("string", job)))
        self._run(command(op), timeout)

    def delete_job(self, job: str, *, timeout: float | None = None) -> None:
        """Deletes the job's progress, so that a reader that names it starts afresh."""
        op = Op("DatasetJobDelete", {"dataset": self.handle}, _framing.attrs(job=("string", job)))
        self._run(command(op), timeout)
        self._reached.pop(job, None)

    def _copy_to(
        self, connection: Connection, container: str, name: str, timeout: float | None
    ) -> str:
        def fetch(constant: int) -> list[Any]:
            op = Op(
                "DatasetDefinition",
                {"dataset": self.handle},
                _framing.attrs(constant=("int", constant)),
            )
            return self._connection.run(op, timeout=timeout)

        graph, count = fetch(-1)
        original = self.id if connection.address == self._connection.address else ""
        attrs = _framing.attrs(
            element_spec=("bytes", self._structure), copy_of=("string", original)
        )
        names = _name_attrs(container, name)
        return _send(
            connection,
            graph.item(),
            int(count),
            lambda number: fetch(number)[0],
            names,
            attrs,
            timeout,
        )

    def _builder(self) -> Callable[[Sequence[Any]], Any]:
        spec = self.element_spec
        if spec is None:
            return lambda row: row[0] if len(row) == 1 else row
        if type(spec) is tuple and all(isinstance(item, _structure.TensorSpec) for item in spec):
            return tuple
        return _structure.builder(spec)
