"""Transaction: several ops on one container that apply together or not at all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensoryard._api import _raw_ops
from tensoryard._api._batch import Batch, Pending, T
from tensoryard._base import _errors
from tensoryard._base._values import Handle
from tensoryard._protocol._framing import Reply
from tensoryard._resources._leased import Leased
from tensoryard._resources._resource import Call, Resource, command
from tensoryard._resources._staged import StagedTuple
from tensoryard._resources._variable import Variable
from tensoryard._transport._connection import Connection


class Transaction(Batch):
    """Ops that apply together or not at all. `Container.transaction` returns one.

    It has the methods of a Batch, and four more. The ops are sent when the `with` block ends, and
    none is sent if the block raises. Their arrays are copied when they are added. Each op sees the
    earlier ones' writes, and no other call sees only some of them. If an op has to wait, as `put`
    may, nothing applies until all can.

    After an error nothing has been applied, except that a timeout or an UnknownOutcomeError leaves
    that open, as for any call.
    """

    def __init__(
        self,
        connection: Connection,
        catalog: _raw_ops.OpCatalog,
        container: str,
        timeout: float | None,
    ) -> None:
        super().__init__(connection, catalog, timeout)
        self._container = container
        self._settlements: dict[int, tuple[Leased, str]] = {}  # A part and its verb, by its id.

    def ack(self, leased: Leased | Sequence[Leased]) -> None:
        """Acknowledges a leased tuple, batch of tuples or element, or a list of those.

        The transaction raises AbortedError if a lease has been lost or was acknowledged before. So
        its other ops apply at most once for each piece of work. If the transaction fails for any
        reason, the work's own `with` block or loop releases it instead of acknowledging it.
        """
        self._settle("Ack", leased)

    def release(self, leased: Leased | Sequence[Leased]) -> None:
        """Gives a leased tuple, batch of tuples or element back."""
        self._settle("Release", leased)

    def fill(self, leased: StagedTuple, values: Any, *, version: int | None = None) -> None:
        """Like `StagedTuple.fill`. The transaction raises AbortedError if the lease is lost."""
        self._check_connection(leased._connection, leased)
        self._add(leased._fill(values, version))
        self._settlements[id(leased)] = leased, "Fill"
        leased._transaction = "unsent"

    def expect(self, variable: Variable, value: Any) -> None:
        """Makes the transaction raise AbortedError unless the variable holds exactly `value`."""
        self._add(variable._update("ExpectVariableOp", value), variable)

    def run(self) -> None:
        try:
            super().run()
        finally:
            self._end()

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(error_type, error, traceback)
        self._end()

    def _end(self) -> None:
        for part, _ in self._settlements.values():
            part._transaction = "ended"

    def _settle(self, verb: str, leased: Leased | Sequence[Leased]) -> None:
        if isinstance(leased, (list, tuple)):
            for each in leased:
                self._settle(verb, each)
            return
        if not isinstance(leased, Leased) or not leased._lease_seconds:
            raise _errors.InvalidArgumentError(
                f"expected a tuple, batch or element taken with a lease, got {leased!r}"
            )
        # Skip only the tuples of a batch that this transaction settles itself. For any other that
        # has been settled, the daemon must refuse: the transaction's results may count it.
        parts = [part for part in leased._parts() if id(part) not in self._settlements]
        if parts:
            self._check_connection(leased._connection, leased)
            self._add(command(leased._lease_op(verb, parts)))
            for part in parts:
                self._settlements[id(part)] = part, verb
                part._transaction = "unsent"
        elif {self._settlements[id(part)][1] for part in leased._parts()} == {"Ack"}:
            raise _errors.InvalidArgumentError(
                f"the transaction acknowledges {leased!r} already; release a batch's bad tuples "
                "before you acknowledge the batch"
            )

    def _add(self, call: Call[T], resource: Resource | None = None) -> Pending[T]:
        for value in call.op.inputs.values():
            if isinstance(value, Handle) and (value.container or "default") != self._container:
                raise _errors.InvalidArgumentError(
                    f"{value} is not in the transaction's container, {self._container!r}"
                )
        call.op = call.op._replace(sharding=None, is_in_transaction=True)
        return super()._add(call, resource)

    def _send(self) -> Reply:
        reply = self._connection.execute(self._ops, self._timeout)
        if reply.error is not None:
            return reply
        if len(reply.outputs) != len(self._ops):
            raise _errors.UnimplementedError(
                "the daemon is too old to run a transaction, and ran nothing"
            )
        for part, verb in self._settlements.values():
            part._note_settled(verb)
        return reply
