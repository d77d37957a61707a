"""Model: hands versions of a set of tensors from a learner to its readers."""

from __future__ import annotations

import contextlib
import operator
import secrets
import time
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import numpy as np

from tensoryard._base import _bridge, _errors, _tensors
from tensoryard._base._tensors import Array
from tensoryard._base._values import Handle
from tensoryard._protocol import _framing
from tensoryard._protocol._framing import Op
from tensoryard._resources import _weights
from tensoryard._resources._resource import Call, Resource
from tensoryard._resources._weights import Spec, Version, Weights
from tensoryard._transport._connection import Connection

_PAGE = _framing.attrs(max_bytes=("int", 1 << 20))  # Its copies stay in the processor's cache.
_MOST_PIECES_IN_PAGE = 512
_TIDY_SECONDS = (
    1.0  # For freeing what a failed call has left, which the daemon also does by itself.
)


def _random_id() -> Array:
    return np.array(secrets.randbits(62) + 1)


class Model(Resource):
    """The last few versions of a set of named tensors. `Container.model` opens one.

    A reader gets all tensors of one version, and never a mix of two. `into` has them read into a
    torch module's own tensors, or into a dict of arrays or tensors, which must have the version's
    names and shapes. `timeout` applies to a wait, and to each page of a transfer.
    """

    def __init__(self, connection: Connection, handle: Handle) -> None:
        super().__init__(connection, handle)
        self._last_read: Version | None = None

    def __repr__(self) -> str:
        return f"<{self.handle}>"

    def publish(self, tensors: Any, *, timeout: float | None = None) -> int:
        """Makes `tensors` of any size the next version, and returns its number, from 1.

        Args:
            tensors: A dict of arrays or torch tensors that hold numbers, or a torch module.

        Raises:
            AbortedError: The container was rolled back meanwhile. Nothing was published.
        """
        # Other tasks could change the tensors between two pages.
        publication = Publication(self, tensors, copies=_bridge.is_active())
        try:
            publication.upload(timeout)
            return self._run(publication.call, timeout)
        except BaseException as error:
            publication.abandon(error)
            raise

    def latest(self, *, into: Any = None, timeout: float | None = None) -> Weights:
        """Returns the latest version. Raises NotFoundError if none has been published."""
        return self._read({}, None, into, timeout)

    def get(self, version: int, *, into: Any = None, timeout: float | None = None) -> Weights:
        """Returns that version. Raises NotFoundError if it is no longer kept, or yet to come."""
        return self._read({"version": self._number(version, "version")}, None, into, timeout)

    def wait(
        self, newer_than: int = 0, *, into: Any = None, timeout: float | None = None
    ) -> Weights:
        """Waits for a version above `newer_than`, and returns the latest.

        A rollback takes the numbers back too. If `newer_than` is a version that you have read, and
        a rollback has undone it, this returns the latest version at once, whatever its number.
        """
        inputs: dict[str, Any] = {
            "model": self.handle,
            "newer_than": self._number(newer_than, "newer_than"),
        }
        seen = newer_than if isinstance(newer_than, Version) else self._last_read
        if seen is not None and seen == newer_than:
            inputs["stamp"] = np.array(seen._stamp)
        return self._read({}, Op("ModelWait", inputs, waits=True), into, timeout)

    def _number(self, number: int, what: str) -> Any:
        try:
            return np.array(operator.index(number), np.int64)
        except (TypeError, OverflowError):
            raise self._invalid(f"{what} must be an integer, got {number!r}") from None

    def _read(
        self, which: dict[str, Any], wait: Op | None, into: Any, timeout: float | None
    ) -> Weights:
        if into is not None and _bridge.is_active():
            # Other tasks must not see the target half loaded, so it is filled in one step.
            weights = self._read(which, wait, None, timeout)
            with self._naming_errors():
                return Weights(weights.version, weights._load_into(into))
        start = time.monotonic()
        while True:
            inputs: dict[str, Any] = {"model": self.handle, "reader": _random_id()}
            get = Op("ModelGet", inputs | which, _PAGE)
            left = (
                timeout
                if timeout is None or wait is None
                else self._connection.seconds_left(timeout, start)
            )
            outputs, error = self._connection.execute([wait, get] if wait else [get], left)
            if isinstance(error, _errors.NotFoundError) and outputs:
                continue  # A rollback has taken away the version that ended the wait.
            if error is not None:
                raise error
            # A restart or a rollback can take the version away before its last page.
            with contextlib.suppress(_errors.AbortedError):
                return self._download(inputs, outputs[-1], into, timeout)

    def _download(
        self, inputs: dict[str, Any], first: list[Any], into: Any, timeout: float | None
    ) -> Weights:
        number, stamp, names, layout, *page = first
        specs = dict(zip((name.decode() for name in names), _specs_of(layout), strict=True))
        inputs = inputs | {"stamp": stamp}
        received = 0

        def after(outputs: list[Any]) -> Op | None:
            nonlocal received
            received += sum(map(len, outputs[0]))
            return (
                None
                if outputs[1]
                else Op("ModelRead", inputs | {"start": np.array(received)}, _PAGE)
            )

        def pieces() -> Generator[Array, None, None]:
            yield from page[0]
            with contextlib.closing(
                self._connection.read_ahead(after(page), after, timeout)
            ) as pages:
                for data, _ in pages:
                    yield from data

        try:
            with self._naming_errors():
                targets = None if into is None else _weights.tensors_to_fill(into, specs)
            with contextlib.closing(pieces()) as stream:
                tensors = _fill(specs, targets, stream)
        except BaseException as error:
            size = sum(dtype.itemsize * int(np.prod(shape)) for dtype, shape in specs.values())
            self._tidy(Op("ModelRead", inputs | {"start": np.array(size)}), error)
            raise
        _weights.finish_loading(into, tensors)
        self._last_read = version = Version._of(number, stamp)
        return Weights(version, tensors)

    def _tidy(self, op: Op, cause: BaseException) -> None:
        if not isinstance(cause, (_errors.UnavailableError, _errors.DeadlineExceededError)):
            with contextlib.suppress(_errors.Error):
                self._connection.run(op, timeout=_TIDY_SECONDS)

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except _errors.InvalidArgumentError as error:
            raise self._invalid(str(error)) from None


def _specs_of(layout: Array) -> Iterator[Spec]:
    numbers = iter(layout.tolist())
    for dtype in numbers:
        shape = tuple(next(numbers) for _ in range(next(numbers)))
        yield Spec(_tensors.DTYPE_OF_NUMBER[dtype], shape)


def _fill(
    specs: Mapping[str, Spec], targets: Mapping[str, Any] | None, pieces: Iterator[Array]
) -> Mapping[str, Any]:
    """Reads the tensors' bytes from `pieces`, into `targets` or else into new arrays."""
    tensors = targets or {name: np.empty(shape, dtype) for name, (dtype, shape) in specs.items()}
    piece: Array = np.empty(0, np.uint8)
    for name, (dtype, shape) in specs.items():
        converted = None
        if (rest := _weights.own_bytes(tensors[name], dtype)) is None:
            rest = _weights.as_bytes(converted := np.empty(shape, dtype))
        while len(rest):
            piece = piece if len(piece) else next(pieces)
            count = min(len(rest), len(piece))
            rest[:count] = piece[:count]
            rest, piece = rest[count:], piece[count:]
        if converted is not None:
            _weights.copy_into(tensors[name], converted)
    return tensors


class Publication:
    """One version on its way to the daemon: first `upload`, and then `call` publishes it."""

    def __init__(self, model: Model, tensors: Any, copies: bool) -> None:
        self._model = model
        with model._naming_errors():
            arrays = {
                name: _as_numbers(name, value)
                for name, value in _weights.named_tensors(tensors).items()
            }
            names = _tensors.convert(list(arrays), _tensors.STRING, "the tensors' names")
        self._pieces = [
            _weights.as_bytes(each.copy() if copies else each) for each in arrays.values()
        ]
        layout = [
            n
            for a in arrays.values()
            for n in (_tensors.NUMBER_OF_DTYPE[a.dtype], a.ndim, *a.shape)
        ]
        self._upload: dict[str, Any] = {"model": model.handle, "upload": _random_id()}
        inputs: dict[str, Any] = self._upload | {
            "names": names,
            "layout": np.array(layout, np.int64),
            "values": [],
        }
        is_small = sum(map(len, self._pieces)) <= model._connection.page_bytes // 8
        if is_small and len(self._pieces) <= _MOST_PIECES_IN_PAGE:
            inputs["values"], self._pieces = self._pieces, []
        self.call: Call[int] = Call(
            Op("ModelPublish", inputs), lambda outputs: Version._of(*outputs)
        )

    def upload(self, timeout: float | None) -> None:
        start = 0
        for page in self._pages():
            inputs: dict[str, Any] = {"start": np.array(start), "values": page}
            self._model._connection.run(Op("ModelUpload", self._upload | inputs), timeout=timeout)
            start += sum(map(len, page))

    def abandon(self, cause: BaseException) -> None:
        if self._pieces:
            self._model._tidy(Op("ModelDropUpload", self._upload), cause)

    def _pages(self) -> Iterator[list[Array]]:
        page: list[Array] = []
        room = page_bytes = self._model._connection.page_bytes
        for rest in self._pieces:
            while len(rest):
                page.append(rest[:room])
                rest, room = rest[room:], room - len(page[-1])
                if not room or len(page) == _MOST_PIECES_IN_PAGE:
                    yield page
                    page, room = [], page_bytes
        if page:
            yield page


def _as_numbers(name: str, value: Any) -> Array:
    array = _tensors.as_array(value, repr(name))
    if array.dtype.kind in "OSUT":
        raise _errors.InvalidArgumentError(
            f"{name!r} must be a tensor of numbers, got {type(value).__name__}"
        )
    return _tensors.infer(value if _tensors.is_plain(value) else array, repr(name))
