import numpy as np
import pytest

from tests.parameter_server.uses import branching


@pytest.fixture
def v1(tf):
    with tf.Graph().as_default():
        yield tf.compat.v1


@pytest.fixture
def session(v1, yard):
    with v1.Session(f"grpc://{yard.address}") as opened:
        yield opened


def test_it_feeds_prunes_and_extends(tf, v1, session, yard):
    x = v1.placeholder(tf.float32)
    v = v1.get_variable("weights", initializer=[1.0, 2.0])
    unused = tf.linalg.inv([[1.0]])
    session.run(v.initializer)
    assert session.run(v.assign_add(x), {x: [1, 1]}).tolist() == [2, 3]
    doubled = x * 2
    assert session.run([doubled + 1, doubled], {doubled: 7}) == [8, 7]
    assert yard.container().variable("weights").read().tolist() == [2, 3]
    assert [device.device_type for device in session.list_devices()] == ["CPU"]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Placeholder.* must be fed"):
        session.run(doubled)
    with pytest.raises(tf.errors.UnimplementedError, match='"MatrixInverse"'):
        session.run(unused)


@pytest.mark.parametrize("functional", [True, False])
def test_control_flow_gives_what_it_gives_locally(tf, yard, functional):
    def run(target):
        with tf.Graph().as_default(), tf.compat.v1.Session(target) as session:
            n, v = tf.compat.v1.placeholder(tf.int32, []), tf.Variable(1.0)
            table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, -1.0)

            def body(i, total):
                inner = tf.while_loop(lambda j: j < i, lambda j: [j + 2], [0])[0]
                return i + 1, tf.cond(i % 3 > 0, lambda: total + inner, lambda: total * 2)

            fetches = [tf.while_loop(lambda i, _: i < n, body, (0, 1))]
            if functional:
                fetches.append(branching(tf, v, table)(n))
            session.run(v.initializer)
            return [session.run(fetches, {n: count}) for count in (0, 1, 2, 9)]

    (tf.compat.v1.enable_control_flow_v2 if functional else tf.compat.v1.disable_control_flow_v2)()
    try:
        assert run(f"grpc://{yard.address}") == run("")
    finally:
        tf.compat.v1.enable_control_flow_v2()


def test_tables_and_maps_are_shared_by_name_and_reset(tf, v1, session, yard, box):
    box.table("t", key_dtype="int64", value_dtype="string").insert([1], ["one"])
    import tensoryard.tensorflow

    table = tensoryard.tensorflow.table(box.table("t"), "none")
    count = tensoryard.tensorflow.variable(box.variable("n", np.int32(4)))
    words = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), 0)
    session.run(v1.tables_initializer())
    fetches = table.lookup(tf.constant([1, 2], tf.int64)), words.lookup(tf.constant("a"))
    found, number = session.run(fetches)
    assert (found.tolist(), number, session.run(count + 1)) == ([b"one", b"none"], 1, 5)
    assert len(yard.resources()) == 2
    v1.Session.reset(f"grpc://{yard.address}", ["box"])
    assert yard.resources() == []


def test_a_wait_and_an_endless_loop_end_with_their_call(tf, v1, session, box):
    take = tf.raw_ops.OrderedMapUnstage(
        key=1, indices=[0], dtypes=[tf.int32], container="box", shared_name="m"
    )
    spin = tf.while_loop(lambda i: i >= 0, lambda i: [i * 1], [0])
    for fetch in (take, spin):
        with pytest.raises(tf.errors.DeadlineExceededError):
            session.run(fetch, options=v1.RunOptions(timeout_in_ms=200))
    box.staging_map("m").put(1, [np.int32(3)])
    assert session.run(take) == [3]
