"""A container with every type of spec and effect that is stored.

tests/fixtures holds what released daemons made of it, so what these functions do must not change:
add new ones instead, under a new name in SAMPLES. `python -m tests.support.sample_state FOLDER`
writes the fixture that the folder is named after.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tensoryard
from tests.support.arrays import DTYPES, bits
from tests.support.credentials import token_of, write_tokens
from tests.support.polling import wait_until
from tests.support.trainable_tables import make_table
from tools.daemon import ROOT, Daemon


def counting(dtype, shape, start=0):
    numbers = np.arange(start, start + int(np.prod(shape))).reshape(shape)
    if dtype == "string":
        return np.vectorize(lambda n: b"\xff" * (n % 3) + b"%d" % n, [object])(numbers)
    return numbers % 2 == 1 if dtype == "bool" else numbers.astype(dtype)


def create(yard, box):
    ops, names = yard.raw_ops, {"container": box.name}
    for dtype in DTYPES:
        box.variable(dtype, counting(dtype, (4, 3)))
        table = box.table(dtype, key_dtype="int64", value_dtype=dtype, value_shape=2)
        table.insert([1, 2, 3], counting(dtype, (3, 2)))
    box.table("words", key_dtype="string", value_dtype="int32").insert(["", "é"], [1, 2])
    box.variable("scalar", 1.5)
    box.variable("empty", dtype="string", shape=(0, 2))
    box.variable("doomed", 1)
    dense = ops.MutableDenseHashTableV2(
        empty_key=[0, 0], deleted_key=[0, 1], value_dtype="float32", shared_name="dense", **names
    )
    ops.LookupTableInsertV2(table_handle=dense, keys=[[1, 2]], values=[3.0])
    for name in ("static", "filled later", "never filled"):
        ops.HashTableV2(key_dtype="int32", value_dtype="int32", shared_name=name, **names)
    ops.InitializeTableV2(table_handle=box.table("static"), keys=[1], values=[2])


def change(yard, box):
    for dtype in DTYPES:
        variable, table = box.variable(dtype), box.table(dtype)
        variable[::-2, 1:] = counting(dtype, (2,), 20)
        yard.raw_ops.ResourceScatterUpdate(
            resource=variable, indices=[2, 0], updates=counting(dtype, (2, 3), 30)
        )
        table.remove([2])
        table.insert([3, 4], counting(dtype, (2, 2), 40))
    box.table("words").replace(["imported"], [7])
    box.variable("scalar").assign_add(1)
    box.variable("zeros", dtype="float32", shape=(1000,))
    box.delete("doomed")
    yard.raw_ops.InitializeTableV2(table_handle=box.table("filled later"), keys=[3], values=[4])


def create_maps_and_streams(yard, box):
    for name, ordered in (("ordered", True), ("unordered", False)):
        components = dict(zip(DTYPES, DTYPES, strict=True))
        staged = box.staging_map(name, components, ordered=ordered, capacity=99, max_attempts=2)
        for key in (5, -1, 3, 4):
            staged.put(key, [counting(dtype, (2,), key + 1) for dtype in DTYPES])
        staged.put(9, {"string": "half"})
        staged.take(5).release()
        staged.take(4, lease=86400)
    box.staging_map("cleared", ["int8"], memory_limit=100).put(1, [1])
    box.staging_map("expiring", ["int8", "int8"], expire_after=0.001)
    stream = box.quantile_stream("stream", ["a", "é"], epsilon=0.05)
    stream.add(counting("float64", (500, 2)))
    stream.flush(4, forget_parts=True)
    stream.add([[1, np.nan]], 2.5, part="first")


def change_maps_and_streams(yard, box):
    ops = yard.raw_ops
    for staged in map(box.staging_map, ("ordered", "unordered")):
        staged.take(5).release()
        staged.take(3).ack()
        staged.put(9, {"bool": True})
    names = {"container": box.name, "shared_name": "unordered"}
    ops.MapUnstage(key=np.int64(-1), indices=[0], dtypes=["bool"], **names)
    box.staging_map("cleared").clear()
    box.staging_map("cleared").close()
    expiring = box.staging_map("expiring")
    expiring.put(1, {"0": 1})
    wait_until(lambda: expiring.stats().expired)
    stream = box.quantile_stream("stream")
    stream.add(counting("float32", (100, 2)), counting("float64", (100,)), part="second")
    ops.BoostedTreesQuantileStreamResourceAddSummaries(
        quantile_stream_resource_handle=stream, summaries=[[[7.0, 1.0, 0.0, 1.0]]] * 2
    )
    flushed = box.quantile_stream("flushed", 1)
    flushed.add([1, 2, 3])
    flushed.flush(2)


def create_datasets(yard, box):
    rows = tensoryard.data.from_tensor_slices({"x": np.zeros((12, 1000)), "y": np.arange(12)})
    dataset = box.dataset("rows", rows.map(lambda row: row["y"] * 2).shuffle(5, seed=1).take(9))
    box.dataset("numbers", tensoryard.data.range(3))
    for job in ("finished", "deleted"):
        list(dataset.read(job))


def change_datasets(yard, box):
    dataset = box.dataset("rows")
    dataset.delete_job("deleted")
    list(dataset.read("held", epoch=1))
    take = {"dataset": dataset, "job": "held", "epoch": 2, "reader": 1, "lease": 86400}
    while (page := yard.raw_ops.DatasetJobTake(**take, ticket=1)).indices.size < 9:
        assert not page.done
    wait_until(
        lambda: yard.raw_ops.DatasetJobTake(**take, ticket=1) and dataset.jobs()["held"].length
    )
    yard.raw_ops.DatasetJobAck(dataset=dataset, job="held", epoch=2, reader=1, indices=[0, 4, 5])


def create_training_tables(yard, box):
    layout = {"key_dtype": "string", "value_dtype": "float16", "value_shape": 19}
    for name, initializer, optimizer in [
        ("plain sgd", tensoryard.Constant(2), tensoryard.SGD(0.5)),
        ("sgd", tensoryard.Uniform(-1, 2, 3), tensoryard.SGD(0.5, 0.9)),
        ("adagrad", tensoryard.Normal(1, 2, -3), tensoryard.Adagrad(0.5, 0.2, 1e-3)),
        ("row-wise", tensoryard.Uniform(seed=0), tensoryard.RowwiseAdagrad()),
        ("adam", tensoryard.Normal(seed=0), tensoryard.Adam(0.5, 0.8, 0.9, 1e-3)),
        ("ftrl", tensoryard.Uniform(seed=0), tensoryard.Ftrl(0.5, 0.2, 0.1, 0.3, 0.4)),
    ]:
        table = box.table(name, initializer=initializer, optimizer=optimizer, **layout)
        table.apply_gradients(["a", "b", "a"], counting("float32", (3, 19)))
    bounds = {
        "max_rows": 2,
        "max_bytes": 9999,
        "eviction": "lfu",
        "time_to_live": 1e6,
        "admit_after": 2,
    }
    layout = {"key_dtype": "int64", "value_dtype": "float32", "value_shape": 5}
    box.table("bounded", initializer=tensoryard.Normal(seed=1), **layout, **bounds).lookup(
        [1, 1, 1, 2, 2, 3]
    )


def change_training_tables(yard, box):
    for name in ("plain sgd", "sgd", "adagrad", "row-wise", "adam", "ftrl"):
        box.table(name).apply_gradients(["b", "c"], counting("float32", (2, 19)))
        box.table(name).lookup(["d"])
    box.table("adam").replace(*box.table("adam").export_with_slots())
    box.table("bounded").lookup([1, 3])


def create_sharded_tables(yard, box):
    adam = {
        "initializer": tensoryard.Normal(seed=1),
        "optimizer": tensoryard.Adam(0.5, epsilon=1e-7),
    }
    box.table("sharded", key_dtype="string", value_dtype="int32", sharded=True).replace(
        [f"word {i}" for i in range(50)], np.arange(50, dtype=np.int32)
    )
    box.table("sharded adam", key_dtype="int64", value_dtype="float32", sharded=True, **adam)
    for name in "abcd":
        box.variable(f"whole {name}", 1)


def change_sharded_tables(yard, box):
    box.table("sharded").remove([f"word {i}" for i in range(10)])
    box.table("sharded adam").apply_gradients(np.arange(40), np.ones(40, np.float32))


def create_failures_and_snapshots(yard, box):
    dataset = box.dataset("d", tensoryard.data.range(5))
    dataset.take("job", max_attempts=1).release()
    stream = box.quantile_stream("stream", 1)
    stream.add([1, 2, 3], part="first")
    stream.flush(2)
    box.snapshot("s")


def change_failures_and_snapshots(yard, box):
    dataset = box.dataset("d")
    dataset.take("job", max_attempts=1).release()
    dataset.take("job").release()
    dataset.take("requeued", max_attempts=1).release()
    dataset.requeue("requeued")
    stream = box.quantile_stream("stream")
    stream.add([4, 5], part="second")
    stream.flush(2)


def create_altered_tables(yard, box):
    bounds = {"max_rows": 50, "eviction": "lfu", "time_to_live": 1e9, "expiry": "write"}
    for name in "ab":
        table = make_table(box, name, value_dtype="bfloat16", sharded=name == "a", **bounds)
        table.apply_gradients([1, 2, 3], counting("float32", (3, 5)))
        table.find([1, 1, 2])  # No two rows tie, so each run evicts the same one.
    box.table("a").alter(learning_rate=0.5)


def change_altered_tables(yard, box):
    for name in "ab":
        table = box.table(name)
        table.alter(max_rows=2)
        table.apply_gradients([1], counting("float32", (1, 5)))
        table.rename(name * 2)
        table.find([1])
    time.sleep(1.5)  # Until those uses are in the journal.


def create_named_columns(yard, box):
    table = box.table("named", key_dtype="int64", value_dtype="float32", value_shape=[2])
    table.alter(columns=["price", "size"])
    table.insert([1], [[2, 3]])


def change_named_columns(yard, box):
    table = box.table("named-later", key_dtype="int64", value_dtype="float32", value_shape=[1])
    table.alter(columns=["age"])


def create_rl(yard, box):
    policy = box.model("policy", keep=2)
    for start in range(3):
        policy.publish(
            {dtype: counting(dtype, (2, 3), start) for dtype in DTYPES if dtype != "string"}
        )
    yard.raw_ops.ModelUpload(model=policy, upload=7, start=0, values=[np.int32([1])])
    box.model("unpublished")
    settings = {"capacity": 40, "priority_exponent": 0.5, "min_size": 2, "samples_per_insert": 8}
    replay = box.replay_buffer("replay", {"obs": "float32", "note": "string"}, **settings)
    replay.add({"obs": counting("float32", (50, 2)), "note": counting("string", (50,))}, range(50))
    replay.sample(3)
    box.replay_buffer("empty replay", {"x": "int8"}, capacity=1)
    components = {"tokens": "int64", "reward": "float32"}
    rollouts = box.staging_map("rollouts", components, group_size=2, max_attempts=1)
    for key in range(8):
        rollouts.put(key, {"tokens": [key]}, group=key // 2, version=key)
    for _ in range(4):
        rollouts.take(lacking=["reward"]).fill({"reward": 1})
    rollouts.set_min_version(1)
    rollouts.take(lacking=["reward"], lease=86400)


def change_rl(yard, box):
    policy, replay, rollouts = (
        box.model("policy"),
        box.replay_buffer("replay"),
        box.staging_map("rollouts"),
    )
    policy.publish({"large": np.ones(700_000, np.int8), "none": np.zeros((0, 2)), "step": 4})
    yard.raw_ops.ModelUpload(model=policy, upload=8, start=0, values=[np.int32([2])])
    yard.raw_ops.ModelDropUpload(model=policy, upload=8)
    keys = replay.add({"obs": counting("float32", (5, 2)), "note": counting("string", (5,))})
    replay.update_priorities(keys[:2], [0, 0.25])
    replay.sample(4)
    rollouts.put(20, {"tokens": [20]}, group=10)
    rollouts.take_batch(1, lacking=["reward"])[0].release()
    rollouts.set_min_version(3)


def create_tiered_tables(yard, box):
    rows = counting("float32", (300, 5))
    make_table(box, "tiered", memory_bytes=4096, max_rows=1000).apply_gradients(range(300), rows)
    make_table(box, "tiered later", sharded=True, time_to_live=1e6, expiry="write").lookup(
        range(99)
    )
    words = box.table("tiered words", key_dtype="string", value_dtype="string", memory_bytes=1)
    words.insert(counting("string", (50,)), counting("string", (50,), 7))
    layout = {"key_dtype": "int32", "value_dtype": "float32", "value_shape": 5}
    for name, memory_bytes in (("8-bit", None), ("tiered 8-bit", 1000)):
        table = box.table(name, **layout, quantization="uint8", memory_bytes=memory_bytes)
        table.insert(range(300), rows * rows)


def change_tiered_tables(yard, box):
    box.table("tiered later").alter(memory_bytes=2048)
    for name in "tiered", "tiered later", "8-bit", "tiered 8-bit":
        box.table(name).remove(range(0, 300, 3))
        box.table(name).insert(range(250, 350), counting("float32", (100, 5)))
    box.table("tiered words").remove(counting("string", (10,)))


# By the name of their folder in tests/fixtures.
SAMPLES = {
    "format-1": (create, change),
    "format-1-maps-and-streams": (create_maps_and_streams, change_maps_and_streams),
    "format-1-datasets": (create_datasets, change_datasets),
    "format-1-training": (create_training_tables, change_training_tables),
    "format-1-sharded": (create_sharded_tables, change_sharded_tables),
    "format-3-rl": (create_rl, change_rl),
    "format-3-tiered": (create_tiered_tables, change_tiered_tables),
}
# The samples that each folder of tests/fixtures holds.
FIXTURES = {name: [steps] for name, steps in SAMPLES.items()} | {
    "format-2": [steps for name, steps in SAMPLES.items() if name.startswith("format-1")],
    "format-2-snapshots": [(create_failures_and_snapshots, change_failures_and_snapshots)],
    "format-2-altered": [(create_altered_tables, change_altered_tables)],
    "format-3": [
        SAMPLES["format-1"],
        (create_altered_tables, change_altered_tables),
        (create_named_columns, change_named_columns),
    ],
}


def set_rows_as_released(box):
    """Gives the tables of `create_training_tables` the rows that they have in the fixtures.

    Those were rounded to the nearest float16, which no step does any more. rows.npz is what an
    earlier daemon exported from the fixture, so its slots have no count of steps.
    """
    with np.load(ROOT / "tests/fixtures/format-1-training/rows.npz") as exported:
        for name in {info.handle.name for info in box.resources()} & {
            each.split(".")[0] for each in exported
        }:
            box.table(name).replace(
                *(exported[f"{name}.{part}"] for part in ("keys", "rows", "slots"))
            )


def with_stream_as_released(found):
    """Changes the result of `everything` to have the stream that the fixtures have.

    Its parts were merged on arrival, which they no longer are. stream.npz is what an earlier daemon
    read from the fixture.
    """
    key = "stream", "quantile_stream"
    with np.load(ROOT / "tests/fixtures/format-1-maps-and-streams/stream.npz") as read:
        spec, state, (_, _, *rest) = found[key]
        state = state | {"summary_rows": int(read["summary_rows"])}
        return found | {key: (spec, state, [bits(read["quantiles"]), bits(read["error"]), *rest])}


def create_all(yard, box):
    for first, _ in SAMPLES.values():
        first(yard, box)


def change_all(yard, box):
    for _, second in SAMPLES.values():
        second(yard, box)


def large_value():
    """Just enough for a dump of its own, and it compresses to nothing."""
    return np.ones(1 << 20, np.int8)


def write_fixtures(folder):
    """A killed daemon's folder, with a checkpoint and a journal after it, and a backup."""
    firsts, seconds = zip(*FIXTURES[folder.name], strict=True)
    folder.mkdir()
    scratch = tempfile.TemporaryDirectory()
    # A token with a folder, since its datasets are stored in another way than an operator's.
    tokens = write_tokens(Path(scratch.name, "tokens"), root="admin:*", team="admin:sample files:a")
    with scratch, Daemon("--checkpoint-threshold=1GiB", tokens) as daemon:
        root, yard = (
            tensoryard.connect(daemon.address, token=token_of(name)) for name in ("root", "team")
        )
        box = yard.container("sample")
        box.set_durability("sync")
        for write in firsts:
            write(yard, box)
        root.container("large").variable("v", large_value())
        root.checkpoint()
        for write in seconds:
            write(yard, box)
        box.backup(folder / "sample.backup")
        daemon.stop()
        shutil.make_archive(folder / "data", "xztar", daemon.data_dir, owner="root", group="root")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
