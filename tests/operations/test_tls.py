"""TLS and mutual TLS, on both ports."""

import contextlib
import random
import shutil
import ssl
import subprocess

import numpy as np
import pytest
import safetensors.numpy

import tensoryard
from tensoryard._transport._blocking_transport import _socket_opener
from tensoryard._transport._credentials import Credentials
from tests.support.credentials import Authority
from tests.support.daemons import fetch, run_server
from tests.support.polling import succeeds, wait_until
from tests.support.raw_grpc import request
from tests.support.relay import Relay
from tools.daemon import BIN, Daemon, clean_environment

IDENTITY = "client_cert", "client_key"


@pytest.fixture
def ours(tmp_path):
    return Authority(tmp_path / "ours")


@pytest.fixture
def theirs(tmp_path):
    return Authority(tmp_path / "theirs")


def gets_in(daemon, **files):
    """The Python and C++ clients must agree."""
    python = succeeds(
        lambda: tensoryard.connect(daemon.address, connect_timeout=0.7, **files).containers()
    )
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in files.items()]
    command = [BIN / "tensoryard", "--address", daemon.address, "--timeout=0.7", *flags, "ls"]
    assert python == (
        subprocess.run(command, env=clean_environment(), capture_output=True).returncode == 0
    )
    return python


def trusting(authority, *identity):
    context = ssl.create_default_context(cafile=authority.cert)
    if identity:
        context.load_cert_chain(*identity)
    return context


def test_a_client_checks_the_daemon(ours, theirs, tmp_path):
    with Daemon(*ours.server_flags(), "--http=127.0.0.1:0") as daemon:
        assert gets_in(daemon, ca_cert=ours.cert)
        assert gets_in(daemon, ca_cert=ours.cert, server_name="localhost")
        assert not gets_in(daemon, ca_cert=ours.cert, server_name="another")
        assert not gets_in(daemon, ca_cert=theirs.cert)
        assert not gets_in(daemon)
        with pytest.raises(tensoryard.UnavailableError, match=r"(?i)certificate.verify"):
            tensoryard.connect(daemon.address, ca_cert=theirs.cert, connect_timeout=0.5)
        for path, cause in ((theirs.cert, "verify"), (ours.folder / "ca.key", "a certificate")):
            flags = f"--address={daemon.address}", "--timeout=0.5", f"--ca-cert={path}"
            result = subprocess.run([BIN / "tensoryard", *flags, "ls"], capture_output=True)
            assert cause in result.stderr.decode().splitlines()[-1].lower()
        box = tensoryard.connect(daemon.address, ca_cert=ours.cert, token="unasked").container()
        box.variable("v", 1)
        box.backup(tmp_path / "backup")
        assert box.restore(tmp_path / "backup").resource_count == 1
        assert fetch(daemon.announced("status page") + "/metrics", context=trusting(ours))[0] == 200


def test_with_mutual_tls_the_daemon_checks_a_client(ours, theirs):
    with Daemon(
        *ours.server_flags(), f"--tls-client-ca={ours.cert}", "--http=127.0.0.1:0"
    ) as daemon:
        page = daemon.announced("status page")
        for identity, is_trusted in (
            (ours.issue("a"), True),
            (theirs.issue("a"), False),
            ((), False),
        ):
            files = dict(zip(IDENTITY, identity, strict=False))
            assert gets_in(daemon, ca_cert=ours.cert, **files) == is_trusted
            assert fetch(page + "/metrics", context=trusting(ours, *identity))[0] == (
                200 if is_trusted else 403
            )
        assert fetch(page + "/readyz", context=trusting(ours))[0] == 200


def own_stream(daemon, **files):
    """Returns the reply to an empty request, on a connection that grpcio has no part in."""
    given = dict.fromkeys(("ca_cert", "client_cert", "client_key", "server_name")) | files
    opener = _socket_opener(daemon.address, Credentials.load("", None, **given), suspends=False)
    with contextlib.closing(opener(20)) as stream:
        stream.send([request(tag=7)])
        return bytes(stream.receive(may_spin=False))


def test_the_clients_own_connections_check_as_much(ours, theirs):
    with Daemon(*ours.server_flags(), f"--tls-client-ca={ours.cert}") as daemon:
        trusted = {"ca_cert": ours.cert} | dict(zip(IDENTITY, ours.issue("a"), strict=True))
        assert own_stream(daemon, **trusted) == b"\x10\x07"
        for change in (
            {"ca_cert": theirs.cert},
            {"server_name": "another"},
            dict(zip(IDENTITY, theirs.issue("a"), strict=True)),
            dict.fromkeys(IDENTITY),
        ):
            with pytest.raises(ConnectionError):
                own_stream(daemon, **(trusted | change))


def test_messages_of_any_size_survive_any_division_into_packets(ours, tmp_path):
    chance = random.Random(1)
    with (
        Daemon(*ours.server_flags()) as daemon,
        contextlib.closing(
            Relay(daemon.address, lambda: chance.choice([3, 900, 1 << 16]))
        ) as relay,
        tensoryard.connect(relay.address, ca_cert=ours.cert) as yard,
    ):
        for size in [0, 1, 6 << 20, *(int(2 ** chance.uniform(2, 19)) for _ in range(30))]:
            value = np.random.default_rng(size).integers(0, 256, size, np.uint8)
            assert np.array_equal(yard.container().variable(f"v{size}", value).read(), value)
        # The C++ client sends and gets these in several pages.
        rows = np.random.default_rng(1).random((40_000, 64), np.float32)
        np.save(tmp_path / "in.npy", rows)
        cli = [BIN / "tensoryard", f"--address={relay.address}", f"--ca-cert={ours.cert}"]
        for step in (["import", "c/t", "in.npy"], ["export", "c/t", "out.safetensors"]):
            subprocess.run([*cli, *step], cwd=tmp_path, env=clean_environment(), check=True)
        out = safetensors.numpy.load_file(tmp_path / "out.safetensors")
        assert np.array_equal(out["values"], rows[out["keys"]])
        assert len(out["keys"]) == len(rows)
        assert yard._connection._caller._outages == 0
        assert relay.our_connections >= 3


def test_a_renewed_certificate_is_taken_up_once_its_key_is_there(ours, theirs, tmp_path):
    log = tmp_path / "log"
    with (
        log.open("w") as file,
        Daemon(*ours.server_flags(), "--http=127.0.0.1:0", stderr=file) as daemon,
    ):
        page = daemon.announced("status page")
        connected = tensoryard.connect(daemon.address, ca_cert=ours.cert)
        cert, key = theirs.issue("server")
        shutil.copy(cert, ours.folder)
        wait_until(lambda: "stays in force" in log.read_text())
        assert gets_in(daemon, ca_cert=ours.cert)
        assert "tensoryard_secrets_stale 1" in fetch(page + "/metrics", context=trusting(ours))[1]
        shutil.copy(key, ours.folder)
        wait_until(lambda: succeeds(lambda: fetch(page, context=trusting(theirs))))
        assert gets_in(daemon, ca_cert=theirs.cert)
        assert connected.containers() == []


def test_bad_files_stop_the_start(ours, tmp_path):
    cert, key = ours.server_flags()
    rest = f"--data-dir={tmp_path}/data", "--listen=127.0.0.1:0"
    expire = "-in", ours.folder / "server.crt", "-key", ours.folder / "server.key", "-days", "-1"
    subprocess.run(["openssl", "x509", *expire, "-out", tmp_path / "old.crt"], check=True)
    for flags, code, cause in (
        ([f"--tls-cert={tmp_path}/old.crt", key], 1, "expired at"),
        ([cert], 2, "--tls-key"),
        ([cert, f"--tls-key={ours.issue('other')[1]}"], 1, "do not match"),
        ([cert, key, "--tls-client-ca=/dev/null"], 1, "holds no certificate"),
        ([cert, key, "--tls-client-ca=/dev/zero"], 1, "is over 1.0 MiB"),
    ):
        result = run_server(*flags, *rest)
        assert (result.returncode, cause in result.stderr) == (code, True), result.stderr
