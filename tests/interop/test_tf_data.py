"""TensorFlow's own tf.data client against the daemon, each case in comparison with a local run."""

import random
import subprocess

import numpy as np
import pytest
import tensorflow as tf

import tensoryard
from tensoryard import data
from tests.interop.elements import flat
from tests.support.credentials import write_tokens
from tools import loopback_only
from tools.daemon import ROOT, Daemon

D, service = tf.data.Dataset, tf.data.experimental.service


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("root")
    for compression in ("", "GZIP", "ZLIB"):
        with tf.io.TFRecordWriter(str(folder / f"records{compression}"), compression) as writer:
            for i in range(7):
                example = tf.train.Example()
                features = example.features.feature
                features["ids"].int64_list.value.extend(range(-i, 0))
                features["raw"].bytes_list.value.append(
                    np.arange(i, i + 3, dtype=np.int16).tobytes()
                )
                if i % 2:
                    features["x"].float_list.value.extend([i, 0.5])
                writer.write(example.SerializeToString())
    (folder / "text").write_bytes(b"one\r\n\ntw\ro\nthree")
    (folder / "csv").write_text('a,b,c\n1,"x,""y""\nz",0.5\n2,,NA\r\n 3 ,w,1e3')
    return folder


@pytest.fixture(scope="module")
def daemon(root):
    with Daemon(f"--dataset-root={root}") as running:
        yield running


def served(yard, dataset, mode="parallel_epochs", **options):
    return dataset.apply(service.distribute(mode, f"grpc://{yard.address}", **options))


def parse(records):
    features = {
        "ids": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True, default_value=9),
        "raw": tf.io.FixedLenFeature([], tf.string),
        "x": tf.io.FixedLenFeature([2], tf.float32, [-1, -2]),
    }
    parsed = tf.io.parse_example(records, features)
    return parsed | {"raw": tf.io.decode_raw(parsed["raw"], tf.int16)}


def arithmetic(x):
    y = tf.cast(x, tf.float32) - 3
    return (
        *(
            x // -2,
            x % -3,
            -x,
            abs(x - 4),
            x**2,
            x / 2,
            y // 2,
            y % 2,
            tf.square(y),
            tf.floor(y / 3),
        ),
        *(x != 1, (x > 1) & (x <= 5) | ~(y < 0), tf.where(x > 1, x, 0), tf.clip_by_value(y, -1, 2)),
        *(
            tf.cast(y, tf.float16) * 0.1,
            tf.cast(x * 99, tf.uint8),
            tf.cast(y, tf.bool),
            tf.sqrt(abs(y)),
        ),
    )


def shaping(x):
    m = tf.reshape(x, [2, -1])
    return (
        *(
            x[1:],
            x[-1],
            m[:, None, ::-1],
            tf.transpose(m),
            tf.stack([m, m], 1),
            tf.concat([m, m], -1),
        ),
        *(
            tf.one_hot(m, 3, axis=1),
            tf.gather(m, [1, 0], axis=1),
            tf.squeeze(m[:1]),
            tf.expand_dims(m, -1),
        ),
        *(
            tf.shape(x),
            tf.size(x),
            tf.zeros_like(x),
            tf.fill([x[0]], "a"),
            tf.range(x[1]),
            *tf.unstack(m),
        ),
        tf.cond(x[0] > 1, lambda: x, tf.function(lambda: x * 2)),
    )


def counting(n):
    return D.range(10 * n, 10 * n + n % 4)


CASES = {
    "range": lambda _: D.range(9, -3, -2, output_type=tf.int32),
    "tensors": lambda _: D.from_tensors({"a": ["x", ""], "b": (1j, np.ones((2, 0), bool))}),
    "slices": lambda _: D.from_tensor_slices((np.eye(3), ["a", "bc", ""])).enumerate(),
    "tfrecord": lambda root: tf.data.TFRecordDataset(f"{root}/records").map(parse),
    "gzip": lambda root: tf.data.TFRecordDataset(f"{root}/recordsGZIP", "GZIP").batch(3).map(parse),
    "zlib": lambda root: tf.data.TFRecordDataset(
        [f"{root}/recordsZLIB"] * 3, "ZLIB", num_parallel_reads=2
    ),
    "lines": lambda root: D.list_files(f"{root}/text", shuffle=False).interleave(
        tf.data.TextLineDataset
    ),
    "csv": lambda root: tf.data.experimental.CsvDataset(
        f"{root}/csv", [tf.int32, "?", -1.0], header=True, na_value="NA"
    ),
    "csv columns": lambda root: tf.data.experimental.CsvDataset(
        f"{root}/csv", [""], exclude_cols=[0, 2]
    ),
    "make_csv_dataset": lambda root: tf.data.experimental.make_csv_dataset(
        f"{root}/csv", 2, na_value="NA", num_epochs=1, shuffle_seed=1
    ),
    "fixed": lambda root: tf.data.FixedLengthRecordDataset(f"{root}/text", 4, 1, 3),
    "batch": lambda _: D.range(11).batch(2, True).batch(2, num_parallel_calls=2).unbatch(),
    "padded": lambda _: (
        D.range(5)
        .map(lambda n: (tf.range(n), tf.fill([n, 2], "s")))
        .padded_batch(2, ([6], [None, 3]), (np.int64(-1), "p"))
    ),
    "shuffle": lambda _: D.range(30).shuffle(7, seed=3).repeat(3),
    "same shuffle": lambda _: D.range(9).shuffle(tf.data.UNKNOWN_CARDINALITY, 5, False).repeat(2),
    "picking": lambda _: D.range(20).repeat().skip(3).take(30).shard(4, 1).cache().repeat(2),
    "joining": lambda _: (
        D.zip(D.range(5), D.range(2).concatenate(D.range(9)))
        .prefetch(2)
        .with_options(tf.data.Options())
    ),
    "arithmetic": lambda _: (
        D.range(8).batch(4).map(arithmetic, num_parallel_calls=tf.data.AUTOTUNE)
    ),
    "shaping": lambda _: D.range(8).batch(4).map(shaping),
    "filter": lambda _: (
        D.range(9).filter(lambda x: x % 2 == 0).flat_map(lambda n: counting(n).shuffle(2, seed=1))
    ),
    "interleave": lambda _: D.range(12).interleave(counting, 3, 2),
    "parallel interleave": lambda _: D.range(12).interleave(counting, 3, 2, num_parallel_calls=2),
}
STEPS = [
    lambda d, n: d.batch(n).unbatch(),
    lambda d, n: d.shuffle(3 * n, seed=n),
    lambda d, n: d.repeat(n % 3 + 1),
    lambda d, n: d.take(20 * n),
    lambda d, n: d.skip(n),
    lambda d, n: d.shard(2, n % 2),
    lambda d, n: D.zip(d, D.range(n, 99)).map(lambda a, b: a + b),
    lambda d, n: D.range(n).concatenate(d),
    lambda d, n: d.cache().prefetch(n),
    lambda d, n: d.map(lambda x: x * n - 1, num_parallel_calls=n),
    lambda d, n: d.filter(lambda x: x % (n + 1) != 0),
    lambda d, n: d.interleave(counting, n, n % 3 + 1, num_parallel_calls=n % 2 or None),
]


@pytest.mark.parametrize("case", CASES)
def test_each_source_and_stage_gives_what_a_local_run_does(yard, root, case):
    expected = flat(CASES[case](root).as_numpy_iterator())
    assert expected
    assert flat(served(yard, CASES[case](root)).as_numpy_iterator()) == expected


@pytest.mark.parametrize("seed", range(30))
def test_random_pipelines_give_what_a_local_run_does(yard, seed):
    chance, dataset = random.Random(seed), D.range(25)
    for _ in range(5):
        dataset = chance.choice(STEPS)(dataset, chance.randint(1, 5))
    remote = served(yard, dataset, "distributed_epoch" if seed % 2 else "parallel_epochs")
    assert flat(remote.as_numpy_iterator()) == flat(dataset.as_numpy_iterator())


def test_consumers_share_a_job_epoch_after_epoch(yard):
    first, second = (served(yard, D.range(50), job_name="shared") for _ in range(2))
    for _ in range(3):
        iterators = iter(first), iter(second)
        seen = [int(next(iterator)) for iterator in iterators]
        seen += [int(element) for iterator in iterators for element in iterator]
        assert sorted(seen) == list(range(50))


def test_either_door_reads_what_the_other_registered(yard, box):
    address, rows = f"grpc://{yard.address}", {"x": np.eye(3), "y": [1, 2, 3]}
    for _ in range(2):
        service.register_dataset(
            address, D.from_tensor_slices(rows).map(lambda e: e).batch(2), dataset_id="box/theirs"
        )
    with pytest.raises(tf.errors.InvalidArgumentError, match="another pipeline"):
        service.register_dataset(
            address, D.from_tensor_slices(rows).batch(1), dataset_id="box/theirs"
        )
    ours = box.dataset("ours", data.from_tensor_slices(rows).batch(2))
    remote = service.from_dataset_id("parallel_epochs", address, ours.id)
    assert flat(remote.as_numpy_iterator()) == flat(box.dataset("theirs")) == flat(ours)
    assert (box.dataset("theirs").cardinality, next(iter(box.dataset("theirs"))).keys()) == (
        2,
        rows.keys(),
    )


def test_a_python_pipeline_runs_on_the_stock_service(root):
    subprocess.run(
        loopback_only.command("tests.interop.stock_dispatcher", str(root)), cwd=ROOT, check=True
    )


@pytest.mark.parametrize(
    ("make", "options", "text"),
    [
        (lambda: D.range(3).map(tf.strings.as_string), {}, "AsString"),
        (lambda: D.range(3).map(lambda x: tf.random.uniform([])), {}, "RandomUniform"),
        (lambda: D.range(3).window(2).flat_map(lambda w: w), {}, "WindowDataset"),
        (lambda: D.from_tensor_slices([D.range(3)]).flat_map(lambda d: d), {}, "WorkerServer"),
        (lambda: D.range(3).cache("file"), {}, "only in memory"),
        (lambda: D.range(3), {"mode": service.ShardingPolicy.DATA}, "OFF and DYNAMIC"),
        (
            lambda: D.range(3).repeat(),
            {"job_name": "j", "num_consumers": 2, "consumer_index": 0},
            "num_consumers",
        ),
    ],
)
def test_what_the_daemon_cannot_do_is_refused_by_name(yard, make, options, text):
    with pytest.raises(tf.errors.UnimplementedError, match=text):
        list(served(yard, make(), **options))


def test_the_external_state_policy_can_refuse(yard):
    graph = D.range(3).map(lambda x: tf.random.uniform([]))._as_serialized_graph().numpy()
    with pytest.raises(tensoryard.FailedPreconditionError, match="RandomUniform"):
        yard.raw_ops.RegisterDatasetV2(
            dataset=graph, address="", protocol="", external_state_policy=2
        )


def test_clients_fetch_elements_from_the_advertised_address(daemon):
    def read(address):
        return flat(D.range(3).apply(service.distribute("parallel_epochs", address)))

    with Daemon(f"--advertise={daemon.address}") as own:
        with pytest.raises(tf.errors.NotFoundError, match="no longer knows this iteration"):
            read(own.address)
        own.restart(f"--advertise={own.address}")
        assert read(own.address) == flat(D.range(3))


def test_with_tokens_tensorflow_is_served_on_its_own_address(tmp_path):
    flags = "--tensorflow-listen=127.0.0.1:0", "--tensorflow-rights=write:default"
    with Daemon(write_tokens(tmp_path / "tokens", root="admin:*"), *flags) as daemon:
        address = daemon.announced("TensorFlow")
        served = D.range(3).apply(service.distribute("parallel_epochs", address))
        assert list(served.as_numpy_iterator()) == [0, 1, 2]
        with pytest.raises(tf.errors.PermissionDeniedError, match="--tensorflow-rights"):
            service.register_dataset(address, D.range(3), dataset_id="ads/d")
        with pytest.raises(tf.errors.UnauthenticatedError, match="--tensorflow-listen"):
            service.register_dataset(daemon.address, D.range(3))
