"""LeasedElement: one element of a job, which `Dataset.take` has leased."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from tensoryard._base import _errors
from tensoryard._datasets._reader import JobReader
from tensoryard._protocol import _framing
from tensoryard._protocol._framing import Op
from tensoryard._resources._leased import Leased

_MUST_HOLD = _framing.attrs(must_hold=("bool", True))


class LeasedElement(Leased):
    """One element of a job, leased until it is acknowledged or released. It can be pickled.

    Only one copy can acknowledge the element. The others then get AbortedError.

    Attributes:
        value: The element, as a loop over the dataset would give it.
        index: The element's place in the epoch, from 0. It is the same each time it is delivered.
    """

    def __init__(self, reader: JobReader, index: int, value: Any) -> None:
        """`reader` must hold this element and no other."""
        self._reader = reader
        self._connection = reader._connection
        self._resource = reader._inputs["dataset"]
        self._lease_seconds = reader._lease
        self._taken_at = time.monotonic()
        self._is_acknowledged = False
        self.index = index
        self.value = value

    def __repr__(self) -> str:
        return f"<element {self.index} of {self._reader._inputs['dataset']}>"

    def _place(self) -> int:
        return self.index

    def _parts(self) -> Sequence[LeasedElement]:
        return (self,)

    def _targets(self) -> Sequence[LeasedElement]:
        return () if self._is_acknowledged else (self,)

    def _lease_op(self, verb: str, parts: Sequence[Any]) -> Op:
        if verb == "Ack":
            return self._reader._ack([self.index])
        if verb == "Renew":
            op = self._reader.op(verb)
            return op._replace(attrs=op.attrs + _MUST_HOLD)
        return self._reader._release([self.index] if verb == "Release" else [])

    def _send(self, verb: str, parts: Sequence[Any], timeout: float | None) -> None:
        if not parts:
            return
        outputs = self._connection.run(self._lease_op(verb, parts), timeout=timeout)
        if verb == "Ack" and len(outputs[0]):
            raise _errors.AbortedError(
                f"{self._reader._inputs['dataset']}: element {self.index} is not held: its lease "
                "ran out or was released, a copy of this object has acknowledged it, or the job "
                "was restored or has moved on"
            )

    def _note_settled(self, verb: str) -> None:
        super()._note_settled(verb)
        self._is_acknowledged |= verb == "Ack"
