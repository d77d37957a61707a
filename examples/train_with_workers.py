"""Trains user and item embeddings with ParameterServerStrategy and two workers.

Nothing here knows of tensoryard: the first argument is the address of the `ps`, and with
`tensorflow` in its place the example starts one of TensorFlow's own.
"""

from __future__ import annotations

import contextlib
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

USERS, ITEMS, RANK, BATCH, STEPS = 200, 100, 4, 2048, 400
TASK = """
import tensorflow as tf
tf.distribute.Server({cluster}, job_name={job!r}, task_index={index}).join()
"""


def free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def running(cluster: dict[str, list[str]], job: str, index: int) -> Iterator[None]:
    script = TASK.format(cluster=cluster, job=job, index=index)
    process = subprocess.Popen([sys.executable, "-c", script])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def train(cluster: dict[str, list[str]]) -> None:
    random = np.random.default_rng(0)
    tastes, traits = random.normal(size=(USERS, RANK)), random.normal(size=(RANK, ITEMS))
    ratings = (tastes @ traits + random.normal(0, 0.1, (USERS, ITEMS))).astype(np.float32)

    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(cluster), rpc_layer="grpc"
    )
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    tf.keras.utils.set_random_seed(0)
    with strategy.scope():
        users, items = (tf.keras.layers.Embedding(count, RANK) for count in (USERS, ITEMS))
        users.build(None)
        items.build(None)
        weights = [*users.trainable_variables, *items.trainable_variables]
        optimizer = tf.keras.optimizers.Adagrad(0.3)
        optimizer.build(weights)

    def loss(user_ids: Any, item_ids: Any) -> Any:
        wanted = tf.gather_nd(ratings, tf.stack([user_ids, item_ids], 1))
        return tf.reduce_mean((tf.reduce_sum(users(user_ids) * items(item_ids), 1) - wanted) ** 2)

    def replica_step(number: Any) -> None:
        user_ids = tf.random.stateless_uniform([BATCH], [number, 0], 0, USERS, tf.int32)
        item_ids = tf.random.stateless_uniform([BATCH], [number, 1], 0, ITEMS, tf.int32)
        with tf.GradientTape() as tape:
            total = loss(user_ids, item_ids) * BATCH
        optimizer.apply_gradients(zip(tape.gradient(total, weights), weights, strict=True))

    step = tf.function(lambda number: strategy.run(replica_step, (number,)))
    everything = np.indices((USERS, ITEMS), np.int32).reshape(2, -1)
    print(f"loss before: {float(loss(*everything)):.4f}")
    for number in range(STEPS):
        coordinator.schedule(step, (tf.constant(number),))
    coordinator.join()
    print(f"loss after: {float(loss(*everything)):.4f}", flush=True)


def main(ps: str) -> None:
    cluster = {"chief": [free_address()], "worker": [free_address(), free_address()]}
    cluster["ps"] = [free_address() if ps == "tensorflow" else ps]
    with contextlib.ExitStack() as tasks:
        if ps == "tensorflow":
            tasks.enter_context(running(cluster, "ps", 0))
        for index in range(2):
            tasks.enter_context(running(cluster, "worker", index))
        train(cluster)


if __name__ == "__main__":
    main(sys.argv[1])
