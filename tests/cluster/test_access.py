"""TLS and credentials between the daemons, and to etcd."""

import subprocess

import numpy as np
import pytest

import tensoryard
from tensoryard._base._grpc import grpc
from tests.cluster.flags import QUICK
from tests.support.credentials import Authority, token_of, write_tokens
from tests.support.polling import wait_until
from tools.cluster import Cluster, Etcd

ROWS = {"key_dtype": "int64", "value_dtype": "int64", "sharded": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("secured")


@pytest.fixture(scope="module")
def authority(folder):
    return Authority(folder / "authority")


@pytest.fixture(scope="module")
def cluster(folder, authority):
    """With mutual TLS and a credential on every connection."""
    cert, key = authority.issue("everyone")
    tls = f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={authority.cert}"
    etcd = Etcd(folder, *tls, "--client-cert-auth", "--bcrypt-cost=4", scheme="https")
    for command in ("user add root:secret", "user grant-role root root", "auth enable"):
        reach = f"--endpoints={etcd.address}", f"--cacert={authority.cert}", f"--cert={cert}"
        subprocess.run(["etcdctl", *reach, f"--key={key}", *command.split()], check=True)
    (folder / "login").write_text("root:secret\n")
    (folder / "token").write_text(token_of("daemons") + "\n")
    flags = [
        write_tokens(folder / "tokens", daemons="admin:*", ads="write:ads", reader="read:ads"),
        *(f"--tls-cert={cert}", f"--tls-key={key}", f"--tls-client-ca={authority.cert}"),
        *(f"--etcd-ca={authority.cert}", f"--etcd-cert={cert}", f"--etcd-key={key}"),
    ]
    with Cluster("", *QUICK, "--etcd-lease=30", *flags, folder=folder, etcd=etcd) as running:
        running.tls = {"ca_cert": authority.cert, "client_cert": cert, "client_key": key}
        running.client_flags = [f"--token={token_of('daemons')}"] + [
            f"--{name.replace('_', '-')}={path}" for name, path in running.tls.items()
        ]
        for shard in "aab":
            add(running, shard)
        running.wait_until_whole()
        yield running


def add(cluster, shard, login="login", token="token"):
    files = f"--etcd-login-file={cluster.folder / login}"
    return cluster.add(shard, files, f"--peer-token-file={cluster.folder / token}")


def connect(cluster, name, address=None):
    return tensoryard.connect(address or cluster.address, token=token_of(name), **cluster.tls)


def test_rights_hold_through_any_daemon(cluster):
    writer = connect(cluster, "ads")
    writer.container("ads").table("t", **ROWS).replace(np.arange(99), np.arange(99))
    for daemon in cluster.daemons:
        reader = connect(cluster, "reader", daemon.address)
        table = reader.container("ads").table("t", **ROWS)
        assert table.export()[1].sum() == table.find(np.arange(99)).sum() == 4851
        for denied in (
            lambda table=table: table.insert(np.arange(9), np.arange(9)),
            lambda table=table: table.replace([1], [1]),
            lambda reader=reader: reader.container("ads").table("new", **ROWS),
            lambda reader=reader: reader.container("ads").staging_map("new", ["int32"]),
            lambda reader=reader: reader.container("other").table("t"),
            writer.container("ads").reset,
        ):
            with pytest.raises(tensoryard.PermissionDeniedError):
                denied()
    for command in (["rebalance"], ["drain", "b"], ["promote", cluster.daemons[0].address]):
        flags = cluster.client_flags
        cluster.client_flags = [f"--token={token_of('ads')}", *flags[1:]]
        refusal = cluster.run("cluster", *command, check=False).stderr
        cluster.client_flags = flags
        assert "admin" in refusal


def test_only_an_administrator_may_act_as_a_daemon(cluster):
    files = [cluster.tls[name].read_bytes() for name in ("ca_cert", "client_key", "client_cert")]
    address = cluster.primary("a").address
    with grpc.secure_channel(address, grpc.ssl_channel_credentials(*files)) as channel:
        for method in ("Run", "Follow"):
            for name, message in (("ads", "admin"), ("nobody", "token")):
                call = channel.unary_unary(f"/tensoryard.cluster.Peer/{method}")
                with pytest.raises(grpc.RpcError, match=message) as error:
                    call(b"", metadata=[("authorization", f"Bearer {token_of(name)}")])
                assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_wrong_credentials_are_named(cluster):
    (cluster.folder / "wrong").write_text("root:" + "wrong" * 4)
    with add(cluster, "b", login="wrong") as daemon:
        yard = connect(cluster, "ads", daemon.address)

        def names_the_cause():
            with pytest.raises(tensoryard.Error) as raised:
                yard.container("ads").variable("v", 1, timeout=1)
            return "invalid user ID or password" in str(raised.value)

        wait_until(names_the_cause)  # etcd takes its time to check a password.
    with add(cluster, "b", token="wrong") as daemon:
        connect(cluster, "ads").container("ads").variable("v", 1)
        wait_until(lambda: daemon in cluster.with_role("b", "catching_up"))
        yard = connect(cluster, "ads", daemon.address)
        with pytest.raises(tensoryard.FailedPreconditionError, match="--peer-token"):
            yard.resources()
