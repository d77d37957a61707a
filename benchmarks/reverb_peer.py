"""Reverb's side of the replay benchmark. It runs in Reverb's own environment.

`serve PORT CAPACITY` runs the server. `drive PORT` reads lines such as `add 10`, and answers each
with the median seconds of that many calls.
"""

import statistics
import sys
import time

import numpy as np
import reverb
import tensorflow as tf

BATCH, WIDTH = 256, 256


def serve(port: int, capacity: int) -> None:
    table = reverb.Table(
        "replay",
        sampler=reverb.selectors.Prioritized(0.6),
        remover=reverb.selectors.Fifo(),
        max_size=capacity,
        rate_limiter=reverb.rate_limiters.MinSize(1),
        signature={"obs": tf.TensorSpec([WIDTH], tf.float32)},
    )
    reverb.Server([table], port=port).wait()


def drive(address: str) -> None:
    client, random = reverb.Client(address), np.random.default_rng(1)
    writer = client.trajectory_writer(num_keep_alive_refs=1)
    rows, priorities = random.random((BATCH, WIDTH), np.float32), random.random(BATCH) + 0.1
    dataset = reverb.TrajectoryDataset.from_table_signature(address, "replay", 2 * BATCH)
    batches = iter(dataset.batch(BATCH))

    def add() -> None:
        for row, priority in zip(rows, priorities.tolist(), strict=True):
            writer.append({"obs": row})
            writer.create_item("replay", priority, {"obs": writer.history["obs"][-1]})
        writer.flush()

    def sample() -> None:
        batch = next(batches)
        if batch.data["obs"].numpy().shape != rows.shape:
            raise RuntimeError("Reverb gave a wrong batch")
        keys = batch.info.key.numpy().tolist()
        client.mutate_priorities("replay", dict(zip(keys, priorities.tolist(), strict=True)))

    for line in sys.stdin:
        name, count = line.split()
        times = []
        for _ in range(int(count)):
            start = time.perf_counter()
            {"add": add, "sample": sample}[name]()
            times.append(time.perf_counter() - start)
        print(statistics.median(times), flush=True)


if __name__ == "__main__":
    role, port, *rest = sys.argv[1:]
    serve(int(port), int(rest[0])) if role == "serve" else drive(f"127.0.0.1:{port}")
