"""Starts TensorFlow's unmodified tf.data workers."""

import contextlib
import subprocess
import sys

import tensorflow as tf

service = tf.data.experimental.service
SCRIPT = """
import sys, tensorflow as tf
s = tf.data.experimental.service
worker = s.WorkerServer(s.WorkerConfig(sys.argv[1], heartbeat_interval_ms=500))
print(flush=True)
worker.join()
"""


@contextlib.contextmanager
def worker_processes(address, count):
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-c", SCRIPT, address]
        processes = [
            stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            for _ in range(count)
        ]
        for process in processes:
            stack.callback(process.kill)
        assert all(process.stdout.readline() for process in processes)
        yield processes


class Workers(contextlib.ExitStack):
    """Workers in this process, which start much sooner."""

    def __init__(self, address):
        super().__init__()
        self.address = address

    def add(self, **options):
        options = {"heartbeat_interval_ms": 200, "dispatcher_timeout_ms": 60_000} | options
        worker = service.WorkerServer(service.WorkerConfig(self.address, **options))
        self.callback(worker.stop)
        return worker


def served(address, dataset, mode="parallel_epochs", **options):
    """Elements come over gRPC, even from a worker in this process."""
    options = {"data_transfer_protocol": "grpc"} | options
    return dataset.apply(service.distribute(mode, f"grpc://{address}", **options))


def numbers(elements):
    return [int(element.numpy()) for element in elements]
