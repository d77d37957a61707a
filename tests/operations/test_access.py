"""Tokens, and the rights that they give at every door."""

import base64
import json
import pickle
import re
import signal
import subprocess
import time

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pb2

import tensoryard
from tensoryard import data
from tensoryard.v1 import backups_pb2, ops_pb2, resources_pb2, values_pb2
from tests.support.credentials import token_of, write_tokens
from tests.support.daemons import fetch, run_server
from tests.support.polling import succeeds, wait_until
from tests.support.raw_grpc import SERVICE, Code, assign, request
from tests.support.resource_contents import everything
from tests.support.sample_state import create_all
from tools.daemon import BIN, ROOT, Daemon, clean_environment

RIGHTS = {
    "root": "admin:*",
    "reader": "read:ads",
    "writer": "write:ads",
    "owner": "admin:ads",
    "search": "admin:search* read:public",
}
INT64S = {"key_dtype": "int64", "value_dtype": "int64"}
Denied = tensoryard.PermissionDeniedError


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    tokens = write_tokens(tmp_path_factory.mktemp("access") / "tokens", **RIGHTS)
    tensorflow = "--tensorflow-listen=127.0.0.1:0", "--tensorflow-rights=read:public,write:search"
    with Daemon(
        tokens,
        *tensorflow,
        "--http=127.0.0.1:0",
        "--max-message-size=1MiB",
        "--quota=ads=1GiB,search*=1GiB",
    ) as running:
        running.tensorflow, running.page = map(running.announced, ("TensorFlow", "status page"))
        yield running


@pytest.fixture
def yard(daemon):
    with connect(daemon, "root") as client:
        yield client
        for container in client.containers():
            client.container(container.name).reset()
            client.container(container.name).set_durability(None)


def connect(daemon, name):
    return tensoryard.connect(daemon.address, token=token_of(name))


def call(address, method, message=b"", token=None):
    """Makes a call of any shape with one request. Gives its status code and first reply."""
    with grpc.insecure_channel(address) as channel:
        metadata = [("authorization", f"Bearer {token}")] if token else []
        try:
            return Code.OK, next(
                channel.stream_stream(method)(iter([message]), metadata=metadata, timeout=20)
            )
        except grpc.RpcError as error:
            return error.code(), error.details()


def served_methods(daemon, tmp_path):
    """By reflection, so that a new service is found too."""
    reflection = "/grpc.reflection.{}.ServerReflection/ServerReflectionInfo"
    _, services = call(daemon.address, reflection.format("v1"), b"\x3a\x00")
    assert call(daemon.address, reflection.format("v1alpha"), b"\x3a\x00") == (Code.OK, services)
    protos = [path.relative_to(ROOT / "protos") for path in (ROOT / "protos").rglob("*.proto")]
    subprocess.run(["protoc", f"-I{ROOT}/protos", f"-o{tmp_path}/all", *protos], check=True)
    files = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "all").read_bytes()).file
    known = {f"{file.package}.{each.name}": each for file in files for each in file.service}
    listed = {word.decode() for word in re.findall(rb"[a-z]+\.[\w.]+", services)}
    assert listed == set(known)
    return [
        f"/{name}/{method.name}" for name, service in known.items() for method in service.method
    ]


def test_every_rpc_but_health_and_reflection_needs_a_token(daemon, tmp_path):
    methods = served_methods(daemon, tmp_path)
    assert len(methods) > 25
    for method in methods:
        wanted = Code.OK if method.startswith("/grpc.") else Code.UNAUTHENTICATED
        for token in (None, token_of("nobody"), token_of("root")[:-1]):
            assert call(daemon.address, method, token=token)[0] == wanted, method


def test_no_rpc_parses_a_flood_of_fields(daemon, tmp_path):
    flood = b"\xfa\x01\x00" * 340_000  # Each would become a string.
    before = daemon.peak_resident_bytes()
    for method in served_methods(daemon, tmp_path):
        if not method.startswith("/grpc."):
            assert call(daemon.address, method, flood)[0] == Code.UNAUTHENTICATED, method
    assert daemon.peak_resident_bytes() < before + (12 << 20)
    with Daemon() as own:
        for method in ("/grpc.health.v1.Health/Check", SERVICE + "ListOps", SERVICE + "Backup"):
            code, details = call(own.address, method, flood * 4)
            assert (code, "1048576 protobuf fields" in details) == (Code.RESOURCE_EXHAUSTED, True)


def test_every_rpc_checks_its_container(daemon, yard, tmp_path):
    yard.container("ads").variable("v", 1)
    yard.container("ads").backup(tmp_path / "backup")
    ref = {"container": "ads", "name": "v"}
    read = {"op": "VarIsInitializedOp", "inputs": {"resource": {"resource": ref}}}
    # Each request, and the weakest token that may send it.
    cases = {
        "Execute": (ops_pb2.ExecuteRequest.FromString(request(read)), "reader"),
        "ListResources": (resources_pb2.ListResourcesRequest(container="ads"), "reader"),
        "DescribeResource": (resources_pb2.DescribeResourceRequest(resource=ref), "reader"),
        "DescribeContainer": (resources_pb2.DescribeContainerRequest(container="ads"), "reader"),
        "Backup": (backups_pb2.BackupRequest(container="ads"), "reader"),
        "TakeSnapshot": (backups_pb2.TakeSnapshotRequest(container="ads", name="s"), "writer"),
        "ListSnapshots": (backups_pb2.ListSnapshotsRequest(container="ads"), "reader"),
        "Rollback": (backups_pb2.RollbackRequest(container="ads", name="s"), "owner"),
        "DeleteSnapshot": (backups_pb2.DeleteSnapshotRequest(container="ads", name="s"), "writer"),
        "DeleteResource": (resources_pb2.DeleteResourceRequest(resource=ref), "writer"),
        "ResetContainer": (resources_pb2.ResetContainerRequest(container="ads"), "owner"),
        "ConfigureContainer": (resources_pb2.ConfigureContainerRequest(container="ads"), "owner"),
        "Restore": (backups_pb2.RestoreRequest(data=(tmp_path / "backup").read_bytes()), "owner"),
        "Checkpoint": (ops_pb2.ListOpsRequest(), "root"),
    }
    # These name no container, or are tested below.
    others = {"ExecuteStream", "OpenScope", "ListOps", "GetServerInfo", "ListContainers"}
    others |= {"DescribeCluster", "Rebalance", "Promote"}  # In tests/cluster/test_access.py.
    native = {
        each.removeprefix(SERVICE)
        for each in served_methods(daemon, tmp_path)
        if each.startswith(SERVICE)
    }
    assert native == {*cases, *others}
    ladder = ["search", "reader", "writer", "owner", "root"]
    for method, (message, weakest) in cases.items():
        names = ladder[: ladder.index(weakest) + 1]
        codes = [
            call(daemon.address, SERVICE + method, message.SerializeToString(), token_of(name))[0]
            for name in names
        ]
        assert codes == [Code.PERMISSION_DENIED] * (len(names) - 1) + [Code.OK], method


def sample_call(definition, places):
    """A complete call, whose resource inputs and attribute `container` name those containers."""
    plain = {
        "string": {"string_value": "x"},
        "string_list": {"string_list": {"values": ["x"]}},
        "int": {"int_value": 1},
        "float": {"float_value": 1},
        "bool": {"bool_value": False},
        "dtype": {"dtype": "INT64"},
        "shape": {"shape": {}},
        "dtype_list": {"dtype_list": {"values": ["INT64"]}},
    }
    op = ops_pb2.Op(op=definition.name)
    for attr in definition.attrs:
        if attr.name in places:
            op.attrs[attr.name].string_value = places[attr.name]
        elif attr.name == "shared_name":
            op.attrs[attr.name].string_value = "x"
        elif not attr.HasField("default_value"):
            op.attrs[attr.name].CopyFrom(values_pb2.AttrValue(**plain[attr.type]))
    for arg in definition.inputs:
        sources = {
            "resource": {"container": places.get(arg.name), "name": "x"},
            "tensor": {"dtype": "INT64", "ints": [1]},
            "tensor_list": {},
        }
        op.inputs[arg.name].CopyFrom(ops_pb2.Input(**{arg.type: sources[arg.type]}))
    return op


def run_as(daemon, name, *ops):
    message = ops_pb2.ExecuteRequest(ops=ops, timeout_micros=50_000).SerializeToString()
    reply = call(daemon.address, SERVICE + "ExecuteStream", message, token_of(name))[1]
    return ops_pb2.ExecuteResponse.FromString(reply).failure


def test_every_op_checks_each_container_that_it_names(daemon, yard):
    only_compute = set()
    for definition in yard.ops():
        places = [arg.name for arg in definition.inputs if arg.type == "resource"]
        places += [attr.name for attr in definition.attrs if attr.name == "container"]
        if not places and not definition.stateless:
            only_compute.add(definition.name)
        for place in places:
            op = sample_call(definition, dict.fromkeys(places, "search") | {place: "ads"})
            failure = run_as(daemon, "search", op)
            assert failure.code == Code.PERMISSION_DENIED.value[0], (definition.name, failure)
            assert '"ads"' in failure.message
        if places:
            failure = run_as(
                daemon, "reader", sample_call(definition, dict.fromkeys(places, "ads"))
            )
            # An op that opens is refused only once its arguments have passed.
            is_denied = failure.code == Code.PERMISSION_DENIED.value[0]
            assert is_denied == definition.writes or (definition.writes and failure.code), (
                definition.name
            )
            assert (
                is_denied
                or not any(arg.type == "resource" for arg in definition.inputs)
                or not definition.writes
            )
    assert only_compute == {
        *("BoostedTreesBucketize", "BoostedTreesMakeQuantileSummaries"),
        *("RandomStandardNormal", "RandomUniform", "RandomUniformInt", "TruncatedNormal"),
        *("SaveV2", "RestoreV2", "MergeV2Checkpoints"),  # Only TensorFlow's programs can run these.
    }
    assert yard.resources() == []


def test_a_handle_carries_no_right(daemon, yard):
    handle = yard.container("ads").variable("v", 1).handle
    with pytest.raises(Denied, match='right on container "ads", which the token of "search" lacks'):
        connect(daemon, "search").raw_ops.ReadVariableOp(resource=handle, dtype="int64")
    definitions = {op.name: op for op in yard.ops()}
    spell = sample_call(definitions["VarHandleOp"], {"container": "ads"})
    write = sample_call(definitions["AssignVariableOp"], {})
    write.inputs["resource"].output.op = 0
    failure = run_as(daemon, "reader", spell, write)
    assert (failure.code, failure.op_index) == (Code.PERMISSION_DENIED.value[0], 1)


def test_a_dataset_id_names_its_container(daemon):
    with pytest.raises(Denied, match='"ads"'):
        connect(daemon, "search").raw_ops.RegisterDatasetV2(
            dataset="", address="", protocol="", requested_dataset_id="ads/x"
        )


def test_a_reader_can_read_everything_and_change_nothing(daemon, yard):
    create_all(yard, yard.container("ads"))
    large = yard.container("ads").variable("large", np.arange(400_000)).read()
    yard.container("ads").table("t", **INT64S)
    before = everything(yard.container("ads"))
    reader = connect(daemon, "reader")
    ads = reader.container("ads")
    assert everything(ads) == before
    assert (ads.variable("large").read() == large).all()
    reader.raw_ops.MutableHashTableV2(**INT64S, container="ads", shared_name="t")
    for action in (
        lambda: ads.table("t", **INT64S).insert(1, 1),
        lambda: ads.table("new", **INT64S),
        lambda: ads.dataset("new", data.range(3)),
    ):
        with pytest.raises(Denied, match="write right"):
            action()
    assert everything(yard.container("ads")) == before


def test_listings_show_only_what_may_be_read(daemon, yard):
    for name in ("ads", "ads2", "public", "search", "search/x", "zoo"):
        yard.container(name).variable("v", 1)
    yard.container("empty").set_durability("sync")
    visible = ["public", "search", "search/x"]
    search = connect(daemon, "search")
    assert [each.name for each in search.containers()] == visible
    assert [each.handle.container for each in search.resources()] == visible
    assert [each.name for each in connect(daemon, "reader").containers()] == ["ads"]
    pages = search._connection.pages(
        resources_pb2.ListContainersRequest(page_size=1),
        resources_pb2.ListContainersResponse,
        None,
    )
    assert [page.next_page_token for page in pages] == ["public", "search", ""]
    report = json.loads(fetch(daemon.page + "/page/status.json", token_of("search"))[1])
    # A token's own failures repeat the names that it has sent.
    report["failures"] = [each for each in report["failures"] if '"search"' not in each["sender"]]
    for body in (str(report), fetch(daemon.page + "/metrics", token_of("search"))[1]):
        assert ("search*" in body, re.search(r"\bads\b|zoo", body)) == (True, None)
    assert fetch(daemon.page + "/page/status.json?container=ads", token_of("search"))[0] == 403


def test_http_needs_a_token_but_for_health(daemon):
    for path in ("/", "/metrics", "/page/status.json", "/page/status.js", "/unknown"):
        assert fetch(daemon.page + path)[0] == fetch(daemon.page + path, "wrong")[0] == 401
    assert fetch(daemon.page + "/healthz")[0] == fetch(daemon.page + "/readyz")[0] == 200
    password = base64.b64encode(f"anyone:{token_of('reader')}".encode()).decode()
    assert fetch(daemon.page, Authorization=f"Basic {password}")[0] == 200


def test_tensorflow_has_its_own_address_and_rights(daemon, yard):
    dispatcher = "/tensorflow.data.DispatcherService/"
    for name in ("ads", "public"):
        yard.container(name).dataset("d", data.range(3))
    code, details = call(daemon.address, dispatcher + "GetVersion", token=token_of("root"))
    assert (code, "--tensorflow-listen" in details) == (Code.UNAUTHENTICATED, True)
    for method in ("GetDataServiceMetadata", "DisableCompressionAtRuntime", "GetOrCreateJob"):
        assert (
            call(daemon.tensorflow, dispatcher + method, b"\n\x05ads/d")[0]
            == Code.PERMISSION_DENIED
        )
        assert call(daemon.tensorflow, dispatcher + method, b"\n\x08public/d")[0] == Code.OK
    for named in (b'"\x08public/e', b""):
        assert (
            call(daemon.tensorflow, dispatcher + "GetOrRegisterDataset", named)[0]
            == Code.PERMISSION_DENIED
        )
    assert call(daemon.tensorflow, SERVICE + "ListContainers")[0] == Code.UNIMPLEMENTED


def test_two_tokens_do_not_share_request_ids(daemon, yard):
    for name, container in (("writer", "ads"), ("search", "search")):
        op = assign(dtype="INT64", ints=[1])
        op["inputs"]["resource"] = {"resource": {"container": container, "name": "v"}}
        message = request(op, id={"client": "AA==", "sequence": 1})
        assert call(daemon.address, SERVICE + "Execute", message, token_of(name))[0] == Code.OK
    assert len(yard.resources()) == 2


def test_clients_take_a_token_from_the_environment(daemon, yard, monkeypatch):
    def cli(*arguments, **variables):
        environment = clean_environment() | variables
        return subprocess.run(
            [BIN / "tensoryard", "--address", daemon.address, *arguments],
            capture_output=True,
            text=True,
            env=environment,
        )

    yard.container("ads").variable("v", 7)
    assert cli("get", "ads/v", TENSORYARD_TOKEN=token_of("reader") + "\n").stdout == "7\n"
    assert "needs a token" in cli("ls").stderr
    assert cli("health").stdout.split() == ["status", "SERVING"]
    assert "does not know the token" in cli("health", "--token=wrong").stderr
    with pytest.raises(tensoryard.UnauthenticatedError, match="needs a token"):
        tensoryard.connect(daemon.address)
    monkeypatch.setenv("TENSORYARD_TOKEN", token_of("reader"))
    variable = tensoryard.connect(daemon.address).container("ads").variable("v")
    monkeypatch.delenv("TENSORYARD_TOKEN")
    assert pickle.loads(pickle.dumps(variable)).read() == 7


def test_tokens_are_reloaded_and_never_logged(tmp_path):
    path, log = tmp_path / "tokens", tmp_path / "log"
    flag = write_tokens(path, old="write:*")
    with log.open("w") as file, Daemon(flag, "--log-level=debug", stderr=file) as daemon:
        variable = connect(daemon, "old").container().variable("v", 1)
        write_tokens(path, old="read:*", new="write:*")
        wait_until(lambda: succeeds(lambda: connect(daemon, "new")))
        with pytest.raises(Denied):  # On the stream that it has open.
            variable.assign(2)
        with pytest.raises(Denied):
            variable.delete()
        assert re.search(r'DeleteResource .* PERMISSION_DENIED: .*"old"', log.read_text())
        daemon.process.send_signal(signal.SIGHUP)

        path.write_text(f"{token_of('new')} write:*\n")
        wait_until(lambda: "line 1" in log.read_text())
        time.sleep(0.3)
        assert variable.read() == 1

        write_tokens(path, new="write:*")
        wait_until(lambda: not succeeds(variable.read))
        with pytest.raises(tensoryard.UnauthenticatedError):
            variable.read()
        path.write_text("")
        wait_until(lambda: "nobody is let in" in log.read_text())
    assert "secret-of" not in log.read_text()


def test_a_token_file_may_be_typed_in_many_ways(tmp_path):
    a, b, c = map(token_of, "abc")
    text = (
        f'\ufeff# Ours\r\n\r\na\t{a}\tREAD:x\r\n "b","{b}","read:y,Write:x" # Why\r\nc;{c};read:x*'
    )
    (tmp_path / "tokens").write_bytes(text.encode())
    with Daemon(f"--tokens={tmp_path}/tokens") as daemon:
        connect(daemon, "b").container("x").variable("v", 1)
        assert [len(connect(daemon, name).resources()) for name in "abc"] == [1, 1, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a TOKEN", "line 1: expected a name, a token and its rights"),
        ("\nTOKEN a read:x", "line 2: the token, which comes second"),
        ("9f2c41d07be35a68c1f0 search-team-production read:x", "the name comes first"),
        ("a TOKEN x", "field 3: expected read:"),
        ("a TOKEN read:a*b", "field 3: expected read:"),
        ("a TOKEN read:", "field 3: expected read:"),
        ("a TOKEN read:x\nb TOKEN read:y", "line 2: an earlier line has the same token"),
        ("a\0 \0", "UTF-16"),
        (None, "cannot read"),
    ],
)
def test_a_bad_token_file_stops_the_start(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "tokens").write_text(text.replace("TOKEN", token_of("a")))
    result = run_server(
        f"--tokens={tmp_path}/tokens", f"--data-dir={tmp_path}/data", "--listen=127.0.0.1:0"
    )
    assert (result.returncode, cause in result.stderr, "secret-of" in result.stderr) == (
        1,
        True,
        False,
    )


@pytest.mark.parametrize("flag", ["--listen=0.0.0.0:0", "--listen=[::]:0", "--http=0.0.0.0:0"])
def test_listening_beyond_loopback_needs_tokens_or_a_flag(flag):
    # With this folder it fails before it listens.
    flags = "--listen=127.0.0.1:0", flag, "--data-dir=/dev/null/data"
    for variables in ({}, {"TENSORYARD_ALLOW_ANONYMOUS": "false"}):
        result = run_server(*flags, **variables)
        assert (result.returncode, "--allow-anonymous" in result.stderr) == (2, True)
    assert run_server(*flags, "--allow-anonymous").returncode == 1
    assert run_server(*flags, "--tokens=").returncode == 2
    for name in ("TENSORYARD_TLS_CLIENT_CA", "TENSORYARD_PEER_CA"):
        assert run_server(*flags, "--allow-anonymous", **{name: ""}).returncode == 2
