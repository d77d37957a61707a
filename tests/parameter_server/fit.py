"""Trains a tf_keras model by `fit`, as the chief of a cluster, or alone if it is given none.

The arguments are a folder, the cluster as JSON, and the epoch in which to die.
"""

import json
import os
import signal
import sys

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
import tf_keras as keras

folder, cluster, fatal_epoch = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
WORDS = np.array([f"word {number}" for number in range(60)])  # The last ten are unknown.
LABELS = np.linspace(-1, 1, len(WORDS), dtype=np.float32)


class Words(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        file = tf.lookup.TextFileInitializer(f"{folder}/words", tf.string, -2, tf.int64, -1)
        self.table = tf.lookup.StaticVocabularyTable(file, 6)

    def call(self, words):
        return self.table.lookup(words)


def make_model():
    keras.utils.set_random_seed(1)
    model = keras.Sequential(
        [
            keras.Input([], dtype=tf.string),
            Words(),
            keras.layers.Embedding(56, 4),
            keras.layers.Dense(1),
        ]
    )
    model.compile(keras.optimizers.legacy.SGD(0.5, momentum=0.9), "mse")
    return model


def die(epoch, _):
    print("epoch", epoch, flush=True)
    if epoch == fatal_epoch:
        os.kill(os.getpid(), signal.SIGKILL)


if cluster:
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(cluster), rpc_layer="grpc"
    )
    partitioner = tf.distribute.experimental.partitioners.FixedShardsPartitioner(2)
    with tf.distribute.ParameterServerStrategy(resolver, partitioner).scope():
        model = make_model()
    assert len(model.layers[1].embeddings.variables) == 2
    callbacks = [
        keras.callbacks.BackupAndRestore(f"{folder}/backup"),
        keras.callbacks.ModelCheckpoint(f"{folder}/weights", save_weights_only=True),
        keras.callbacks.LambdaCallback(on_epoch_begin=die),
    ]
    rows = tf.data.Dataset.from_tensors((WORDS, LABELS)).repeat()
    model.fit(rows, epochs=4, steps_per_epoch=10, callbacks=callbacks, verbose=0)
else:
    model = make_model()
    model.load_weights(f"{folder}/weights").expect_partial()
print(json.dumps(model(WORDS).numpy().ravel().tolist()), flush=True)
os._exit(0)  # The coordinator's threads would keep the process alive.
