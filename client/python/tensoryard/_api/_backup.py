"""Streams a backup between a file and the daemon. Only the daemon knows the file's format."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tensoryard._base import _files
from tensoryard._base._errors import Overdue
from tensoryard._base._infos import BackupInfo
from tensoryard._protocol._request_ids import IdSequence
from tensoryard._protocol._transport import CallError
from tensoryard._transport._connection import Connection
from tensoryard._transport._grpcio import GrpcioChannel
from tensoryard.v1 import backups_pb2

_PART_BYTES = 512 << 10  # Fits the smallest message limit.


def _info(proto: backups_pb2.BackupInfo) -> BackupInfo:
    return BackupInfo(proto.container, proto.resource_count, proto.file_bytes)


def backup(
    connection: Connection, container: str, path: str | os.PathLike[str], timeout: float | None
) -> BackupInfo:
    request = backups_pb2.BackupRequest(container=container).SerializeToString()

    def attempt(channel: GrpcioChannel, ids: IdSequence, seconds: float) -> BackupInfo:
        with _files.replacing(Path(path)) as file:
            call = channel.stream("Backup", iter([request]))
            try:
                while (message := call.receive(seconds)) is not None:
                    part = backups_pb2.BackupResponse.FromString(message)
                    file.write(part.data)
            finally:
                call.cancel()
        return _info(part.info)

    return connection.transfer(attempt, timeout)


def restore(
    connection: Connection, container: str, path: str | os.PathLike[str], timeout: float | None
) -> BackupInfo:
    def attempt(channel: GrpcioChannel, ids: IdSequence, seconds: float) -> BackupInfo:
        first = backups_pb2.RestoreRequest(container=container, id=ids.id).SerializeToString()
        progress = time.monotonic()  # When the last part was sent.
        read_errors: list[Exception] = []

        def parts(file: BinaryIO) -> Iterator[bytes]:
            """Yields the requests. Saves read errors, which grpcio's thread would only log."""
            nonlocal progress
            yield first
            try:
                while data := file.read(_PART_BYTES):
                    yield backups_pb2.RestoreRequest(data=data).SerializeToString()
                    progress = time.monotonic()
            # ValueError: the call has ended and the file is closed.
            except (OSError, ValueError) as error:
                read_errors.append(error)

        with Path(path).open("rb") as file:
            call = channel.stream("Restore", parts(file))
            try:
                while (left := progress + seconds - time.monotonic()) > 0:
                    with contextlib.suppress(Overdue):
                        reply = call.receive(left) or b""
                        return _info(backups_pb2.RestoreResponse.FromString(reply).info)
                raise Overdue
            except CallError:
                if read_errors:
                    raise read_errors[0] from None
                raise
            finally:
                call.cancel()

    return connection.transfer(attempt, timeout)
