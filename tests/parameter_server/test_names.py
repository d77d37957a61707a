"""Which resources are shared and durable, and which belong to their program."""

import gc

import numpy as np
import pytest

import tensoryard
from tests.parameter_server.programs import PS, start_program
from tests.support.polling import wait_until
from tools.daemon import Daemon


@pytest.fixture
def helper(tf):
    import tensoryard.tensorflow

    return tensoryard.tensorflow


def folder_bytes(daemon):
    return sum(path.stat().st_blocks * 512 for path in daemon.data_dir.rglob("*"))


def test_the_helpers_objects_are_the_native_resources(tf, helper, box):
    native = box.table("table_1", key_dtype="string", value_dtype="float32", value_shape=[2])
    native.insert(["a"], [[1, 2]])
    table, weights = helper.table(native, -1), helper.variable(box.variable("w", [1.0, 1.0]))
    optimizer = tf.keras.optimizers.SGD(0.5)

    @tf.function
    def step(words):
        rows = table.lookup(words)
        assert (rows.shape, weights.shape) == ([2, 2], [2])
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(rows[0] * weights)
        optimizer.apply_gradients([(tape.gradient(loss, weights), weights)])
        table.insert(words[1:], rows[1:] * 3)

    step(tf.constant(["a", "b"]))
    assert native.find("b").tolist() == [-3, -3]
    assert box.variable("w").read().tolist() == [0.5, 0]
    table = weights = step = None
    gc.collect()
    assert len(box.resources()) == 2


def test_the_helpers_objects_take_private_slots_and_can_be_saved(tf, helper, box, tmp_path):
    model = tf.Module()
    model.weights = helper.variable(box.variable("w", [1.0]))
    tf.compat.v1.train.MomentumOptimizer(0.5, 0.9).apply_gradients([(tf.ones(1), model.weights)])
    assert model.weights.numpy() == box.variable("w").read() == 0.5

    native = box.table("t", key_dtype="int64", value_dtype="int64")
    model.table = helper.table(native)
    model.find = tf.function(model.table.lookup, input_signature=[tf.TensorSpec([], tf.int64)])
    options = tf.saved_model.SaveOptions(experimental_io_device="/job:localhost")
    tf.saved_model.save(model, str(tmp_path), options=options)
    assert (tmp_path / "saved_model.pb").exists()


def test_each_of_the_helpers_variables_gets_slots_of_its_own(tf, helper, box):
    variables = [helper.variable(box.variable(name, [1.0])) for name in "abc"]
    tf.keras.optimizers.SGD(0.5, momentum=0.9).apply_gradients([(tf.ones(1), v) for v in variables])
    assert [box.variable(name).read()[0] for name in "abc"] == [0.5] * 3


def test_the_helper_refuses_what_cannot_work(helper, box):
    table = box.table("t", key_dtype="int64", value_dtype="int64", value_shape=[2])
    with pytest.raises(tensoryard.FailedPreconditionError, match="no task /job:other"):
        helper.table(table, device="/job:other")
    with pytest.raises(tensoryard.InvalidArgumentError, match=r"shape \[2\], got \[3\]"):
        helper.table(table, [1, 2, 3])
    with pytest.raises(TypeError, match="Variable, got Table"):
        helper.variable(table)


def test_a_variable_is_not_journaled_and_goes_with_its_object(tf, daemon, yard):
    def used():
        return yard.server_info().memory_used_bytes

    stored, before = folder_bytes(daemon), used()
    with tf.device(PS):
        v = tf.Variable(tf.random.normal([16 << 20]))
    v.scatter_add(tf.IndexedSlices([1.0], [0]))
    v.sparse_read(0).numpy()
    assert used() > before + (60 << 20)
    assert folder_bytes(daemon) < stored + (1 << 20)
    del v
    gc.collect()
    wait_until(lambda: used() < before + (4 << 20))


def test_generated_names_do_not_collide_and_idle_programs_are_forgotten():
    script = """
    from tensorflow.python.eager import context
    context._KEEP_ALIVE_SECS = 2
    connect()
    with tf.device(PS):
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, [0.0] * {width})
    table.insert(np.arange(100_000), np.ones((100_000, {width}), "float32"))
    print(table._shared_name, table.size().numpy())
    input()
    print(table.lookup(np.array([1])).shape)
    """
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        programs = [start_program(script.format(width=width), daemon.address) for width in (8, 9)]
        first, second = (program.stdout.readline() for program in programs)
        assert first == second
        assert first.startswith("table_")
        assert yard.server_info().memory_used_bytes > 6 << 20
        assert [program.communicate("\n")[0] for program in programs] == ["(1, 8)\n", "(1, 9)\n"]
        wait_until(lambda: yard.server_info().memory_used_bytes < 1 << 20)


def test_a_program_that_connects_again_after_a_restart_finds_its_named_resources():
    script = """
    connect()
    native = tensoryard.connect(sys.argv[1]).container("box").variable("v", np.int64(1))
    named = tensoryard.tensorflow.variable(native)
    print(named.assign_add(4).numpy())
    input()
    try:
        named.numpy()
    except tf.errors.OpError as error:
        print(type(error).__name__ in ("AbortedError", "UnavailableError"))
    connect()
    named = tensoryard.tensorflow.variable(native)
    print(tf.function(lambda: named.assign_add(2) + 0)().numpy())
    connect()
    print(named.numpy())
    """
    with Daemon() as daemon, start_program(script, daemon.address) as program:
        assert program.stdout.readline() == "5\n"
        daemon.restart()
        assert program.communicate("\n", 60)[0].split() == ["True", "7", "7"]


def test_a_handle_that_travels_by_value_finds_its_resource(tf):
    with tf.device(PS):
        v = tf.Variable(np.arange(3))
    with tf.device("/job:localhost"):
        copy = tf.identity(v.handle)
    assert "anonymous" in repr(copy)
