"""Requests that are sent again."""

import threading

import grpc
import numpy as np
import pytest

import tensoryard
from tensoryard.v1 import backups_pb2, ops_pb2, resources_pb2, values_pb2
from tests.support.trainable_tables import make_table
from tools.daemon import Daemon

COUNTER = values_pb2.ResourceRef(container="box", name="counter")


@pytest.fixture
def daemon():
    with Daemon("--max-message-size=1MiB") as running:
        yield running


@pytest.fixture
def yard(daemon):
    with tensoryard.connect(daemon.address) as client:
        yield client


def send(daemon, method, request):
    with grpc.insecure_channel(daemon.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        call = channel.stream_unary(f"/tensoryard.v1.Tensoryard/{method}")
        return call(iter([request.SerializeToString()]))


def add_one(**request_id):
    one = values_pb2.Tensor(dtype=values_pb2.INT32, ints=[1])
    inputs = {"resource": ops_pb2.Input(resource=COUNTER), "value": ops_pb2.Input(tensor=one)}
    return ops_pb2.ExecuteRequest(
        ops=[ops_pb2.Op(op="AssignAddVariableOp", inputs=inputs)],
        id=ops_pb2.RequestId(client=b"me", **request_id),
    )


def test_a_repeated_lookup_does_not_undo_what_followed_it(daemon, box):
    table = make_table(box, width=20_000)  # Too large for its result to be kept.
    inputs = {
        "table_handle": ops_pb2.Input(resource=values_pb2.ResourceRef(container="box", name="t")),
        "keys": ops_pb2.Input(tensor=values_pb2.Tensor(dtype=values_pb2.INT64, ints=[1])),
    }
    request = ops_pb2.ExecuteRequest(
        ops=[ops_pb2.Op(op=op, inputs=inputs) for op in ("TableLookup", "LookupTableRemoveV2")],
        id=ops_pb2.RequestId(client=b"me", sequence=1),
    )
    assert send(daemon, "Execute", request) == send(daemon, "Execute", request)
    assert len(table) == 0


@pytest.mark.parametrize("between", ["nothing", "kill", "checkpoint and kill"])
def test_a_repeated_id_gets_the_first_answer_and_changes_nothing(
    daemon, yard, box, tmp_path, between
):
    counter = box.variable("counter", 0)
    box.backup(tmp_path / "b")
    for name in ("deleted", "reset", "restored"):
        yard.container(name).variable("v", 1)

    def named(client):
        return {"id": ops_pb2.RequestId(client=client, sequence=1)}

    victim = values_pb2.ResourceRef(container="deleted", name="v")
    file = (tmp_path / "b").read_bytes()
    requests = {
        "Execute": add_one(sequence=1),
        "DeleteResource": resources_pb2.DeleteResourceRequest(resource=victim, **named(b"a")),
        "ResetContainer": resources_pb2.ResetContainerRequest(container="reset", **named(b"b")),
        "Restore": backups_pb2.RestoreRequest(container="restored", data=file, **named(b"c")),
    }
    first = [send(daemon, method, request) for method, request in requests.items()]
    later = [yard.container(name).variable("v", 2) for name in ("deleted", "reset", "restored")]
    if "checkpoint" in between:
        yard.checkpoint()
    if "kill" in between:
        daemon.restart()
    assert [send(daemon, method, request) for method, request in requests.items()] == first
    assert counter.read() == 1
    assert [variable.read() for variable in later] == [2, 2, 2]


def test_a_retry_that_cannot_be_judged_is_not_run(daemon, box):
    counter = box.variable("counter", 0)
    send(daemon, "Execute", add_one(sequence=5, acknowledged=4))
    for request, code in (
        (add_one(sequence=4), grpc.StatusCode.UNKNOWN),
        (add_one(sequence=6, retry_age_micros=601_000_000), grpc.StatusCode.UNKNOWN),
        (add_one(sequence=6, retry_age_micros=2**64 - 1), grpc.StatusCode.UNKNOWN),
        (add_one(sequence=0), grpc.StatusCode.INVALID_ARGUMENT),
    ):
        with pytest.raises(grpc.RpcError) as failure:
            send(daemon, "Execute", request)
        assert failure.value.code() == code
    send(daemon, "Execute", add_one(sequence=6, retry_age_micros=599_000_000))
    assert counter.read() == 2


def test_an_id_that_is_reused_for_other_ops_is_refused(daemon, box):
    box.variable("counter", 0)
    request = add_one(sequence=1)
    send(
        daemon,
        "DeleteResource",
        resources_pb2.DeleteResourceRequest(resource=COUNTER, id=request.id),
    )
    spec = {"dtype": {"dtype": values_pb2.INT32}, "shape": {"shape": {}}}
    request.ops.insert(0, ops_pb2.Op(op="VarHandleOp", attrs=spec))
    request.ops[1].inputs["resource"].output.op = 0
    with pytest.raises(grpc.RpcError, match="had other ops"):
        send(daemon, "Execute", request)


def test_a_call_waits_for_a_restart_until_its_timeout(daemon, box):
    variable = box.variable("v", 1)
    daemon.stop()
    with pytest.raises(tensoryard.UnavailableError, match=daemon.address):
        variable.read(timeout=0.3)
    starter = threading.Timer(0.5, daemon.start)
    starter.start()
    variable.assign_add(1)
    starter.join()
    assert variable.read() == 2


@pytest.mark.slow
def test_paged_transfers_start_over_after_kills(daemon, yard, box, tmp_path):
    numbers = np.arange(500_000)
    table, variable = (
        box.table("t", key_dtype="int64", value_dtype="int64"),
        box.variable("v", numbers),
    )
    random = np.random.default_rng(1)

    def kill():
        for _ in range(15):
            threading.Event().wait(random.uniform(0.1, 0.4))
            daemon.restart()

    killer = threading.Thread(target=kill)
    killer.start()
    try:
        while killer.is_alive():
            numbers += 1
            variable.assign(numbers)
            assert np.array_equal(variable.read(), numbers)
            table.replace(numbers[:200_000], numbers[:200_000])
            assert np.array_equal(np.sort(table.export()[1]), numbers[:200_000])
            box.backup(tmp_path / "b")
            assert yard.container("copy").restore(tmp_path / "b").resource_count == 2
    finally:
        killer.join()


def test_a_streamed_import_says_that_a_restart_ended_it(daemon, box):
    table = box.table("t", key_dtype="int64", value_dtype="int64")
    table.insert([1], [1])

    def pages():
        yield [2], [2]
        daemon.restart()
        yield [3], [3]

    with pytest.raises(tensoryard.NotFoundError, match="can be started again"):
        table.replace_pages(pages())
    assert table.export()[0].tolist() == [1]


def read_then_add(**request_id):
    request = add_one(**request_id)
    inputs = {"resource": ops_pb2.Input(resource=COUNTER)}
    attrs = {"dtype": values_pb2.AttrValue(dtype=values_pb2.INT32)}
    read = ops_pb2.Op(op="ReadVariableOp", inputs=inputs, attrs=attrs)
    request.ops[0].inputs["value"].output.op = 0
    request.ops.insert(0, read)
    return request


def test_a_large_read_in_a_repeated_batch_gives_its_first_answer_or_unknown(daemon, box):
    counter = box.variable("counter", np.ones(50_000, np.int32))
    answers = [
        ops_pb2.ExecuteResponse.FromString(send(daemon, "Execute", read_then_add(sequence=1)))
        for _ in range(2)
    ]
    assert answers[0].results == answers[1].results
    daemon.restart()
    with pytest.raises(grpc.RpcError, match=r"(?s)UNKNOWN.*op 0 .ReadVariableOp.*was not kept"):
        send(daemon, "Execute", read_then_add(sequence=1))
    assert (counter.read() == 2).all()
