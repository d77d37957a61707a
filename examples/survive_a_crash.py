"""Writes a table from TensorFlow, kills and restarts the daemon, and reads it from plain Python."""

from __future__ import annotations

import subprocess
import sys

import tensoryard


def write_from_tensorflow(address: str) -> None:
    import tensorflow as tf

    import tensoryard.tensorflow

    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"ps": [address]}))
    shop = tensoryard.connect(address).container("shop")
    prices = tensoryard.tensorflow.table(
        shop.table("prices", key_dtype="string", value_dtype="float32")
    )
    prices.insert(tf.constant(["tea", "milk"]), tf.constant([3.5, 1.25]))
    # TensorFlow does not wait for a write. A read that follows it does.
    print("TensorFlow wrote", prices.size().numpy(), "rows", flush=True)


def main() -> None:
    # TensorFlow cannot connect to the Unix socket that `start` would choose.
    with tensoryard.start(listen="127.0.0.1:0") as yard:
        subprocess.run([sys.executable, __file__, yard.address], check=True)
        yard.restart()
        prices = yard.container("shop").table("prices")
        print("After a kill, Python reads", prices.find(["tea", "milk"]))


if __name__ == "__main__":
    write_from_tensorflow(sys.argv[1]) if sys.argv[1:] else main()
