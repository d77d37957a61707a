"""Speaks TensorFlow's eager and session protocols without TensorFlow."""

import functools
import itertools
import queue
import subprocess
import tempfile
from pathlib import Path

import grpc
import numpy as np
from google.protobuf import descriptor_pb2, message_factory

from tools.daemon import ROOT

EAGER = "tensorflow.eager.EagerService"
DEVICE = "/job:ps/replica:0/task:0/device:CPU:0"
ANONYMOUS = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"
DTYPES = {"float32": 1, "int32": 3, "int64": 9, "bool": 10}


@functools.cache
def _classes():
    """In a pool of their own, where they cannot clash with TensorFlow's."""
    with tempfile.TemporaryDirectory() as folder:
        flags = f"-I{ROOT}/protos", "--include_imports", f"-o{folder}/all"
        subprocess.run(["protoc", *flags, "tensorflow/eager/service.proto"], check=True)
        files = descriptor_pb2.FileDescriptorSet.FromString(Path(folder, "all").read_bytes())
    return message_factory.GetMessages(files.file)


def message(name, /, **fields):
    return _classes()[name](**fields)


def method_of(name):
    pool = _classes()["tensorflow.Nothing"].DESCRIPTOR.file.pool
    services = EAGER, "tensorflow.WorkerService", "tensorflow.MasterService"
    methods = (each for service in services for each in pool.FindServiceByName(service).methods)
    return next(method for method in methods if method.name == name)


def tensor(value):
    array = np.asarray(value, {int: "int32", float: "float32"}.get(type(value)))
    shape = {"axes": [{"size": size} for size in array.shape]}
    return {"dtype": DTYPES[array.dtype.name], "shape": shape, "content": array.tobytes()}


def array(proto):
    dtype = next(name for name, number in DTYPES.items() if number == proto.dtype)
    return np.frombuffer(proto.content, dtype).reshape([axis.size for axis in proto.shape.axes])


def attrs(**values):
    fields = {bytes: "string_value", int: "int_value", bool: "bool_value"}
    return {
        name: value if isinstance(value, dict) else {fields[type(value)]: value}
        for name, value in values.items()
    }


def node(name, op, *inputs, **values):
    return {"name": name, "op": op, "inputs": inputs, "attrs": attrs(**values)}


def constant(name, value, *controls):
    return node(name, "Const", *controls, value={"tensor": tensor(value)})


def function(name, nodes, arguments=(), results=()):
    signature = {
        "name": name,
        "inputs": [{"name": each} for each in arguments],
        "outputs": [{"name": f"r{i}"} for i in range(len(results))],
    }
    sources = {f"r{i}": source for i, source in enumerate(results)}
    return message(
        "tensoryard.v1.graph.Function", signature=signature, nodes=nodes, results=sources
    )


def transfer(name, sender=DEVICE):
    """The attributes of a _Send or _Recv."""
    return {"send_device": sender.encode(), "recv_device": b"to", "tensor_name": name.encode()}


def key_of(name, sender=DEVICE, iteration="0:0"):
    return f"{sender};{0:016x};to;{name};{iteration}".encode()


class Client:
    """Each RPC is a method that takes the request's fields. `start` gives a future instead."""

    def __init__(self, address):
        self.channel = grpc.insecure_channel(address)

    def __getattr__(self, name):
        return lambda **fields: self.start(name, **fields).result()

    def start(self, name, /, **fields):
        method = method_of(name)
        call = self.channel.unary_unary(
            f"/{method.containing_service.full_name}/{name}",
            response_deserializer=_classes()[method.output_type.full_name].FromString,
        )
        request = message(method.input_type.full_name, **fields)
        return call.future(request.SerializeToString(), timeout=20)

    def run_graph(self, nodes, *fetches, functions=(), **feeds):
        graph = message("tensoryard.v1.graph.Graph", nodes=nodes, library={"functions": functions})
        session = self.CreateSession(graph=graph.SerializeToString()).id
        fed = [{"name": name, "tensor": tensor(value)} for name, value in feeds.items()]
        try:
            reply = self.RunStep(session_id=session, feeds=fed, fetches=fetches)
        finally:
            self.CloseSession(id=session)
        return [array(each.tensor).tolist() for each in reply.fetched]


class Context:
    _ids = itertools.count(1)

    def __init__(self, client, peer="localhost:1", **fields):
        self.client, self.id, self.last_op = client, next(self._ids), 0
        jobs = [{"name": "ps", "addresses": {0: "x:1"}}, {"name": "peer", "addresses": {0: peer}}]
        placement = {"job": "ps", "cluster": {"jobs": jobs}}
        client.CreateContext(context_id=self.id, placement=placement, **fields)

    def op(self, name, *inputs, **values):
        """An item. Its inputs are items, whose first output it takes, or values."""
        self.last_op += 1
        sources = [
            {"output": {"op_id": each["run"]["id"]}}
            if isinstance(each, dict)
            else {"tensor": tensor(each)}
            for each in inputs
        ]
        return {
            "run": {"id": self.last_op, "name": name, "inputs": sources, "attrs": attrs(**values)}
        }

    def variable(self, name=ANONYMOUS, container=b""):
        layout = {"dtype": {"dtype": 3}, "shape": {"shape": {}}}
        return self.op("VarHandleOp", shared_name=name, container=container, **layout)

    def read(self, handle):
        return self.op("ReadVariableOp", handle, dtype={"dtype": 3})

    def enqueue(self, *items):
        return self.client.Enqueue(context_id=self.id, items=items)

    def fetch(self, item):
        self.enqueue(item, self.op("_Send", item, **transfer("fetched")))
        return array(self.client.RecvTensor(step_id=self.id, key=key_of("fetched")).tensor).tolist()

    def define(self, *arguments, **keywords):
        self.enqueue({"define": {"function": function(*arguments, **keywords).SerializeToString()}})

    def call(self, name, *inputs, step_id=0, results=0, inline=False):
        operation = (
            self.op(name, *inputs)["run"] | {"step_id": step_id} | ({"id": -1} if inline else {})
        )
        return self.client.start(
            "RunComponentFunction",
            context_id=self.id,
            operation=operation,
            output_indices=range(results),
        )

    def stream(self):
        """Gives a function that sends items, one a batch, and the call with their replies."""
        batches = queue.SimpleQueue()

        def send(*items):
            for item in items:
                batch = message("tensorflow.eager.Batch", context_id=self.id, items=[item])
                batches.put(batch.SerializeToString())

        start = self.client.channel.stream_stream(f"/{EAGER}/StreamingEnqueue")
        return send, start(iter(batches.get, None), timeout=20)
