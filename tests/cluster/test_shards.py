"""A cluster answers as one daemon does, to any client and through any daemon."""

import concurrent.futures
import itertools
import multiprocessing
import subprocess
import zlib

import numpy as np
import pytest

import tensoryard
from tensoryard._base._grpc import grpc
from tensoryard._protocol import _framing, _hash_slots, _split
from tensoryard._transport._grpcio import SERVICE
from tensoryard.v1 import ops_pb2, values_pb2
from tests.conformance.cases import CASE_FILES, check_replay
from tests.support import sample_state
from tests.support.arrays import bits, random_array
from tests.support.polling import wait_until
from tests.support.resource_contents import contents, everything, with_slots
from tests.support.restored import as_restored
from tests.support.workers import add_fifty
from tools.daemon import ROOT, Daemon

ROWS = {"key_dtype": "int64", "value_dtype": "float32", "value_shape": 4, "sharded": True}
TRAINED = ROWS | {"initializer": tensoryard.Normal(seed=3), "optimizer": tensoryard.Adam(0.1)}


@pytest.fixture
def single(daemon):
    """A container of a daemon that is in no cluster."""
    with tensoryard.connect(daemon.address) as client:
        yield client.container("box")
        client.container("box").reset()


def documented_slot(elements):
    bits = 0
    for element in elements:
        bits ^= zlib.crc32(element) if isinstance(element, bytes) else element % 2**64
        for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
            bits = (bits ^ bits >> 33) * factor % 2**64
        bits ^= bits >> 33
    return bits >> 54


def test_the_hash_is_the_documented_one(box):
    random = np.random.default_rng(1)
    for dtype in ("int32", "int64", "string"):
        for width in (1, 3):
            keys = random_array(random, dtype, (50, width))
            assert _hash_slots.of_keys(keys).tolist() == [
                documented_slot(key) for key in keys.tolist()
            ]
    for name in ("w", "w/momentum", "é", "a b"):
        slot = documented_slot([b"box", name.partition("/")[0].encode()])
        assert (
            box.variable(name, 1).describe().state["slot"]
            == slot
            == _hash_slots.of_name("box", name)
        )


@pytest.mark.parametrize(
    ("key_dtype", "key_shape"), [("int64", ()), ("int32", (2,)), ("string", ())]
)
@pytest.mark.parametrize("value_dtype", ["float32", "string"])
def test_a_sharded_table_behaves_as_a_dict(yard, box, key_dtype, key_shape, value_dtype):
    random = np.random.default_rng(2)
    yard.raw_ops.OpenTable(
        container="box", shared_name="t", key_dtype=key_dtype, key_shape=key_shape,
        value_dtype=value_dtype, value_shape=[2], sharded=True,
    )  # fmt: skip
    table, model = box.table("t"), {}
    pool = random_array(random, key_dtype, (200, *key_shape))
    for _ in range(60):
        batch = [(), (0,), (1,), (40,), (3, 5)][random.integers(5)]
        keys = pool[random.integers(len(pool), size=batch)]
        keys = np.asarray(keys, pool.dtype)
        values = random_array(random, value_dtype, (*batch, 2))
        names = [repr(key) for key in keys.reshape(-1, *key_shape).tolist()] if keys.size else []
        rows = values.reshape(len(names), 2)
        match random.integers(4):
            case 0 | 1:
                table.insert(keys, values)
                model.update(zip(names, rows, strict=True))
            case 2:
                table.remove(keys)
                model = {name: row for name, row in model.items() if name not in names}
            case 3:
                expected = rows.copy()
                for i, name in enumerate(names):
                    expected[i] = model.get(name, rows[i])
                assert bits(table.find(keys, values)) == bits(expected.reshape(values.shape))
                assert table.contains(keys).ravel().tolist() == [name in model for name in names]
    assert len(table) == table.describe().size == len(model)
    assert contents(table) == {name: bits(row[None]) for name, row in model.items()}


def test_rows_are_spread_evenly_and_exported_in_pages(box):
    table = box.table("t", **ROWS)
    keys = np.arange(90_000)
    table.replace(keys, np.repeat(keys[:, None], 4, 1).astype(np.float32))
    state = table.describe().state
    assert state["shards"] == ("a", "b", "c")
    assert state["shard_sizes"] == pytest.approx([30_000] * 3, rel=0.03)
    pages = list(table.export_pages())
    assert len(pages) > 20
    np.testing.assert_array_equal(np.sort(np.concatenate([keys for keys, _ in pages])), keys)
    assert all((values[:, 3] == keys).all() for keys, values in pages)

    pages = table.export_pages()
    next(pages)
    table.replace([1], [[1, 2, 3, 4]])
    with pytest.raises(tensoryard.AbortedError, match="an import replaced its rows"):
        next(pages)


def test_training_gives_the_bits_that_one_daemon_does(yard, box, single):
    random = np.random.default_rng(3)
    tables = [box.table("t", **TRAINED), single.table("t", **TRAINED)]
    for step in range(12):
        keys = random.integers(60, size=(6, 5))
        bags = [
            {},
            {"combiner": "sum"},
            {"combiner": "mean", "weights": random.random((6, 5), np.float32)},
            {"combiner": "mean", "offsets": [0, 0, 7, 30]},
        ][step % 4]
        keys = keys.ravel() if "offsets" in bags else keys
        spread, whole = (table.lookup(keys, **bags) for table in tables)
        np.testing.assert_allclose(spread, whole, atol=1e-5 if bags else 0, rtol=0)
        np.testing.assert_allclose(tables[0].find(keys, **bags), whole, atol=1e-5)
        gradients = random.standard_normal(whole.shape, np.float32)
        for table in tables:
            table.apply_gradients(keys, gradients, learning_rate=0.05, **bags)
    assert with_slots(tables[0]) == with_slots(tables[1])


def test_bad_arguments_get_the_errors_that_one_daemon_gives(box, single):
    tables = [box.table("t", **TRAINED), single.table("t", **TRAINED)]
    keys = np.arange(30)
    for call in (
        lambda table: table.insert(keys, np.zeros((30, 3), np.float32)),
        lambda table: table.insert(keys, np.zeros((29, 4), np.float32)),
        lambda table: table.find(keys, np.zeros((30, 2), np.float32)),
        lambda table: table.apply_gradients(keys, np.zeros((3, 4), np.float32)),
        lambda table: table.apply_gradients(keys, np.float32([[1] * 4] * 29 + [[np.nan] * 4])),
        lambda table: table.lookup(keys, combiner="sum", offsets=[0, 31]),
    ):
        messages = []
        for table in tables:
            with pytest.raises(tensoryard.InvalidArgumentError) as error:
                call(table)
            messages.append(str(error.value))
        assert messages[0] == messages[1]
    assert len(tables[0]) == 0


def test_a_batch_keeps_its_order_and_says_which_op_failed(yard, box):
    table, other = box.table("t", **ROWS), box.table("u", **TRAINED)
    variables = [box.variable(f"v{i}", i) for i in range(6)]
    keys, ones = np.arange(20), np.ones((20, 4), np.float32)
    with yard.batch() as batch:
        before = batch.find(table, keys)
        batch.insert(table, keys, ones)
        after, none = batch.find(table, keys), batch.lookup(other, np.int64([]))
    assert (before.result().sum(), after.result().sum(), none.result().shape) == (0, 80, (0, 4))

    with yard.batch() as batch:
        for source, target in itertools.pairwise(variables):
            value = batch.raw_ops.ReadVariableOp(resource=source, dtype="int32")
            batch.raw_ops.AssignAddVariableOp(resource=target, value=value)
    assert variables[-1].read() == 15

    batch = yard.batch()
    found = batch.find(table, keys)
    batch.lookup(table, keys)
    with pytest.raises(tensoryard.FailedPreconditionError, match="without an initializer") as error:
        batch.run()
    assert (error.value.op_index, found.result().sum()) == (1, 80)


def test_tensorflows_ops_work_on_a_sharded_table(yard, box):
    ops, table = yard.raw_ops, box.table("t", **ROWS)
    handle = ops.MutableHashTableOfTensorsV2(
        key_dtype="int64", value_dtype="float32", value_shape=[4], container="box", shared_name="t"
    )
    table.insert([-1], [[0, 0, 0, 0]])
    keys, values = np.arange(100), np.random.default_rng(4).random((100, 4), np.float32)
    ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)
    assert ops.LookupTableSizeV2(table_handle=handle) == len(table) == 100
    exported = ops.LookupTableExportV2(table_handle=handle, Tkeys="int64", Tvalues="float32")
    np.testing.assert_array_equal(exported.values[np.argsort(exported.keys)], values)
    ops.DestroyResourceOp(resource=handle)
    with pytest.raises(tensoryard.NotFoundError):
        table.find(keys)
    assert box.resources() == []
    assert not box.table("t", key_dtype="string", value_dtype="int32").sharded
    with pytest.raises(tensoryard.InvalidArgumentError, match="sharded false, not true"):
        ops.OpenTable(
            container="box", shared_name="t", key_dtype="string", value_dtype="int32", sharded=True
        )


def test_racing_creators_get_one_table(box):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        tables = list(pool.map(lambda i: box.table(f"t{i % 2}", **ROWS), range(16)))
    assert len({table.handle for table in tables}) == 2


def test_an_import_that_fails_leaves_the_table_and_holds_nothing_up(box, shared_cluster):
    table = box.table("t", **ROWS)
    table.insert([1], [[1, 1, 1, 1]])

    def pages():
        yield np.arange(100), np.zeros((100, 4), np.float32)
        assert len(table) == 1
        raise KeyError

    with pytest.raises(KeyError):
        table.replace_pages(pages())
    assert table.export()[0].tolist() == [1]


def test_every_kind_works_whole_and_backs_up_into_one_daemon(yard, box, single, daemon, tmp_path):
    with tensoryard.connect(daemon.address) as alone:
        for client, container in ((yard, box), (alone, single)):
            sample_state.create_all(client, container)
            sample_state.change_all(client, container)
            container.table("spread", **TRAINED).apply_gradients(
                np.arange(999), np.ones((999, 4), np.float32)
            )
    expected = everything(single)
    assert everything(box) == expected
    assert len({info.state.get("shard") for info in box.resources()}) == 4
    assert box.info().resource_count == yard.containers()[0].resource_count == len(expected)

    assert box.backup(tmp_path / "cluster").resource_count == len(expected)
    single.backup(tmp_path / "single")
    single.reset()
    single.restore(tmp_path / "cluster")
    expected = as_restored(expected)
    assert everything(single) == expected
    for name in ("single", "cluster"):
        pinned = box.table("spread")
        box.variable("extra", 1)
        pinned.remove(np.arange(500))
        assert box.restore(tmp_path / name).resource_count == len(expected)
        assert everything(box) == expected
        assert len(pinned) == 999
    assert box.reset() == len(expected)


def test_a_damaged_backup_changes_no_shard(box, tmp_path):
    table = box.table("t", **ROWS)
    table.replace(np.arange(50_000), np.ones((50_000, 4), np.float32))
    box.backup(tmp_path / "file")
    (tmp_path / "file").write_bytes((tmp_path / "file").read_bytes()[:-9])
    table.replace([7], [[1, 2, 3, 4]])
    with pytest.raises(tensoryard.DataLossError, match="cut short"):
        box.restore(tmp_path / "file")
    assert table.export()[0].tolist() == [7]


def test_what_outgrows_a_message_reaches_its_shard(box):
    large = np.random.default_rng(5).random((700, 1000), np.float32)
    for name in "uvw":
        assert bits(box.variable(name, large).read()) == bits(large)
        table = box.table(name, key_dtype="int64", value_dtype="float32", value_shape=1000)
        table.replace(np.arange(700), large)
        assert bits(table.find([699])) == bits(large[699:])
        stream = box.quantile_stream(name, features=1)
        stream.add(large.ravel())
        assert stream.stats().count[0] == large.size


def test_waits_are_forwarded(box):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for name in "uvw":
            staged = box.staging_map(name, ["int32"])
            taken = pool.submit(staged.take, 5)
            wait_until(lambda staged=staged: staged.describe().state["waiting"] == 1)
            staged.put(5, [50])
            assert list(taken.result().values()) == [50]
            with pytest.raises(tensoryard.DeadlineExceededError, match="key 6"):
                staged.take(6, timeout=0.05)


def test_the_feed_has_every_shards_changes(box):
    table = box.table("t", **ROWS)
    feed = box.changes()
    table.insert(np.arange(300), np.ones((300, 4), np.float32))
    box.variable("v", 1)
    changes = feed.poll()
    assert sorted(np.concatenate([each.keys for each in changes if each.handle.name == "t"])) == [
        *range(300)
    ]
    assert [(each.handle.name, each.type) for each in changes if each.handle.name != "t"] == [
        ("v", "changed")
    ]
    assert len(box.changes(changes[0].position).poll()) == len(changes) - 1
    assert feed.poll() == []
    with pytest.raises(tensoryard.OutOfRangeError, match="too old"):
        box.changes("x=1")


def test_listings_are_merged_across_pages(yard, box):
    with yard.batch() as batch:
        for i in range(1200):
            batch.raw_ops.OpenVariable(
                container="box", shared_name=f"{i:04}", dtype="int32", shape=[]
            )
    box.table("0999", **ROWS).insert(np.arange(50), np.ones((50, 4), np.float32))
    listed = [(info.handle.name, info.size) for info in yard.resources()]
    assert listed == [(f"{i:04}", 1) for i in range(999)] + [("0999", 50)] + [
        (f"{i:04}", 1) for i in range(999, 1200)
    ]


def test_one_op_needs_its_variables_on_one_shard(yard, box):
    by_shard = {box.variable(f"v{i}", 1.0).describe().state["shard"]: f"v{i}" for i in range(9)}
    first, second = by_shard["a"], by_shard["b"]
    step = {"lr": 0.5, "grad": 1.0, "momentum": 0.0, "var": box.variable(first)}
    with pytest.raises(tensoryard.FailedPreconditionError, match="not all on one shard"):
        yard.raw_ops.ResourceApplyMomentum(accum=box.variable(second), **step)
    yard.raw_ops.ResourceApplyMomentum(accum=box.variable(first + "/momentum", 0.0), **step)
    assert box.variable(first).read() == 0.5


@pytest.mark.parametrize("cases", CASE_FILES, ids=lambda path: path.stem)
def test_a_standby_gives_what_tensorflow_gave(shared_cluster, cases):
    standby = shared_cluster.with_role("a", "in_sync")[0]
    flags = "--backend", "tensoryard", "--address", standby.address
    # The optimizers' cases name their variables var, m and v.
    check_replay(cases, *flags, may_be_refused="not all on one shard")
    with tensoryard.connect(standby.address) as client:
        for container in client.containers():
            client.container(container.name).reset()


def execute(address, op, handle, **fields):
    """As a client that has only the protos."""
    request = ops_pb2.ExecuteRequest(reply_encoding=ops_pb2.TYPED, **fields.pop("request", {}))
    inputs = request.ops.add(op=op).inputs
    inputs["table_handle"].resource.CopyFrom(
        values_pb2.ResourceRef(container=handle.container, name=handle.name)
    )
    for name, tensor in fields.items():
        inputs[name].tensor.CopyFrom(tensor)
    with grpc.insecure_channel(address) as channel:
        reply = channel.unary_unary(SERVICE + "Execute")(request.SerializeToString())
    return ops_pb2.ExecuteResponse.FromString(reply).results[0].outputs


def test_a_part_is_served_only_by_its_shard_and_applies_once_in_each_slot(shared_cluster):
    with tensoryard.connect(shared_cluster.address) as yard:
        settings = {"initializer": tensoryard.Constant(0), "optimizer": tensoryard.SGD(1.0)}
        table = yard.container("parts").table("t", **ROWS | settings)
        keys = np.arange(90)
        slots = _hash_slots.of_keys(keys[:, None])

        def step(address, chosen, **request):
            count, ones = len(chosen), [-1] * 4 * len(chosen)
            execute(
                address, "TableApplyGradients", table.handle, request=request,
                keys=values_pb2.Tensor(dtype="INT64", shape=[count], ints=chosen),
                gradients=values_pb2.Tensor(dtype="FLOAT32", shape=[count, 4], floats=ones),
            )  # fmt: skip

        # The first slots are shard a's.
        part = {"slots": np.packbits(np.arange(1024) < 100, bitorder="little").tobytes()}
        request_id = ops_pb2.RequestId(client=b"test", sequence=1)
        for shard, chosen, code in (
            ("b", keys[slots < 100], "UNAVAILABLE"),
            ("a", keys, "INVALID_ARGUMENT"),
        ):
            with pytest.raises(grpc.RpcError) as error:
                step(shared_cluster.primary(shard).address, chosen, **part)
            assert error.value.code().name == code
        step(shared_cluster.primary("a").address, keys[slots < 100], id=request_id, **part)
        assert 0 < len(table) == (slots < 100).sum()
        for daemon in shared_cluster.daemons:
            step(daemon.address, keys, id=request_id)
        assert (table.find(keys) == 1).all()
        yard.container("parts").reset()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_use_the_parents_objects(shared_cluster, method):
    with tensoryard.connect(shared_cluster.address) as yard:
        counter = yard.container("workers").variable("v", 0)
        context = multiprocessing.get_context(method)
        workers = [context.Process(target=add_fifty, args=[counter], daemon=True) for _ in "ab"]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(60)
        assert counter.read() == 100
        counter.delete()


def test_the_cpp_client_splits_and_joins(shared_cluster):
    program = ROOT / "out/bazel-bin/tests/cluster_client_test"
    subprocess.run([program], env={"TENSORYARD_ADDRESS": shared_cluster.address}, check=True)


def test_the_command_line_imports_and_mirrors_a_sharded_table(shared_cluster, single, daemon):
    run, file = shared_cluster.run, shared_cluster.folder / "rows.csv"
    file.write_text("".join(f"w{i},{i},1\n" for i in range(3000)))
    run("import", "box/t", file.name, "--sharded")
    assert run("get", "box/t", "w7", "w2999", "w8").stdout.split()[1::2] == [
        f"[{i}.0,1.0]" for i in (7, 2999, 8)
    ]
    run("mirror", "box", "--to", daemon.address, "--once")
    assert single.table("t").sharded
    single.delete("_mirror")
    with tensoryard.connect(shared_cluster.address) as yard:
        assert everything(yard.container("box")) == everything(single)
        assert min(yard.container("box").table("t").describe().state["shard_sizes"]) > 800
    assert run("rm", "--all", "box").stdout == "deleted 1\n"


def test_without_etcd_there_is_no_cluster(single, daemon):
    table = single.table("t", **ROWS)
    table.insert([1], [[1, 2, 3, 4]])
    assert table.sharded
    assert table.describe().state == {"hits": 0, "misses": 0}
    with pytest.raises(tensoryard.FailedPreconditionError, match="without --etcd"):
        tensoryard.connect(daemon.address).cluster_info()
    with Daemon() as other, pytest.raises(tensoryard.FailedPreconditionError, match="is in none"):
        tensoryard.connect(f"{daemon.address},{other.address}")


def test_a_client_splits_ops_as_the_daemon_declares_whatever_their_attributes(shared_cluster):
    with tensoryard.connect(shared_cluster.address) as yard:
        rule = yard._connection._caller._split_rules["LookupTableInsertV2"]
    keys = np.arange(100)
    inputs = {"keys": keys, "values": keys}
    attrs = _framing.attrs(mode=("string", "add"))
    op = _framing.Op("LookupTableInsertV2", inputs, attrs, sharding=((), ()))
    keyed = _split.KeyedOp.of(op, rule, np.arange(1024) % 2, 2)
    parts = [keyed.part(shard).inputs for shard in range(2)]
    assert sorted(np.concatenate([part["values"] for part in parts])) == keys.tolist()
    assert all(np.array_equal(part["keys"], part["values"]) for part in parts)
