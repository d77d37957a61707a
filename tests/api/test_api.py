"""The gRPC API as a client in any language meets it, with generated messages and nothing else."""

import random

import grpc
import numpy as np
import pytest

import tensoryard
from tensoryard.v1 import ops_pb2, resources_pb2, service_pb2
from tests.support.daemons import MESSAGE_LIMIT
from tests.support.polling import wait_until
from tests.support.raw_grpc import SERVICE, VARIABLE, Code, Stream, assign, execute, read, request
from tools.daemon import Daemon


@pytest.fixture
def channel(yard):
    with grpc.insecure_channel(yard.address) as opened:
        yield opened


def test_a_typed_tensor_comes_back_in_the_encoding_asked_for(channel):
    ops = assign(dtype="INT16", shape=[2], ints=[1, -2]), read("INT16")
    packed = np.array([1, -2], "<i2").tobytes()

    def reply(encoding):
        response = execute(channel, request(*ops, reply_encoding=encoding))
        return response.results[1].outputs[0].tensor, response.attachments

    assert reply("PACKED")[0].data == packed
    assert reply("TYPED")[0].ints == [1, -2]
    tensor, attachments = reply("ATTACHED")
    assert attachments[tensor.attachment] == packed


@pytest.mark.parametrize(
    ("op", "code", "text"),
    [
        ({"op": "Nope\n"}, Code.UNIMPLEMENTED, r'no op "Nope\n"'),
        ({"op": "é" * 100_000}, Code.UNIMPLEMENTED, "no op"),
        ({"op": "ReadVariableOp"}, Code.INVALID_ARGUMENT, "dtype is required"),
        (
            {**read("INT8"), "attrs": {"x": {"int_value": 1}}},
            Code.INVALID_ARGUMENT,
            'attribute "x"',
        ),
        (
            {**read("INT8"), "attrs": {"dtype": {"int_value": 1}}},
            Code.INVALID_ARGUMENT,
            "of type dtype",
        ),
        ({**read("INT8"), "inputs": {"resource": {}}}, Code.INVALID_ARGUMENT, "is empty"),
        (
            {**read("INT8"), "inputs": {"resource": {"output": {"op": 1}}}},
            Code.INVALID_ARGUMENT,
            "earlier",
        ),
        (assign(), Code.INVALID_ARGUMENT, "dtype must be set"),
        (assign(dtype="INT8", ints=[128]), Code.INVALID_ARGUMENT, "128 is out of range for int8"),
        (assign(dtype="INT8", floats=[1]), Code.INVALID_ARGUMENT, 'belong in "ints"'),
        (assign(dtype="INT8", shape=[2**50], ints=[1]), Code.INVALID_ARGUMENT, "got 1"),
        (assign(dtype="INT8", shape=[2**62, 4]), Code.INVALID_ARGUMENT, "2^56"),
        (assign(dtype="INT8", shape=[-1]), Code.INVALID_ARGUMENT, "negative"),
        (assign(dtype="INT32", data="AAA="), Code.INVALID_ARGUMENT, "takes 4 bytes, got 2"),
        (assign(dtype="INT8", data="AA==", ints=[0]), Code.INVALID_ARGUMENT, "just one"),
        (assign(dtype="STRING", data="/////w=="), Code.INVALID_ARGUMENT, "got 4"),
        (assign(dtype="INT8", attachment=0), Code.INVALID_ARGUMENT, "attachment 0 does not exist"),
    ],
)
def test_a_malformed_op_is_blamed_and_nothing_runs(channel, yard, op, code, text):
    with pytest.raises(grpc.RpcError) as caught:
        execute(channel, request(assign(dtype="INT8", ints=[1]), op))
    assert caught.value.code() == code
    assert text in caught.value.details()
    assert dict(caught.value.trailing_metadata())["tensoryard-failed-op"] == "1"
    assert yard.resources() == []


@pytest.mark.parametrize(
    ("message", "code"),
    [
        (b"\xff\xff\xff", Code.INVALID_ARGUMENT),
        (b"\x0a\x00" * 4097, Code.INVALID_ARGUMENT),
        (request(id={"client": "AAAA" * 20}), Code.INVALID_ARGUMENT),
        (b"\0" * (MESSAGE_LIMIT + 1), Code.RESOURCE_EXHAUSTED),
    ],
    ids=["garbage", "too many ops", "long client id", "too large"],
)
def test_a_bad_message_is_refused(channel, message, code):
    with pytest.raises(grpc.RpcError) as caught:
        execute(channel, message)
    assert caught.value.code() == code


def test_mutated_messages_get_an_answer_and_no_internal_error(channel):
    valid = request(assign(dtype="STRING", shape=[2], strings=["a", "b"]), read("STRING"))
    generator = random.Random(1)
    codes = set()
    for _ in range(1500):
        message = bytearray(valid)
        for _ in range(generator.randint(1, 3)):
            message[generator.randrange(len(message))] = generator.choice([0, 1, 7, 127, 255])
        call = channel.unary_unary(SERVICE + "Execute").future(bytes(message), timeout=20)
        codes.add(call.code())
    assert {Code.OK, Code.INVALID_ARGUMENT} <= codes
    assert not codes & {Code.INTERNAL, Code.UNKNOWN, Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED}


def test_a_stream_tags_its_replies_keeps_writes_in_order_and_outlives_failures(channel, box):
    stream = Stream(channel)
    for tag in range(3000):
        op = {"op": "Nope"} if tag == 5 else assign(dtype="INT64", ints=[tag])
        stream.requests.put(request(op, tag=tag))
    stream.requests.put(request(cancel=True, tag=9999))
    stream.requests.put(None)
    replies = {reply.tag: reply for reply in map(ops_pb2.ExecuteResponse.FromString, stream.call)}
    assert sorted(replies) == list(range(3000))
    assert [tag for tag, reply in replies.items() if reply.HasField("failure")] == [5]
    assert replies[5].failure.code == Code.UNIMPLEMENTED.value[0]
    assert box.variable("v").read() == 2999


@pytest.mark.parametrize("stop", ["cancel", "timeout"])
def test_a_long_request_holds_up_no_other_and_can_be_stopped_alone(channel, box, stop):
    box.variable("v", dtype="int8", shape=[64 << 20])
    everything = {
        name: {"tensor": {"dtype": "INT32", "shape": [0]}} for name in ("begin", "end", "strides")
    }
    one = {"tensor": {"dtype": "INT8", "ints": [1]}}
    fill = {
        "op": "ResourceStridedSliceAssign",
        "inputs": {"ref": VARIABLE, "value": one, **everything},
    }
    stream = Stream(channel)
    stream.requests.put(
        request(*[fill] * 4000, tag=1, timeout_micros=1_000_000 * (stop == "timeout"))
    )
    stream.requests.put(request(tag=2))
    assert stream.receive().tag == 2
    if stop == "cancel":
        stream.requests.put(request(cancel=True, tag=1))
    reply = stream.receive()
    assert (
        reply.failure.code
        == (Code.CANCELLED if stop == "cancel" else Code.DEADLINE_EXCEEDED).value[0]
    )
    assert reply.failure.op_index == len(reply.results) < 4000


def test_a_client_that_stops_reading_cannot_pile_up_replies(channel, yard, box):
    table = box.table("t", key_dtype="int64", value_dtype="int8", value_shape=[500_000])
    inputs = {
        "table_handle": {"resource": {"container": "box", "name": "t"}},
        "keys": {"tensor": {"dtype": "INT64", "ints": [1]}},
    }
    stream = Stream(channel)
    for tag in range(3000):  # 1.5 GB of replies, which is more than the daemon may hold.
        find = {"op": "LookupTableFindV2", "inputs": inputs}
        stream.requests.put(request(find, tag=tag, reply_encoding="ATTACHED"))
    wait_until(lambda: yard.server_info().memory_used_bytes > 4 << 20)
    for _ in range(100):
        assert len(table) == 0
        assert yard.server_info().memory_used_bytes < 40 << 20
    stream.call.cancel()
    wait_until(lambda: yard.server_info().memory_used_bytes < 1 << 20)


def test_a_private_table_needs_a_scope_and_goes_with_it(channel, yard):
    dtypes = {"key_dtype": {"dtype": "INT64"}, "value_dtype": {"dtype": "INT64"}}
    create = {"op": "MutableHashTable", "attrs": dtypes}
    with pytest.raises(grpc.RpcError, match="OpenScope"):
        execute(channel, request(create))
    call = channel.unary_stream(SERVICE + "OpenScope")(b"")
    scope = service_pb2.OpenScopeResponse.FromString(next(call)).scope
    assert (
        execute(channel, request(create, scope=scope)).results[0].outputs[0].resource.scope == scope
    )
    assert yard.resources() == []
    used = yard.server_info().memory_used_bytes
    call.cancel()
    wait_until(lambda: yard.server_info().memory_used_bytes < used - 16_000)  # An empty table.


def test_listings_come_in_pages(channel, yard):
    names = [(container, name) for container in ("a", "a/b", "b") for name in ("x", "x/y")]
    for container, name in names:
        yard.container(container).variable(name, 1)
        yard.container(container).table(name, key_dtype="int64", value_dtype="int64")

    def pages(method, **fields):
        message = getattr(resources_pb2, method + "Request")(**fields)
        while True:
            reply = channel.unary_unary(SERVICE + method)(message.SerializeToString())
            page = getattr(resources_pb2, method + "Response").FromString(reply)
            yield page
            if not page.next_page_token:
                return
            message.page_token = page.next_page_token

    listed = [[i.resource for i in page.resources] for page in pages("ListResources", page_size=5)]
    assert list(map(len, listed)) == [5, 5, 2]
    assert [(r.container, r.name, r.kind) for page in listed for r in page] == [
        (*name, kind) for name in names for kind in ("table", "variable")
    ]
    assert [len(p.resources) for p in pages("ListResources", container="a/b", page_size=2)] == [
        2,
        2,
    ]
    assert [[c.name for c in p.containers] for p in pages("ListContainers", page_size=2)] == [
        ["a", "a/b"],
        ["b"],
    ]
    with pytest.raises(grpc.RpcError, match="page_token"):
        next(pages("ListResources", page_token="junk"))


def test_an_attachment_serves_one_tensor(channel):
    op = assign(dtype="INT8", attachment=0)
    with pytest.raises(grpc.RpcError, match="belongs to another tensor"):
        execute(channel, request(op, op, attachments=["AA=="]))


def test_inline_tensors_count_toward_the_memory_limit():
    with (
        Daemon("--memory-limit=16MiB", "--max-message-size=16MiB") as daemon,
        grpc.insecure_channel(daemon.address) as own,
    ):
        stream = Stream(own)
        numbers = ops_pb2.ExecuteRequest.FromString(request(assign(dtype="INT8"), tag=1))
        numbers.ops[0].inputs["value"].tensor.ints.extend([0] * 2_000_000)
        stream.requests.put(numbers.SerializeToString())
        refusal = stream.receive()
        assert (refusal.tag, refusal.failure.code) == (1, Code.RESOURCE_EXHAUSTED.value[0])

        tensoryard.connect(daemon.address).container("box").variable(
            "v", dtype="int8", shape=7 << 20
        )
        stream.requests.put(request(read("INT8")))
        assert "memory limit" in stream.receive().failure.message
