import subprocess
import sys

import numpy as np
import pytest

from tests.conformance.cases import CASE_FILES, FOLDER
from tests.parameter_server.comparison import check
from tests.parameter_server.programs import PS, run_program
from tests.parameter_server.uses import USES


@pytest.mark.parametrize("name", USES)
def test_it_gives_what_it_gives_locally_and_leaves_no_name(tf, yard, name):
    check(tf, name)
    assert yard.resources() == []


def test_the_state_is_on_the_daemon(tf):
    with tf.device(PS):
        assert tf.Variable(1).device == tf.random.normal([]).device == PS


@pytest.mark.parametrize(
    ("streams", "is_async"), [("false", False), ("true", True), ("false", True)]
)
def test_so_do_the_other_modes(daemon, streams, is_async):
    script = f"""
    from tests.parameter_server.comparison import check
    connect()
    tf.config.experimental.set_synchronous_execution({not is_async})
    for name in ("mutable_tables", "reads_and_assignments", "functions", "staging_maps"):
        check(tf, name)
    """
    run_program(script, daemon.address, TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE=streams)


def test_the_conformance_cases_pass_through_tensorflows_client(yard):
    flags = ["--backend", "tensorflow-remote", "--address", yard.address]
    result = subprocess.run(
        [sys.executable, FOLDER / "replay.py", *flags, *CASE_FILES], capture_output=True, text=True
    )
    cases = [line for path in CASE_FILES for line in path.read_text().splitlines()]
    count = sum('"not_remote"' not in case for case in cases)
    assert result.stdout.splitlines()[1:] == [f"{count} passed, 0 failed"], result.stderr


@pytest.mark.parametrize("count", [0, 3, 1024, 5000])
@pytest.mark.parametrize("kind", ["int64", "shifted", "int32", "string", "vector"])
def test_a_saved_dense_table_loads_in_plain_tensorflow_and_back(tf, tmp_path, kind, count):
    numbers = np.random.default_rng(count).permutation(20_000) - 10_000
    keys = {
        "int64": numbers,
        "shifted": numbers << 32,
        "int32": numbers.astype(np.int32),
        "string": np.array([f"user {number}" for number in numbers], object),
        "vector": np.stack([numbers, numbers % 7], axis=1),
    }[kind]
    (empty, deleted), keys = map(tf.constant, keys[-2:]), tf.constant(keys[: count + 100])
    values = np.arange(1, count + 1, dtype=np.float32)
    options = tf.train.CheckpointOptions(experimental_io_device="/job:localhost")

    def table_on(device):
        with tf.device(device):
            return tf.lookup.experimental.DenseHashTable(
                keys.dtype, tf.float32, 0, empty, deleted, 4
            )

    # With a second device, TensorFlow restores in a function. Its client cannot import a dense
    # table eagerly on any server.
    with tf.device("/job:localhost"):
        local = tf.Variable(0)
    saved = table_on(PS)
    saved.insert(keys[:count], values)
    for number, device in enumerate(("/job:localhost", PS)):
        path = tf.train.Checkpoint(table=saved, local=local).write(f"{tmp_path}/{number}", options)
        saved = table_on(device)
        tf.train.Checkpoint(table=saved, local=local).read(path, options).assert_consumed()
        assert saved.size() == count
        assert saved.lookup(keys).numpy().tolist() == [*values, *[0] * 100]
