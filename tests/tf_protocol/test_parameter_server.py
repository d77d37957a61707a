"""TensorFlow's door, with messages that its own client would not send or would time otherwise."""

import contextlib
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import tensoryard
from tests.support import tensorflow_wire as wire
from tests.support.credentials import write_tokens
from tests.support.polling import wait_until
from tests.support.raw_grpc import Code
from tests.support.tensorflow_wire import Client, Context, constant, function, node
from tools.daemon import Daemon

PEER = "/job:peer/replica:0/task:0/device:CPU:0"
INTS = {"dtypes": {"list": {"dtypes": [3]}}, "container": b"box", "shared_name": b"m"}


@pytest.fixture
def client(yard):
    return Client(yard.address)


@pytest.fixture
def context(client):
    opened = Context(client)
    yield opened
    client.CloseContext(context_id=opened.id)


@contextlib.contextmanager
def fails(code, text):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert (caught.value.code(), text in caught.value.details()) == (code, True), caught.value


def calls(name):
    return {"function": {"name": name}}


def loop(name, limit, *body):
    """Counts `name`/i from 0 to `limit`, which is outside of the loop."""
    frame = {"frame_name": name.encode()}
    return [
        constant(f"{name}/zero", 0, f"^{limit}"),
        node(f"{name}/enter", "Enter", f"{name}/zero", **frame),
        node(f"{name}/limit", "Enter", limit, is_constant=True, **frame),
        node(f"{name}/merge", "Merge", f"{name}/enter", f"{name}/next"),
        node(f"{name}/less", "Less", f"{name}/merge", f"{name}/limit"),
        node(f"{name}/switch", "Switch", f"{name}/merge", f"{name}/less"),
        node(f"{name}/i", "Identity", f"{name}/switch:1"),
        constant(f"{name}/one", 1, f"^{name}/i"),
        node(f"{name}/sum", "AddV2", f"{name}/i", f"{name}/one", *(f"^{each}" for each in body)),
        node(f"{name}/next", "NextIteration", f"{name}/sum"),
        node(name, "Exit", f"{name}/switch:0"),
    ]


@pytest.mark.parametrize("seed", range(30))
def test_a_random_graph_gives_what_python_computes(client, seed):
    chance, nodes = random.Random(seed), [node("x", "Placeholder")]

    def expression(source, value, depth):
        """Adds nodes that run only where `source` is live. Gives the last, and its value."""
        name = f"n{len(nodes)}"
        nodes.append(constant(f"{name}/k", k := chance.randrange(1, 6), f"^{source}"))
        kind = chance.choice(["add", "if", "loop"]) if depth else "add"
        if kind == "add":
            nodes.append(node(name, "AddV2", source, f"{name}/k"))
            return name, value + k
        if kind == "loop":
            nodes.append(node(f"{name}/n", "FloorMod", source, f"{name}/k"))
            inner, _ = expression(f"{name}/i", 0, depth - 1)
            nodes.extend(loop(name, f"{name}/n", inner))
            return name, value % k
        nodes.append(node(f"{name}/is", "Less", source, f"{name}/k"))
        nodes.append(node(f"{name}/fork", "Switch", source, f"{name}/is"))
        sides = []
        for side in (0, 1):
            nodes.append(node(f"{name}/{side}", "Identity", f"{name}/fork:{side}"))
            sides.append(expression(f"{name}/{side}", value, depth - 1))
        nodes.append(node(name, "Merge", sides[0][0], sides[1][0]))
        return name, sides[value < k][1]

    last, wanted = "x", (given := chance.randrange(8))
    for _ in range(3):
        last, wanted = expression(last, wanted, 4)
    chance.shuffle(nodes)
    assert client.run_graph(nodes, last, x=given) == [wanted]


def test_calls_and_functional_control_flow(client):
    three, pair = constant("three", 3), ("i", "total")
    functions = [
        function("below", [three, node("r", "Less", "i", "three:output:0")], pair, ["r:z:0"]),
        function("double", [node("r", "AddV2", "x", "x")], ["x"], ["r:z:0"]),
        function("same", [], ["x"], ["x"]),
        function(
            "body",
            [
                constant("one", 1),
                node("next", "AddV2", "i", "one:output:0"),
                node(
                    "r",
                    "Case",
                    "i",
                    "total",
                    branches={"list": {"functions": [{"name": "same"}, {"name": "double"}]}},
                ),
            ],
            pair,
            ["next:z:0", "r:output:0"],
        ),
    ]
    nodes = [
        constant("start", -1),
        node("w", "While", "start", "x", cond=calls("below"), body=calls("body")),
    ]
    assert client.run_graph(nodes, "w", "w:1", functions=functions, x=5) == [3, 40]


def test_a_seeded_op_goes_on_where_it_was_in_its_own_context(client, context):
    def draw(context):
        return context.fetch(context.op("RandomUniform", np.array([3]), seed=1, seed2=2))

    first, second = draw(context), draw(context)
    assert first != second
    assert draw(Context(client)) == first


def test_long_chains_and_loops_need_no_deep_stack(client):
    chain = [node(f"n{i + 1}", "Identity", f"n{i}") for i in range(9000)]
    assert client.run_graph([constant("n0", 30_000), *chain, *loop("l", "n9000")], "l") == [30_000]


NESTED = [
    function(f"f{i}", [node("n", "PartitionedCall", f=calls(f"f{i + 1}"))]) for i in range(200)
]
FRAME = {"frame_name": b"l"}
BAD_GRAPHS = {
    "depends on itself": [node("a", "Identity", "b"), node("b", "Identity", "a")],
    "no node gives": [node("a", "Identity", "nowhere")],
    "has no output 3": [node("a", "Identity", "one:3")],
    "takes 2 inputs": [node("a", "AddV2", "one")],
    "bool scalar": [node("a", "Switch", "one", "one")],
    "must be a resource": [node("a", "LookupTableSizeV2", "one")],
    "nothing enters": [node("a", "Exit", "one")],
    "inside a loop": [node("a", "Enter", "one", **FRAME)],
    "different loops": [node("in", "Enter", "one", **FRAME), node("a", "AddV2", "in", "one")],
    "its own results": [
        *loop("l", "one"),
        node("b", "Enter", "l", **FRAME),
        node("a", "Exit", "b"),
    ],
    "not taken": [
        constant("no", False),
        node("s", "Switch", "one", "no"),
        node("a", "Identity", "s:1"),
    ],
    "calls itself": [node("a", "PartitionedCall", f=calls("self"))],
    "no task with": [node("a", "_Recv", **wire.transfer("t", PEER))],
}


@pytest.mark.parametrize("fault", BAD_GRAPHS)
def test_a_bad_graph_is_refused_with_its_fault(client, fault):
    recursive = function("self", [node("n", "PartitionedCall", f=calls("self"))])
    with fails(Code.INVALID_ARGUMENT, fault):
        client.run_graph([constant("one", 1), *BAD_GRAPHS[fault]], "a", functions=[recursive])


def test_nesting_and_sizes_have_limits(client, context):
    with fails(Code.RESOURCE_EXHAUSTED, "at most 100 deep"):
        client.run_graph([node("a", "PartitionedCall", f=calls("f0"))], "a", functions=NESTED)
    enters = [node(f"e{i + 1}", "Enter", f"e{i}", **FRAME) for i in range(200)]
    with fails(Code.RESOURCE_EXHAUSTED, "at most 100 deep"):
        client.run_graph([constant("e0", 1), *enters], "e200")
    huge = {"dtype": 1, "shape": {"axes": [{"size": 1 << 40}]}, "floats": [1]}
    with fails(Code.RESOURCE_EXHAUSTED, "--memory-limit"):
        context.enqueue({"store": {"op_id": 1, "tensors": [huge]}})
    with fails(Code.INVALID_ARGUMENT, "at most 4096 items"):
        context.enqueue(*[{"sync": {}}] * 4097)


def test_a_loop_sends_under_tensorflows_keys(client, context):
    send = node("send", "_Send", "while/i", **wire.transfer("t"))
    context.define("f", [*loop("while", "n", "send"), send], ["n"])
    keys = [wire.key_of("t", iteration=f"6315961604705615773:{i}") for i in range(3)]
    early = client.start("RecvTensor", step_id=5, key=keys[1])
    context.call("f", 2, step_id=5).result()
    assert wire.array(early.result().tensor) == 1
    assert client.RecvTensor(step_id=5, key=keys[2]).is_dead
    context.enqueue({"end_step": {"step_id": 5}})
    late = client.start("RecvTensor", step_id=5, key=keys[0])
    while not late.done():
        context.enqueue({"end_step": {"step_id": 5}})
    with fails(Code.ABORTED, "step has ended"):
        late.result()


def test_a_component_waits_for_earlier_ops_but_not_for_ever(context):
    send, replies = context.stream()
    send(handle := context.variable(), context.op("AssignVariableOp", handle, 1))
    next(replies), next(replies)
    read = node("read", "ReadVariableOp", "v", dtype={"dtype": 3})
    context.define("f", [read, node("send", "_Send", "read:value:0", **wire.transfer("t"))], ["v"])
    on_its_way = context.op("AssignVariableOp", handle, 2)
    call = context.call("f", handle, step_id=1)
    time.sleep(0.2)
    send(on_its_way)
    call.result()
    assert wire.array(context.client.RecvTensor(step_id=1, key=wire.key_of("t")).tensor) == 2
    context.last_op += 1
    context.call("f", handle, step_id=2).result()
    replies.cancel()


def test_a_cancelled_stream_finishes_its_writes_and_takes_nothing(context, box):
    send, replies = context.stream()
    key, first = np.int64(1), np.array([0], "int32")
    send(context.op("OrderedMapUnstage", key, first, **INTS))
    wait_until(lambda: box.resources() and box.staging_map("m").describe().state["waiting"])
    send(handle := context.variable(b"v", b"box"), context.op("AssignVariableOp", handle, 5))
    send(context.op("OrderedMapStage", key, first, 7, **INTS))
    assert context.fetch(context.op("AddV2", 1, 2)) == 3
    time.sleep(0.2)
    replies.cancel()
    wait_until(lambda: len(box.staging_map("m")) == 1)
    assert box.variable("v").read() == 5


def test_writes_that_a_failure_drops_are_reported(context):
    context.enqueue(handle := context.variable(), context.op("AssignVariableOp", handle, 1))
    send, replies = context.stream()
    send(context.op("_Recv", **wire.transfer("t")), context.op("AssignVariableOp", handle, 2))
    time.sleep(0.3)
    context.enqueue({"end_step": {"step_id": context.id}})
    with fails(Code.ABORTED, "step has ended"):
        next(replies)
    with fails(Code.ABORTED, '"AssignVariableOp" was dropped'):
        context.enqueue({"sync": {}})
    assert context.fetch(context.read(handle)) == 1


def test_a_context_frees_all_that_it_held():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        client, idle = Client(daemon.address), yard.server_info().memory_used_bytes
        closed, silent = Context(client, view_id=1), Context(client, keep_alive_seconds=1)
        for context in (closed, silent):
            large = np.zeros(100_000, "int32")
            context.enqueue(
                handle := context.variable(), context.op("AssignVariableOp", handle, large)
            )
            context.enqueue(context.op("_Send", large, **wire.transfer("t")))
            context.define("f", [constant("c", large)], results=["c"])
            context.call("f", results=1).result()
        client.CloseContext(context_id=closed.id, view_id=0)
        assert client.KeepAlive(context_id=closed.id).view_id == 1
        client.CloseContext(context_id=closed.id, view_id=1)
        wait_until(lambda: yard.server_info().memory_used_bytes == idle)
        with fails(Code.ABORTED, "Connect to the cluster again"):
            silent.enqueue()


@contextlib.contextmanager
def task_at(host):
    """A task that gives 7 for every key. Gives its port, and the list of its calls."""
    asked, reply = [], wire.message("tensorflow.Transfer", tensor=wire.tensor(7))
    handler = grpc.unary_unary_rpc_method_handler(
        lambda request, _: asked.append(request) or reply.SerializeToString()
    )
    server = grpc.server(ThreadPoolExecutor(1))
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("tensorflow.WorkerService", {"RecvTensor": handler})]
    )
    port = server.add_insecure_port(f"{host}:0")
    server.start()
    yield port, asked
    server.stop(0).wait()


def test_it_dials_loopback_while_it_listens_there(client):
    with task_at("127.0.0.2") as (port, asked):
        context = Context(client, f"127.0.0.2:{port}")
        assert context.fetch(context.op("_Recv", **wire.transfer("t", PEER))) == 7
        assert wire.key_of("t", PEER) in asked[0]
    with fails(Code.FAILED_PRECONDITION, "cannot be reached"):
        context.enqueue(context.op("_Recv", **wire.transfer("t", PEER)))
    context = Context(client, "no port")
    with fails(Code.INVALID_ARGUMENT, "HOST:PORT"):
        context.enqueue(context.op("_Recv", **wire.transfer("t", PEER)))


def test_rights_cover_ops_functions_sessions_and_handles_by_value(tmp_path):
    flags = "--tensorflow-listen=127.0.0.1:0", "--tensorflow-rights=write:default,read:public"
    with Daemon(write_tokens(tmp_path / "tokens", root="admin:*"), *flags) as daemon:
        client = Client(daemon.announced("TensorFlow"))
        context = Context(client)
        with fails(Code.PERMISSION_DENIED, "ads"):
            context.enqueue(context.variable(b"v", b"ads"))
        context.enqueue(public := context.variable(b"v", b"public"))
        context.define("f", [constant("c", 1), node("set", "AssignVariableOp", "v", "c")], ["v"])
        with fails(Code.PERMISSION_DENIED, "public"):
            context.call("f", public).result()
        forged = context.op("VarIsInitializedOp")
        resource = {"device": wire.DEVICE, "container": "ads", "name": "v"}
        forged["run"]["inputs"] = [{"tensor": {"dtype": 20, "resources": [resource]}}]
        with fails(Code.PERMISSION_DENIED, "ads"):
            context.enqueue(forged)
        with fails(Code.PERMISSION_DENIED, "box"):
            client.run_graph([node("a", "OrderedMapSize", **INTS)], "a")
        with fails(Code.PERMISSION_DENIED, "admin"):
            client.Reset()


def test_a_stop_ends_waits_and_endless_loops():
    with Daemon() as daemon:
        context = Context(Client(daemon.address))
        context.define("f", [constant("n", 2**31 - 1), *loop("l", "n")])
        send, replies = context.stream()
        waits = [context.call("f"), context.client.start("RecvTensor", key=b"never")]
        endless = context.op("f")
        endless["run"]["is_function"] = True
        send(endless)
        time.sleep(0.5)
        assert context.fetch(context.op("AddV2", 1, 2)) == 3
        assert daemon.stop(signal.SIGTERM) == 0
        assert [wait.code() for wait in (*waits, replies)] == [Code.UNAVAILABLE] * 3
