"""Pipelines that the daemon cannot run, on a worker in another process, beside a local run."""

import numpy as np
import pytest
import tensorflow as tf

import tensoryard
from tests.tf_workers.workers import served, service, worker_processes
from tools.daemon import Daemon

D = tf.data.Dataset
LINES = ["the cat sat", "a dog", "the dog ate the cat food", "cat", "a b c d e f g", "sat sat"]


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as running, worker_processes(running.address, 1):
        yield running


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    for i in range(5):
        pixels = chance.integers(0, 256, (20 + i, 30, 3), np.uint8)
        tf.io.write_file(f"{folder}/{i}.jpg", tf.io.encode_jpeg(pixels))
    (folder / "text").write_text("\n".join(LINES))
    (folder / "vocabulary").write_text("the\ncat\ndog\nsat\n")
    with tf.io.TFRecordWriter(f"{folder}/records") as writer:
        for i in range(7):
            example = tf.train.Example()
            example.features.feature["ids"].int64_list.value.extend(range(i))
            writer.write(example.SerializeToString())
    return folder


def images(root):
    def load(number, path):
        image = tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path)), [16, 16])
        image = tf.image.stateless_random_flip_left_right(image, [number, 1])
        return tf.image.stateless_random_brightness(image, 0.2, [number, 2])

    return D.list_files(f"{root}/*.jpg", shuffle=False).enumerate().map(load, 2).batch(2)


def words(root):
    file = tf.lookup.TextFileInitializer(f"{root}/vocabulary", tf.string, -2, tf.int64, -1)
    table = tf.lookup.StaticVocabularyTable(file, 3)
    lines = tf.data.TextLineDataset([f"{root}/text"])
    return lines.map(lambda line: table.lookup(tf.strings.split(line)))


def captured(_):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1, 2], ["a", "b"]), "?")
    offset = tf.Variable(1)
    with tf.device("/job:localhost/device:CPU:0"):
        return D.range(4, output_type=tf.int32).map(lambda x: table[x + offset])


CASES = {
    "images": images,
    "words": words,
    "buckets": lambda root: words(root).bucket_by_sequence_length(
        lambda ids: tf.shape(ids)[0], [3, 6], [2, 2, 2]
    ),
    "windows": lambda _: D.range(9).window(3, 2).flat_map(lambda window: window.batch(3)),
    "samples": lambda _: D.sample_from_datasets([D.range(9), D.range(20, 25)], [0.7, 0.3], seed=4),
    "sparse": lambda root: (
        tf.data.TFRecordDataset(f"{root}/records")
        .batch(3)
        .map(lambda batch: tf.io.parse_example(batch, {"ids": tf.io.VarLenFeature(tf.int64)}))
    ),
    "ragged": lambda _: D.from_tensor_slices(tf.strings.split(LINES)).batch(2),
    "captured": captured,
    "list": lambda _: tf.data.experimental.from_list([(1, "a"), (2, "b"), (3, "c")]),
    "joined": lambda _: (
        D.zip(D.range(9, -9, -4), D.from_tensors(0).concatenate(D.from_tensors(1)))
        .repeat(2)
        .map(lambda a, b: (tf.strings.as_string(a), b))
    ),
    "nested": lambda _: D.from_tensor_slices([D.range(3), D.range(9, 12)]).flat_map(lambda d: d),
    "runnable": lambda _: D.range(7).map(lambda x: x * x).batch(2),
}


def flat(dataset):
    return [
        [part.numpy().tolist() if part.ndim else part.numpy() for part in parts]
        for parts in (tf.nest.flatten(element, expand_composites=True) for element in dataset)
    ]


@pytest.mark.parametrize("mode", ["parallel_epochs", "distributed_epoch"])
@pytest.mark.parametrize("case", CASES)
def test_a_worker_gives_what_a_local_run_does(daemon, root, case, mode):
    dataset = CASES[case](root)
    assert flat(served(daemon.address, dataset, mode)) == flat(dataset) != []


@pytest.mark.parametrize("compression", [None, "SNAPPY"])
@pytest.mark.parametrize("case", ["ragged", "runnable"])
def test_each_compression_works(daemon, root, case, compression):
    dataset = CASES[case](root)
    assert flat(served(daemon.address, dataset, compression=compression)) == flat(dataset)


def test_an_id_keeps_its_pipeline(daemon, root):
    address = f"grpc://{daemon.address}"
    for _ in range(2):
        service.register_dataset(address, captured(root), dataset_id="box/d")
    other = D.range(4, output_type=tf.int32).map(tf.strings.as_string)
    with pytest.raises(tf.errors.InvalidArgumentError, match="another pipeline"):
        service.register_dataset(address, other, dataset_id="box/d")
    with tensoryard.connect(daemon.address) as yard, pytest.raises(tensoryard.UnimplementedError):
        list(yard.container("box").dataset("d"))


def test_a_source_that_cannot_be_split_is_refused(daemon, root):
    rows = tf.data.experimental.CsvDataset(f"{root}/text", [""])
    with pytest.raises(tf.errors.UnimplementedError, match="CSVDataset"):
        list(served(daemon.address, rows, "distributed_epoch"))
