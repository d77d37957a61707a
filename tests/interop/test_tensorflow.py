import subprocess
import sys

import numpy as np
import pytest

import tensoryard
from tests.conformance.cases import CASE_FILES, check_replay
from tests.support.trainable_tables import make_table
from tools.daemon import Daemon

# TensorFlow has had no quantile kernels since 2.9.
CURRENT_CASES = [path for path in CASE_FILES if path.stem != "quantiles"]


@pytest.mark.parametrize("cases", CURRENT_CASES, ids=lambda path: path.stem)
def test_tensorflow_still_gives_what_the_cases_expect(cases):
    check_replay(cases, "--backend", "tensorflow")


def test_the_client_works_beside_tensorflow_and_takes_its_values(yard):
    script = f"""
import tensorflow as tf
import tensoryard
box = tensoryard.connect("{yard.address}").container("box")
table = box.table("t", key_dtype=tf.string, value_dtype=tf.bfloat16)
table.insert(tf.constant(["a"]), tf.constant([1.5], tf.bfloat16))
assert tf.constant(table.find("a")) == 1.5
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_ftrl_matches_tensorflows_across_a_kill():
    import tensorflow as tf

    rule, random = tensoryard.Ftrl(0.1, 0.2, l1=0.5, l2=0.1), np.random.default_rng(1)
    with Daemon() as daemon:
        table = make_table(tensoryard.connect(daemon.address).container(), width=19, optimizer=rule)
        rows = tf.Variable(table.lookup(range(30)))
        squares, linear = (tf.Variable(tf.fill([30, 19], start)) for start in (0.2, 0.0))
        for step in range(100):
            keys, gradients = (
                random.integers(0, 30, 20),
                random.standard_normal((20, 19), np.float32),
            )
            table.apply_gradients(keys, gradients)
            distinct, places = tf.unique(keys)
            tf.raw_ops.ResourceSparseApplyFtrl(
                var=rows.handle,
                accum=squares.handle,
                linear=linear.handle,
                grad=tf.math.unsorted_segment_sum(gradients, places, len(distinct)),
                indices=distinct,
                lr=rule.learning_rate,
                l1=rule.l1,
                l2=rule.l2,
                lr_power=-0.5,
            )
            if step == 50:
                daemon.restart()
        np.testing.assert_allclose(table.find(range(30)), rows, 1e-4, 1e-5)
        assert 0 < np.count_nonzero(rows) < 30 * 19
