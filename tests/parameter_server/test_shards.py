"""TensorFlow knows nothing of shards, and gets the right answers from any daemon."""

import numpy as np

import tensoryard
from tests.parameter_server.programs import run_program
from tools.cluster import Cluster


def test_a_standby_serves_as_a_ps_and_as_a_data_service():
    script = """
    connect()
    box = tensoryard.connect(sys.argv[1]).container("box")
    table = tensoryard.tensorflow.table(box.table("t"))
    shared = [tensoryard.tensorflow.variable(box.variable(f"w{i}", [1.0])) for i in range(6)]
    with tf.device(PS):
        own = tf.Variable([1.0])
        optimizer = tf.keras.optimizers.SGD(0.5, momentum=0.9)
        optimizer.build([own, *shared])

    @tf.function
    def step(keys):
        optimizer.apply_gradients([(tf.ones(1), each) for each in [own, *shared]])
        table.insert(keys + 100, table.lookup(keys) * 2)
        return table.size()

    print(step(tf.range(100, dtype=tf.int64)).numpy(), own.numpy()[0])
    print(tf.reduce_sum(table.export()[1]).numpy())

    service = tf.data.experimental.service
    for count in range(3, 9):
        served = tf.data.Dataset.range(count).apply(
            service.distribute("parallel_epochs", "grpc://" + sys.argv[1])
        )
        assert list(served.as_numpy_iterator()) == list(range(count))
    """
    with Cluster("aabc", "--etcd-lease=30") as cluster:
        box = tensoryard.connect(cluster.address).container("box")
        table = box.table("t", key_dtype="int64", value_dtype="int64", sharded=True)
        table.insert(np.arange(100), np.arange(100))
        (standby,) = cluster.with_role("a", "in_sync")
        assert run_program(script, standby.address).split() == ["200", "0.5", "14850"]
        assert table.find(np.arange(100, 200)).tolist() == list(range(0, 200, 2))
        assert [box.variable(f"w{i}").read()[0] for i in range(6)] == [0.5] * 6
        assert len({info.state.get("shard") for info in box.resources()}) > 2
