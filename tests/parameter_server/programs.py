"""Runs TensorFlow programs in processes of their own, as clients of a daemon."""

import subprocess
import sys
import textwrap

from tools.daemon import ROOT, clean_environment

PS = "/job:ps/replica:0/task:0/device:CPU:0"
PRELUDE = """
import os, sys, time
import numpy as np
import tensorflow as tf
import tensoryard, tensoryard.tensorflow
PS = "/job:ps/task:0"
def connect(address=sys.argv[1], **jobs):
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"ps": [address], **jobs}))
"""


def start_program(script, address, *prefix, **variables):
    """Another TensorFlow program. It reads and writes lines to keep in step with the test."""
    return subprocess.Popen(
        [*prefix, sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(script), address],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=ROOT,
        env=clean_environment() | variables,
    )


def run_program(script, address, *prefix, **variables):
    with start_program(script, address, *prefix, **variables) as program:
        try:
            output = program.communicate(timeout=120)[0]
        finally:
            program.kill()
    assert program.returncode == 0, output
    return output
