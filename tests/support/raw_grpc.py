"""Builds and sends requests with grpcio and the generated messages, without the Python client."""

import queue

import grpc
from google.protobuf import json_format

from tensoryard.v1 import ops_pb2

SERVICE = "/tensoryard.v1.Tensoryard/"
Code = grpc.StatusCode
VARIABLE = {"resource": {"container": "box", "name": "v"}}


def request(*ops, **fields):
    return json_format.ParseDict(
        {"ops": ops, **fields}, ops_pb2.ExecuteRequest()
    ).SerializeToString()


def execute(channel, message):
    return ops_pb2.ExecuteResponse.FromString(channel.unary_unary(SERVICE + "Execute")(message))


def assign(**tensor):
    return {"op": "AssignVariableOp", "inputs": {"resource": VARIABLE, "value": {"tensor": tensor}}}


def read(dtype):
    return {
        "op": "ReadVariableOp",
        "inputs": {"resource": VARIABLE},
        "attrs": {"dtype": {"dtype": dtype}},
    }


class Stream:
    def __init__(self, channel):
        self.requests = queue.SimpleQueue()
        self.call = channel.stream_stream(SERVICE + "ExecuteStream")(iter(self.requests.get, None))

    def receive(self):
        return ops_pb2.ExecuteResponse.FromString(next(self.call))
