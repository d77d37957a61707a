"""Runs Python with the given arguments as a tf.data worker, and reads a pipeline through it."""

import subprocess
import sys
import time

import tensorflow as tf

from tools.daemon import Daemon

texts = tf.data.Dataset.range(2).map(tf.strings.as_string)
with Daemon(port=7472) as daemon, subprocess.Popen([sys.executable, *sys.argv[1:]]) as worker:
    try:
        while True:
            assert worker.poll() is None
            try:
                served = tf.data.experimental.service.distribute("parallel_epochs", daemon.address)
                assert list(texts.apply(served).as_numpy_iterator()) == [b"0", b"1"]
                break
            except tf.errors.UnimplementedError:
                time.sleep(0.5)
    finally:
        worker.kill()
