"""The daemon's SaveV2, RestoreV2 and vocabulary files, with TensorFlow's own as the reference."""

import os
import stat

import numpy as np
import pytest

import tensoryard
from tests.parameter_server.programs import PS, run_program
from tests.support.credentials import write_tokens
from tools.daemon import Daemon

HERE = "/job:localhost"
DTYPES = "bool int8 uint16 int32 int64 uint64 float16 bfloat16 float32 float64 complex64 string"


def run_op(tf, device, op, **arguments):
    """Returns once an op without outputs has run."""

    @tf.function
    def run():
        with tf.device(device), tf.control_dependencies([op(**arguments)]):
            return tf.identity(0)

    run().numpy()


def save(tf, device, prefix, names, slices, tensors):
    arguments = {"tensor_names": names, "shape_and_slices": slices, "tensors": tensors}
    run_op(tf, device, tf.raw_ops.SaveV2, prefix=str(prefix), **arguments)


def restore(tf, device, prefix, name, dtype, part=""):
    @tf.function
    def run():
        with tf.device(device):
            return tf.raw_ops.RestoreV2(
                prefix=str(prefix), tensor_names=[name], shape_and_slices=[part], dtypes=[dtype]
            )[0]

    return run().numpy()


def example(tf, dtype, shape):
    numbers = np.random.default_rng(1).integers(0, 200, shape)
    if dtype == "string":
        return tf.constant(np.vectorize(lambda n: b"\0x" * n, [object])(numbers), tf.string, shape)
    return tf.cast(numbers, dtype)


def test_the_daemon_writes_the_bytes_that_tensorflow_writes(tf, tmp_path):
    tensors = [
        example(tf, dtype, shape) for dtype in DTYPES.split() for shape in ([], [0, 2], [5, 3])
    ]
    names = [f"tensor/{number}" for number in range(len(tensors))]
    for folder, device in (("theirs", HERE), ("ours", PS)):
        save(tf, device, tmp_path / folder / "model", names, [""] * len(names), tensors)
    for name in os.listdir(tmp_path / "theirs"):
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "theirs" / name).read_bytes()
    for name, tensor in zip(names, tensors, strict=True):
        restored = restore(tf, PS, tmp_path / "theirs/model", name, tensor.dtype)
        np.testing.assert_array_equal(restored, tensor.numpy(), name)


@pytest.mark.parametrize(("saver", "restorer"), [(PS, HERE), (HERE, PS), (PS, PS)])
@pytest.mark.parametrize(("dtype", "rows"), [("float32", 1_100_000), ("int8", 70), ("string", 70)])
def test_slices_are_merged_and_restored_in_other_slices(tf, tmp_path, saver, restorer, dtype, rows):
    whole, cut = example(tf, dtype, [rows, 3]), rows - 5
    parts = {
        f"0,{cut}:-": whole[:cut],
        f"{cut},5:0,1": whole[cut:, :1],
        f"{cut},5:1,2": whole[cut:, 1:],
    }
    prefixes = [f"{tmp_path}/parts/{number}" for number in range(3)]
    for prefix, (part, tensor) in zip(prefixes, parts.items(), strict=True):
        save(tf, saver, prefix, ["w"], [f"{rows} 3 {part}"], [tensor])
    merge, merged = tf.raw_ops.MergeV2Checkpoints, f"{tmp_path}/model"
    run_op(tf, saver, merge, checkpoint_prefixes=prefixes, destination_prefix=merged)
    assert len(os.listdir(tmp_path)) == 4
    # TensorFlow cannot put slices of strings together.
    wanted = {f"{rows} 3 0,{cut}:-": whole[:cut]}
    if restorer == PS or dtype != "string":
        wanted |= {"": whole, f"{rows} 3 9,{rows - 11}:0,2": whole[9:-2, :2]}
    for part, tensor in wanted.items():
        restored = restore(tf, restorer, tmp_path / "model", "w", dtype, part)
        np.testing.assert_array_equal(restored, tensor.numpy())


@pytest.mark.parametrize("dtype", ["float32", "string"])
def test_no_damage_gives_other_values(tf, tmp_path, dtype):
    tensor = example(tf, dtype, [3])
    save(tf, PS, tmp_path / "model", ["w"], [""], [tensor])
    run = tf.function(
        lambda: tf.raw_ops.RestoreV2(
            prefix=f"{tmp_path}/model", tensor_names=["w"], shape_and_slices=[""], dtypes=[dtype]
        )[0]
    )
    for path in tmp_path.iterdir():
        good, refusals = path.read_bytes(), 0
        for at in range(min(len(good), 200)):
            for bad in (good[:at], good[:at] + bytes([good[at] ^ 0x81]) + good[at + 1 :]):
                path.write_bytes(bad)
                try:
                    with tf.device(PS):
                        assert run().numpy().tolist() == tensor.numpy().tolist()
                except tf.errors.DataLossError:
                    refusals += 1
        assert refusals > min(len(good), 200)
        path.write_bytes(good)


def test_a_wrong_request_names_the_tensor(tf, tmp_path):
    save(tf, PS, tmp_path / "model", ["w"], ["4 0,2"], [tf.ones(2)])
    for error, text, *arguments in (
        (tf.errors.NotFoundError, '"v": not found', "v", tf.float32),
        (tf.errors.InvalidArgumentError, r"int32\[4\], but .* float32\[4\]", "w", tf.int32),
        (tf.errors.InvalidArgumentError, r"float32\[5\], but", "w", tf.float32, "5 0,2"),
        (tf.errors.InvalidArgumentError, "only 2 of its 4", "w", tf.float32),
    ):
        with pytest.raises(error, match=text):
            restore(tf, PS, tmp_path / "model", *arguments)


def test_a_variable_may_be_larger_than_a_message(tf, tmp_path):
    with tf.device(PS):
        v = tf.Variable(tf.range(25_000_000))
        checkpoint = tf.train.Checkpoint(v=v)
        path = checkpoint.write(f"{tmp_path}/model")
        v.assign(tf.zeros_like(v))
        checkpoint.read(path).assert_consumed()
        assert tf.reduce_sum(tf.cast(v, tf.int64)) == sum(range(25_000_000))
    assert tf.train.load_variable(path, "v/.ATTRIBUTES/VARIABLE_VALUE")[-1] == 24_999_999


def test_files_stay_under_the_roots_and_the_granted_folders(tmp_path):
    root, outside = tmp_path / "root", tmp_path / "outside"
    (root / "mine").mkdir(parents=True), outside.mkdir(), root.chmod(0o750)
    (root / "mine/link").symlink_to(outside)
    for folder in (root / "mine", root, outside):
        (folder / "words").write_text("a\n")
    script = f"""
    connect()
    def attempt(action):
        try:
            with tf.device(PS):
                action()
            print("done")
        except tf.errors.OpError as error:
            print(*[word for word in ("-root", "files:") if word in error.message][:1])
    for folder in ("mine", ".", "{outside}", "mine/link", "mine/../.."):
        attempt(lambda: tf.raw_ops.SaveV2(
            prefix=folder + "/new/m", tensor_names=["w"], shape_and_slices=[""], tensors=[1.0]))
        attempt(lambda: tf.raw_ops.InitializeTableFromTextFileV2(
            table_handle=tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64),
            filename=folder + "/words", key_index=-2, value_index=-1))
    """
    flags = "--tensorflow-listen=127.0.0.1:0", "--tensorflow-rights=write:default,files:mine"
    with Daemon(write_tokens(tmp_path / "tokens", root="admin:*"), *flags) as daemon:

        def run():
            address = daemon.announced("TensorFlow")
            return run_program(script, address, TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE="false")

        assert run().split() == ["-root"] * 10
        daemon.restart(f"--checkpoint-root={root}", f"--dataset-root={root}")
        printed = run().split()
    assert printed == ["done"] * 2 + ["files:"] * 2 + ["-root"] * 6
    assert os.listdir(outside) == ["words"]
    modes = [
        stat.S_IMODE((root / name).stat().st_mode) for name in ("mine/new", "mine/new/m.index")
    ]
    assert modes == [0o750, 0o640]


def test_a_sessions_saver_works(daemon, tmp_path):
    script = f"""
    tf.compat.v1.disable_eager_execution()
    v1 = tf.compat.v1
    with v1.container("saver"):
        v = v1.get_variable(
            "v", [6, 2], use_resource=True, partitioner=v1.fixed_size_partitioner(2))
    saver, whole = v1.train.Saver(sharded=True), tf.convert_to_tensor(v)
    with v1.Session("grpc://" + sys.argv[1]) as session:
        session.run(v1.global_variables_initializer())
        saved, path = session.run(whole), saver.save(session, "{tmp_path}/model")
        session.run([part.assign(tf.zeros([3, 2])) for part in v])
        saver.restore(session, path)
        for value in (session.run(whole), tf.train.load_variable(path, "v")):
            print((value == saved).all())
    v1.Session.reset("grpc://" + sys.argv[1], ["saver"])
    """
    assert run_program(script, daemon.address).split() == ["True", "True"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a\n\nb\n", {}, "line 2: Invalid content"),
        ("a\n", {"vocab_size": 2}, "it is 2, but there are 1 lines"),
        ("a\t1\nb\n", {"value_index": 1}, "line 2: Invalid number of columns"),
        ("a\t1.5\n", {"value_index": 1}, "is not a valid int64"),
        ("a\nb\na\n", {}, "one value for each key"),
    ],
)
def test_a_faulty_vocabulary_is_refused(yard, tmp_path, text, options, message):
    (tmp_path / "words").write_text(text)
    table = yard.raw_ops.HashTableV2(key_dtype="string", value_dtype="int64", shared_name="words")
    with pytest.raises(tensoryard.Error, match=message):
        yard.raw_ops.InitializeTableFromTextFileV2(
            table_handle=table,
            filename=f"{tmp_path}/words",
            **{"key_index": -2, "value_index": -1} | options,
        )
