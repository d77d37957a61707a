"""ChangeFeed: follows the changes to a container's resources."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator

from tensoryard._base import _bridge
from tensoryard._base._tensors import Array
from tensoryard._base._values import Handle
from tensoryard._protocol import _framing
from tensoryard._protocol._framing import Op
from tensoryard._transport._connection import Connection

_POLL_PAUSE = 0.02


@dataclasses.dataclass(frozen=True, eq=False)
class Change:
    """One change to a resource.

    Attributes:
        type: "stored" if a table's rows under `keys` were written. "removed" if `keys` were
            removed, evicted or expired. "changed" if the resource is new or has changed in another
            way, and must be read again. "deleted" if the resource was deleted.
        values: For "stored", the rows as they were when the change was read.
        position: Pass this to `Container.changes` to resume after this change.
    """

    type: str
    handle: Handle
    keys: Array | None
    values: Array | None
    position: str


class ChangeFeed:
    """A container's changes in order. `Container.changes` returns one, for use by one thread.

    Iterating waits for each change, and never ends. Iterating and `poll` both raise OutOfRangeError
    if the feed has fallen so far behind that the daemon no longer has its position.

    Attributes:
        position: The position after the last change returned, from which a new feed can resume.
        caught_up: Whether the last `poll` reached the newest change.
    """

    def __init__(
        self, connection: Connection, container: str, position: str | None, timeout: float | None
    ) -> None:
        self._connection, self._container, self._timeout = connection, container, timeout
        self._ahead: collections.deque[Change] = collections.deque()
        self._read_up_to = "" if position is None else position
        self.caught_up = False
        self._read()  # So that a bad position fails here.
        self.position = position or self._read_up_to

    @property
    def is_torn(self) -> bool:
        """Whether the changes returned so far may show only a part of a transaction."""
        return "+" in self.position

    def poll(self) -> list[Change]:
        """Returns the next changes, a few megabytes at most. Does not wait for new ones."""
        if not self._ahead:
            self._read()
        changes = list(self._ahead)
        self._ahead.clear()
        self.position = self._read_up_to
        return changes

    def __iter__(self) -> Iterator[Change]:
        while True:
            while self._ahead:
                self.position = self._ahead[0].position
                yield self._ahead.popleft()
            self.position = self._read_up_to
            self._read()
            if self.caught_up and not self._ahead:
                _bridge.sleep(_POLL_PAUSE)

    def _read(self) -> None:
        attrs = _framing.attrs(
            container=("string", self._container), position=("string", self._read_up_to)
        )
        *columns, end, caught_up = self._connection.run(
            Op("ReadChanges", {}, attrs), timeout=self._timeout
        )
        self._ahead.extend(
            Change(
                what.decode(),
                Handle(self._container, name.decode(), kind.decode()),
                keys if what in (b"stored", b"removed") else None,
                values if what == b"stored" else None,
                position.decode(),
            )
            for name, kind, what, position, keys, values in zip(*columns, strict=True)
        )
        self._read_up_to, self.caught_up = end.item().decode(), bool(caught_up)
