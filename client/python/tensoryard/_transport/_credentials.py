"""The client's token and TLS settings."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensoryard._base._errors import InvalidArgumentError
from tensoryard._base._grpc import grpc

FilePath = str | os.PathLike[str]


def _pem(what: str, given: FilePath | None) -> bytes | None:
    """Reads the file `given`, or else the one that $TENSORYARD_<WHAT> names, if any."""
    path = given or os.environ.get(f"TENSORYARD_{what.upper()}")
    try:
        text = Path(path).read_bytes() if path else None
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {what}: {error}") from None
    if text is not None and b"-----BEGIN " not in text:
        raise InvalidArgumentError(f"{what} must be a file in PEM")
    return text


@dataclasses.dataclass(frozen=True, repr=False)
class Credentials:
    """A token and TLS settings. Holds the PEM files' contents, so a pickled copy needs no files."""

    token: str
    tls: bool
    ca_cert: bytes | None
    client_cert: bytes | None
    client_key: bytes | None
    server_name: str

    @staticmethod
    def load(
        token: str | None,
        tls: bool | None,
        ca_cert: FilePath | None,
        client_cert: FilePath | None,
        client_key: FilePath | None,
        server_name: str | None,
    ) -> Credentials:
        """Checks the arguments and reads the files. None defaults to a $TENSORYARD_* variable."""
        if token is None:
            token = os.environ.get("TENSORYARD_TOKEN", "")
        if not isinstance(token, str) or not re.fullmatch(r"\s*[!-~]*\s*", token):
            raise InvalidArgumentError("a token must be a str of printable ASCII without spaces")
        if tls is False:
            if ca_cert or client_cert or client_key or server_name:
                raise InvalidArgumentError("tls=False contradicts the other arguments for TLS")
            return Credentials(token.strip(), False, None, None, None, "")
        ca, cert = _pem("ca_cert", ca_cert), _pem("client_cert", client_cert)
        key = _pem("client_key", client_key)
        if (cert is None) != (key is None):
            raise InvalidArgumentError("client_cert and client_key go together")
        name = server_name or os.environ.get("TENSORYARD_SERVER_NAME", "")
        switch = os.environ.get("TENSORYARD_TLS", "").lower() not in ("", "0", "false", "no", "off")
        uses_tls = bool(tls or switch or ca or cert or name)
        return Credentials(token.strip(), uses_tls, ca, cert, key, name)

    def open_channel(self, address: str, options: Sequence[tuple[str, Any]]) -> Any:
        """Opens a grpcio channel. The caller must add the token to each call's metadata."""
        if self.server_name:
            options = [*options, ("grpc.ssl_target_name_override", self.server_name)]
        if self.tls:
            keys = grpc.ssl_channel_credentials(self.ca_cert, self.client_key, self.client_cert)
            return grpc.secure_channel(address, keys, options)
        return grpc.insecure_channel(address, options)
