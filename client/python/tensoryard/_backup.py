"""Carries a backup between a file and the daemon, which alone knows its format."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tensoryard import _errors
from tensoryard._channel import SERVICE
from tensoryard._connection import Connection
from tensoryard._grpc import grpc
from tensoryard._infos import BackupInfo
from tensoryard._request_ids import Lane
from tensoryard._streams import StreamTimeout
from tensoryard.v1 import backups_pb2

_PART_BYTES = 512 << 10  # Fits the smallest message limit.


@contextlib.contextmanager
def _watched(call: Any, seconds: float, progress: threading.Event) -> Iterator[None]:
    """Ends `call` on leaving, or with StreamTimeout once `progress` is not set for `seconds`."""
    timed_out = False

    def watch() -> None:
        nonlocal timed_out
        while progress.wait(seconds):
            progress.clear()
            if call.done():
                return
        timed_out = True
        call.cancel()

    threading.Thread(target=watch, name="tensoryard-transfer", daemon=True).start()
    try:
        yield
    except (grpc.RpcError, grpc.FutureCancelledError):
        if timed_out:
            raise StreamTimeout from None
        raise
    finally:
        call.cancel()
        progress.set()


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes beside `path`, and takes that name if nothing fails."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise _errors.InvalidArgumentError(f"{path}: it exists, and is not a regular file")
    partial = target.with_name(f"{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Not every system can sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _info(proto: backups_pb2.BackupInfo) -> BackupInfo:
    return BackupInfo(proto.container, proto.resource_count, proto.file_bytes)


def backup(
    connection: Connection, container: str, path: str | os.PathLike[str], timeout: float | None
) -> BackupInfo:
    request = backups_pb2.BackupRequest(container=container).SerializeToString()

    def attempt(channel: Any, lane: Lane, seconds: float) -> BackupInfo:
        progress = threading.Event()
        with _replacing(Path(path)) as file:
            call = channel.unary_stream(SERVICE + "Backup")(request)
            with _watched(call, seconds, progress):
                for message in call:
                    part = backups_pb2.BackupResponse.FromString(message)
                    file.write(part.data)
                    progress.set()
        return _info(part.info)

    return connection.transfer(attempt, timeout)


def restore(
    connection: Connection, container: str, path: str | os.PathLike[str], timeout: float | None
) -> BackupInfo:
    def attempt(channel: Any, lane: Lane, seconds: float) -> BackupInfo:
        first = backups_pb2.RestoreRequest(container=container, id=lane.id).SerializeToString()
        progress = threading.Event()
        read_errors: list[Exception] = []

        def parts(file: BinaryIO) -> Iterator[bytes]:
            """Runs on a thread of grpcio's, which would only log an exception."""
            yield first
            try:
                while data := file.read(_PART_BYTES):
                    yield backups_pb2.RestoreRequest(data=data).SerializeToString()
                    progress.set()
            except (OSError, ValueError) as error:  # The second if the call has already ended.
                read_errors.append(error)

        with Path(path).open("rb") as file:
            call = channel.stream_unary(SERVICE + "Restore").future(parts(file))
            with _watched(call, seconds, progress):
                if call.exception() is not None and read_errors:
                    raise read_errors[0]
                return _info(backups_pb2.RestoreResponse.FromString(call.result()).info)

    return connection.transfer(attempt, timeout)
