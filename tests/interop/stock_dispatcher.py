"""Registers a Python pipeline at TensorFlow's dispatcher through the daemon, and reads both."""

import sys

import numpy as np
import tensorflow as tf

import tensoryard
from tensoryard import data
from tests.interop.elements import flat
from tools.daemon import Daemon

service = tf.data.experimental.service


def parsed(record):
    features = data.parse_example(
        record, {"raw": data.Feature("string"), "x": data.Feature("float32", [2], 1)}
    )
    raw = data.decode_raw(features["raw"], "int16").reshape(3)
    return {
        "x": np.where(features["x"] > 1, features["x"] / 2, 0),
        "hot": data.one_hot(raw[::-1], 4),
    }


root = sys.argv[1]
pipeline = data.from_tfrecords(f"{root}/records").map(parsed).cache().shuffle(4, seed=2).batch(3)
dispatcher = service.DispatchServer()
address = "127.0.0.1:" + dispatcher.target.rpartition(":")[2]
worker = service.WorkerServer(service.WorkerConfig(address))
with Daemon(f"--dataset-root={root}", f"--allow-dial={address}") as daemon:
    yard = tensoryard.connect(daemon.address)
    dataset_id = yard.raw_ops.RegisterDatasetV2(dataset=pipeline, address=address, protocol="grpc")
    remote = service.from_dataset_id(
        "parallel_epochs", dispatcher.target, dataset_id.item().decode()
    )
    assert flat(remote.as_numpy_iterator()) == flat(yard.container().dataset("d", pipeline))
