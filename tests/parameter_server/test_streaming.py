"""The default mode, in which the client does not wait for its ops."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.parameter_server.programs import PS, run_program
from tests.support.polling import wait_until

MAP = {"container": "box", "shared_name": "queue"}


def remote_variable(tf, value):
    with tf.device(PS):
        return tf.Variable(value)


def unstage(tf, key):
    with tf.device(PS):
        return tf.raw_ops.OrderedMapUnstage(key=key, indices=[0], dtypes=[tf.int32], **MAP)[0]


@pytest.mark.parametrize("pause", [0, 0.3])
@pytest.mark.parametrize("reader", ["op", "function", "scope"])
def test_the_error_of_an_op_without_outputs_surfaces(tf, pause, reader):
    v = remote_variable(tf, [1.0, 2.0])
    read = {"op": v.numpy, "function": tf.function(lambda: v + 0), "scope": lambda: None}[reader]
    read()

    def run():
        with tf.experimental.async_scope() if reader == "scope" else tf.device(None):
            tf.raw_ops.AssignAddVariableOp(resource=v.handle, value=[1.0, 2.0, 3.0])
            time.sleep(pause)
            v.assign_add([1, 1])
            time.sleep(pause)
            read()

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"AssignAddVariableOp.*float32\[3\]"):
        run()
    assert v.numpy().tolist() == [2, 3]


def test_an_op_that_is_not_hosted_is_named_with_a_hint(tf):
    v = remote_variable(tf, [[2.0]])
    hint = '"MatMul"; move it out of the device scope'
    with pytest.raises(tf.errors.UnimplementedError, match=hint), tf.device(PS):
        tf.matmul(v, v).numpy()
    with pytest.raises(tf.errors.UnimplementedError, match=hint), tf.device(PS):
        tf.function(lambda: tf.matmul(v, v))().numpy()
    tf.raw_ops.ResourceApplyProximalGradientDescent(
        var=v.handle, alpha=1.0, l1=0.0, l2=0.0, delta=[[1.0]]
    )
    time.sleep(0.3)
    with pytest.raises(tf.errors.UnimplementedError, match="ResourceApplyProximal"):
        v.numpy()
    assert tf.matmul(v, v).numpy() == 4


def test_a_tensor_over_the_message_limit_is_refused_aloud(tf):
    with tf.device(PS):
        v = tf.Variable(tf.zeros([9 << 20]))
    with pytest.raises(tf.errors.ResourceExhaustedError, match="--max-message-size"):
        v.numpy()

    def write():
        v.assign(np.ones(9 << 20, "float32"))
        time.sleep(0.5)
        v.sparse_read(0).numpy()

    with pytest.raises(tf.errors.DataLossError, match="--max-message-size of 32"):
        write()
    assert v.sparse_read(0).numpy() == 0


def test_a_failure_on_either_side_ends_a_function(tf):
    v = remote_variable(tf, [1.0, 2.0])

    @tf.function
    def run(index, limit):
        for _ in tf.range(3):
            value = v.sparse_read(index)
            with tf.control_dependencies([tf.debugging.assert_less(value, limit)]):
                v.scatter_add(tf.IndexedSlices([value * 0], [0]))
        return v + 0

    for _ in range(20):
        with pytest.raises(tf.errors.InvalidArgumentError, match="ResourceGather"):
            run(tf.constant(5), tf.constant(9.0))
        with pytest.raises(tf.errors.InvalidArgumentError, match="assertion failed"):
            run(tf.constant(1), tf.constant(0.0))
    assert run(tf.constant(1), tf.constant(9.0)).numpy().tolist() == [1, 2]


def test_a_function_does_not_overtake_a_write(tf):
    v = remote_variable(tf, np.zeros(4 << 20, "float32"))
    last = tf.function(lambda: v.sparse_read((4 << 20) - 1))
    for number in range(20):
        v.assign(np.full(4 << 20, number, "float32"))
        assert last().numpy() == number


def test_a_blocked_op_stalls_only_its_own_stream(tf, yard):
    v = remote_variable(tf, 5)

    @tf.function
    def stage():
        with tf.device(PS):
            tf.raw_ops.OrderedMapStage(key=1, indices=[0], values=[v + 1], dtypes=[tf.int32], **MAP)

    stage.get_concrete_function()
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(lambda: unstage(tf, 1).numpy())
        wait_until(lambda: yard.resources())
        yard.container("box").variable("other", 3).assign(4)
        assert not waiter.done()
        stage()
        assert waiter.result(20) == 6


def test_a_program_that_exits_takes_nothing_and_keeps_what_it_sent(daemon, box):
    script = """
    connect()
    box = tensoryard.connect(sys.argv[1]).container("box")
    count = tensoryard.tensorflow.variable(box.variable("n"))
    with tf.device(PS):
        tf.raw_ops.OrderedMapUnstage(
            key=1, indices=[0], dtypes=[tf.int32], container="box", shared_name="queue")
    for _ in range(40):
        tf.raw_ops.AssignAddVariableOp(resource=count.handle, value=np.int64(1))
    time.sleep(1)
    assert box.variable("n").read() == 0
    os._exit(0)
    """
    box.variable("n", np.int64(0))
    run_program(script, daemon.address)
    staged = box.staging_map("queue")
    wait_until(lambda: box.variable("n").read() == 40)
    staged.put(1, [np.int32(7)])
    assert len(staged) == 1


def test_quantile_ops_work_eagerly_and_in_a_function(tf, box):
    ops = tf.raw_ops
    with tf.device(PS):
        handle = ops.BoostedTreesQuantileStreamResourceHandleOp(container="box", shared_name="q")
        stream = {"quantile_stream_resource_handle": handle}
        ops.BoostedTreesCreateQuantileStreamResource(**stream, epsilon=0.001, num_streams=1)

        @tf.function
        def add(values):
            summaries = ops.BoostedTreesMakeQuantileSummaries(
                float_values=[values], example_weights=[1.0], epsilon=0.001
            )
            ops.BoostedTreesQuantileStreamResourceAddSummaries(**stream, summaries=summaries)

        add(np.arange(101, dtype="float32"))
        ops.BoostedTreesQuantileStreamResourceFlush(
            **stream, num_buckets=3, generate_quantiles=True
        )
        found = ops.BoostedTreesQuantileStreamResourceGetBucketBoundaries(**stream, num_features=1)
    assert found[0].numpy().tolist() == [0, 50, 100]
    assert box.quantile_stream("q").boundaries()[0].tolist() == [0, 50, 100]
