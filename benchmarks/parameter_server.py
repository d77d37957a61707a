"""TensorFlow's own client against the daemon and against TensorFlow's own server."""

from __future__ import annotations

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc
import numpy as np

from benchmarks import stores, turns
from benchmarks.report import Target, print_header, print_row
from tools.daemon import BIN, resident_bytes

Find = Callable[[stores.Keys], stores.Rows]


class Task(NamedTuple):
    port: int
    start_seconds: float
    idle_bytes: int


def start(stack: contextlib.ExitStack, is_ours: bool) -> Task:
    """Times a server from its launch until it answers TensorFlow's first call."""
    port = stores.free_port()
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    flags = f"--listen=127.0.0.1:{port}", f"--data-dir={folder}", "--http=off", "--log-level=error"
    command = [str(BIN / "tensoryard-server"), *flags] if is_ours else stores.ps_command(port)
    began = time.perf_counter()
    process = stack.enter_context(stores.listening(command, port))
    while True:
        with (
            grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
            contextlib.suppress(grpc.RpcError),
        ):
            channel.unary_unary("/tensorflow.WorkerService/GetStatus", bytes, bytes)(b"")
            break
    seconds = time.perf_counter() - began
    time.sleep(0.5)
    return Task(port, seconds, resident_bytes(process.pid))


def ways_to_find(stack: contextlib.ExitStack, job: str, port: int, rows: int) -> dict[str, Find]:
    """Fills one table on that task. All three ways read it."""
    import tensorflow as tf

    session = stores.TensorFlowStore(port)
    stack.callback(session.close)
    for keys in np.array_split(np.arange(rows), max(1, rows // 16384)):
        session.insert(keys, stores.rows_for(keys))
    with tf.device(f"/job:{job}/task:0"):
        handle = tf.raw_ops.MutableHashTableOfTensorsV2(
            key_dtype=tf.int64,
            value_dtype=tf.float32,
            value_shape=[stores.WIDTH],
            shared_name="rows",
        )
        # Beside the table, where TensorFlow's own table classes keep it.
        default = tf.convert_to_tensor([0.0] * stores.WIDTH)

    def find(keys: Any) -> Any:
        return tf.raw_ops.LookupTableFindV2(table_handle=handle, keys=keys, default_value=default)

    # The reshape brings the rows to the client within the function, as a model's layers would.
    function = tf.function(
        lambda keys: tf.reshape(find(keys), [-1, stores.WIDTH]),
        input_signature=[tf.TensorSpec([None], tf.int64)],
    )
    return {
        "Eager": lambda keys: find(keys).numpy(),
        "`tf.function`": lambda keys: function(keys).numpy(),
        "Session": session.find,
    }


def run(rows: int, rounds: int) -> list[Target]:
    import tensorflow as tf

    with contextlib.ExitStack() as stack:
        tasks = {
            "tensoryard": start(stack, True),
            f"TensorFlow {tf.__version__}": start(stack, False),
        }
        print_header("An empty parameter server:", "Server", "Seconds to start", "Resident MiB")
        for name, task in tasks.items():
            print_row(name, f"{task.start_seconds:.2f}", f"{task.idle_bytes / 2**20:.0f}")

        addresses = [f"127.0.0.1:{task.port}" for task in tasks.values()]
        # TensorFlow's server insists on being the task that it was started as.
        cluster = {"yard": addresses[:1], "ps": addresses[1:]}
        tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(cluster))
        finds = {
            name: ways_to_find(stack, job, task.port, rows)
            for job, (name, task) in zip(cluster, tasks.items(), strict=True)
        }
        random = np.random.default_rng(1)
        title = f"Median microseconds to find in {rows:,} rows of {stores.WIDTH} float32:"
        print_header(title, "Client", "Keys a call", *tasks, "Lead")
        leads = {}
        for way in finds["tensoryard"]:
            timers: dict[str, turns.Timer] = {
                name: functools.partial(turns.time_python, ways[way], None, random, rows)
                for name, ways in finds.items()
            }
            for batch in turns.BATCH_SIZES:
                ours, theirs = turns.race(timers, "find", batch, rounds).values()
                leads[way, batch] = theirs / ours
                print_row(
                    way, f"{batch:,}", f"{ours:,.0f}", f"{theirs:,.0f}", f"{theirs / ours:.2f}x"
                )
    return [
        *(
            Target(f"{way} lookup of 1,024 keys, times TensorFlow's server", lead, least=1.5)
            for (way, batch), lead in leads.items()
            if batch == turns.TARGET_BATCH
        ),
        Target("The least lead over TensorFlow's server", min(leads.values()), least=1),
    ]
