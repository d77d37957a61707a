"""TensorFlow's own client against the daemon and against TensorFlow's own server."""

from __future__ import annotations

import contextlib
import tempfile
import time
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc

from benchmarks import servers, stores
from benchmarks.drivers import PythonDriver
from benchmarks.report import Report
from benchmarks.tables import BATCH, BATCH_SIZES
from benchmarks.turns import Contestant, race
from benchmarks.workload import WIDTH, Case, Keys, Layout, Rows
from tools.daemon import BIN, resident_bytes
from tools.ports import free_port


class Task(NamedTuple):
    port: int
    pid: int
    start_seconds: float
    idle_bytes: int


def start(stack: contextlib.ExitStack, is_ours: bool) -> Task:
    """Times a server from its launch until it answers TensorFlow's first call."""
    port = free_port()
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    flags = f"--listen=127.0.0.1:{port}", f"--data-dir={folder}", "--http=off", "--log-level=error"
    command = [str(BIN / "tensoryard-server"), *flags] if is_ours else servers.ps_command(port)
    began = time.perf_counter()
    process = stack.enter_context(servers.listening(command, port))
    while True:
        with (
            grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
            contextlib.suppress(grpc.RpcError),
        ):
            channel.unary_unary("/tensorflow.WorkerService/GetStatus", bytes, bytes)(b"")
            break
    seconds = time.perf_counter() - began
    time.sleep(0.5)
    return Task(port, process.pid, seconds, resident_bytes(process.pid))


def ways_to_find(
    stack: contextlib.ExitStack, job: str, task: Task, layout: Layout
) -> dict[str, Contestant]:
    """Fills one table on that task. All three ways read it."""
    import tensorflow as tf

    session = stores.TensorFlowStore(task.port, layout)
    stack.callback(session.close)
    stores.fill(session, layout)
    with tf.device(f"/job:{job}/task:0"):
        handle = tf.raw_ops.MutableHashTableOfTensorsV2(
            key_dtype=tf.int64,
            value_dtype=tf.float32,
            value_shape=[WIDTH],
            shared_name="rows",
        )
        # Beside the table, where TensorFlow's own table classes keep it.
        default = tf.convert_to_tensor([0.0] * WIDTH)

    def find(keys: Any) -> Any:
        return tf.raw_ops.LookupTableFindV2(table_handle=handle, keys=keys, default_value=default)

    # The reshape brings the rows to the client within the function, as a model's layers would.
    function = tf.function(
        lambda keys: tf.reshape(find(keys), [-1, WIDTH]),
        input_signature=[tf.TensorSpec([None], tf.int64)],
    )

    def way(look_up: Callable[[Keys], Rows]) -> Contestant:
        store = types.SimpleNamespace(find=look_up, insert=session.insert)
        return Contestant(PythonDriver(lambda: store, layout).time, task.pid)

    return {
        "Eager": way(lambda keys: find(keys).numpy()),
        "`tf.function`": way(lambda keys: function(keys).numpy()),
        "Session": way(session.find),
    }


def run(report: Report, rows: int, rounds: int) -> None:
    import tensorflow as tf

    with contextlib.ExitStack() as stack:
        tasks = {"tensoryard": start(stack, True), "TensorFlow": start(stack, False)}
        add = report.table(
            "An empty parameter server", "Server", "Seconds to start", "Resident MiB"
        )
        for name, task in tasks.items():
            add(name, f"{task.start_seconds:.2f}", f"{task.idle_bytes / 2**20:.0f}")

        addresses = [f"127.0.0.1:{task.port}" for task in tasks.values()]
        # TensorFlow's server insists on being the task that it was started as.
        cluster = {"yard": addresses[:1], "ps": addresses[1:]}
        tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(cluster))
        finds = {
            name: ways_to_find(stack, job, task, Layout(rows))
            for job, (name, task) in zip(cluster, tasks.items(), strict=True)
        }
        add = report.table("TensorFlow's client", "Client", "Keys a call", *tasks, "Lead")
        leads = {}
        for way in finds["tensoryard"]:
            contestants = {name: ways[way] for name, ways in finds.items()}
            for batch in BATCH_SIZES:
                results = race(contestants, Case("find", batch), rows, rounds)
                ours, theirs = (result.median for result in results.values())
                leads[way, batch] = theirs / ours
                add(
                    way,
                    f"{batch:,}",
                    *(result.cell() for result in results.values()),
                    f"{theirs / ours:.2f}x",
                )
            name = f"{way} lookup of 1,024 keys, times TensorFlow's server"
            if "function" not in way:  # Whose time is nearly all the client's.
                report.at_least(1.5, name, leads[way, BATCH])
    report.at_least(1, "The least lead over TensorFlow's server", min(leads.values()))
