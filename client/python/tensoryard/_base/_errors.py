"""One exception class for each gRPC status code, and the internal `Overdue`."""

from __future__ import annotations

from tensoryard._base._grpc import grpc


class Error(Exception):
    """The base of everything that this package raises.

    Attributes:
        code: The gRPC status code.
        op_index: In a batch, the index of the op that failed. None if no one op caused the error.
    """

    code: grpc.StatusCode = grpc.StatusCode.UNKNOWN
    op_index: int | None = None


class Overdue(Exception):
    """A wait has reached its deadline. Users get a DeadlineExceededError in its place."""


class CancelledError(Error):
    """The call was cancelled."""

    code = grpc.StatusCode.CANCELLED


class UnknownOutcomeError(Error):
    """A write may or may not have been applied: the disk failed, or a retry came too late."""

    code = grpc.StatusCode.UNKNOWN


class InvalidArgumentError(Error):
    """A wrong dtype, shape, name, attribute or input."""

    code = grpc.StatusCode.INVALID_ARGUMENT


class DeadlineExceededError(Error):
    """The timeout ran out.

    An op that timed out while waiting, such as a take, has changed nothing. If instead the daemon
    did not reply in time, a write may have been applied.
    """

    code = grpc.StatusCode.DEADLINE_EXCEEDED


class NotFoundError(Error):
    """The resource does not exist, or was deleted."""

    code = grpc.StatusCode.NOT_FOUND


class AlreadyExistsError(Error):
    """The name is taken, or a staging map already has the key."""

    code = grpc.StatusCode.ALREADY_EXISTS


class PermissionDeniedError(Error):
    """The caller lacks the right to make this call."""

    code = grpc.StatusCode.PERMISSION_DENIED


class ResourceExhaustedError(Error):
    """Over the message limit or the memory limit, or the disk is full."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class FailedPreconditionError(Error):
    """The resource or the client is not in a state that allows the call."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class AbortedError(Error):
    """A concurrent change interfered, a lease was lost, or a static table is not filled yet."""

    code = grpc.StatusCode.ABORTED


class OutOfRangeError(Error):
    """Past the end of something, such as a staging map that is closed and drained."""

    code = grpc.StatusCode.OUT_OF_RANGE


class UnimplementedError(Error):
    """The op does not exist, or is not supported for this resource."""

    code = grpc.StatusCode.UNIMPLEMENTED


class InternalError(Error):
    """A fault in the daemon or in gRPC."""

    code = grpc.StatusCode.INTERNAL


class UnavailableError(Error):
    """The daemon was out of reach until the timeout. A write may or may not have been applied."""

    code = grpc.StatusCode.UNAVAILABLE


class DataLossError(Error):
    """Stored data is damaged."""

    code = grpc.StatusCode.DATA_LOSS


class UnauthenticatedError(Error):
    """The daemon requires a token, and the client's is missing or unknown."""

    code = grpc.StatusCode.UNAUTHENTICATED


_CLASSES = {cls.code.value[0]: cls for cls in Error.__subclasses__()}

# Make tracebacks show the public names, such as `tensoryard.NotFoundError`.
for _class in (Error, *_CLASSES.values()):
    _class.__module__ = "tensoryard"


def from_status(code: int, message: str, op_index: int | None = None) -> Error:
    error = _CLASSES.get(code, Error)(message)
    error.op_index = op_index
    return error
