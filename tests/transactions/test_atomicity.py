"""A transaction's ops apply together, once, and are seen together."""

import concurrent.futures
import contextlib
import threading

import grpc
import numpy as np
import pytest

import tensoryard
from tensoryard import data
from tests.support import raw_grpc
from tests.support.credentials import token_of, write_tokens
from tests.support.daemons import MESSAGE_LIMIT
from tests.support.random_ops import check_against_batches
from tests.support.resource_contents import everything
from tools.daemon import Daemon

pytestmark = pytest.mark.usefixtures("each_store")

ROWS = {"key_dtype": "int64", "value_dtype": "int64"}


@pytest.mark.parametrize("seed", range(3))
def test_transactions_give_what_batches_give_and_survive_a_kill(seed):
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        batched, box = check_against_batches(yard, seed, rounds=150)
        expected = everything(batched)
        assert everything(box) == expected
        daemon.restart()
        assert everything(box) == expected


def test_a_failure_names_its_op_and_applies_nothing(box):
    count, staged = box.variable("count", 0), box.staging_map("m", ["int64"])
    staged.put(1, [1])
    t = box.transaction()
    t.assign_add(count, 1)
    before = t.read(count)
    t.put(staged, 1, [2])
    with pytest.raises(tensoryard.AlreadyExistsError, match=r"op 2 \(StagingMapPut\)") as raised:
        t.run()
    assert raised.value.op_index == 2
    assert count.read() == 0
    with pytest.raises(tensoryard.AlreadyExistsError):
        before.result()


def test_a_block_that_raises_sends_nothing(box):
    count = box.variable("count", 0)
    with contextlib.suppress(KeyError), box.transaction() as t:
        t.assign_add(count, 1)
        raise KeyError
    with box.transaction():
        pass
    assert count.read() == 0


def test_no_reader_sees_part_of_a_transaction(box):
    accounts = [box.variable(f"account{i}", np.int64(100)) for i in range(3)]
    table, stop = box.table("t", **ROWS), threading.Event()
    table.insert([0], [0])

    def transfer(seed):
        random = np.random.default_rng(seed)
        for _ in range(300):
            source, target = random.permutation(3)[:2]
            with box.transaction() as t:
                t.assign_sub(accounts[source], 7)
                t.insert(table, [0], [1])
                t.assign_add(accounts[target], 7)
                t.insert(table, [0], [0])

    def audit():
        seen = set()
        while not stop.is_set():
            with box.transaction() as t:
                balances = [t.read(account) for account in accounts]
            seen.add((sum(each.result() for each in balances), table.find([0]).item()))
        return seen

    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        audits = pool.submit(audit)
        try:
            list(pool.map(transfer, range(4)))
        finally:
            stop.set()
        assert audits.result() == {(300, 0)}


def test_expect_makes_a_compare_and_set(box):
    count = box.variable("count", np.int64(0))

    def double_and_add(_):
        while True:
            seen = count.read()
            with contextlib.suppress(tensoryard.AbortedError):
                with box.transaction() as t:
                    t.expect(count, seen)
                    t.assign(count, 2 * seen + 1)
                return

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(double_and_add, range(60)))
    assert count.read() == 2**60 - 1
    t = box.transaction()
    t.expect(count, 5)
    with pytest.raises(tensoryard.AbortedError, match="is not the expected 5"):
        t.run()


@pytest.mark.parametrize("source", ["tuple", "batch", "element"])
@pytest.mark.parametrize("loss", ["ack", "transaction", "release", "expiry", "restore"])
def test_work_is_acknowledged_once_or_not_at_all(box, tmp_path, source, loss):
    count, staged = box.variable("count", 0), box.staging_map("m", ["int64"])
    dataset = box.dataset("d", data.range(1))
    staged.put(1, [1])
    take = {
        "tuple": staged.take,
        "batch": lambda **options: staged.take_batch(1, **options),
        "element": lambda **options: dataset.take("job", **options),
    }[source]

    def finish(leased):
        with box.transaction() as t:
            t.assign_add(count, 1)
            t.ack(leased)

    leased = take(lease=0.05 if loss == "expiry" else 600)
    if loss == "restore":
        box.backup(tmp_path / "backup")
        box.restore(tmp_path / "backup")
    elif loss != "expiry":
        finish(leased) if loss == "transaction" else getattr(leased, loss)()
    again = None if loss in ("ack", "transaction") else take(timeout=30)
    with pytest.raises(tensoryard.AbortedError):
        finish(leased)
    assert count.read() == (loss == "transaction")
    if again is not None:
        finish(again)
        assert count.read() == 1


def test_one_transaction_settles_several_leases(box):
    dataset, staged = box.dataset("d", data.range(3)), box.staging_map("m", ["int64"])
    for key in range(3):
        staged.put(key, [key])
    elements, batch = [dataset.take("job") for _ in range(3)], staged.take_batch(3)
    with batch, elements[0], box.transaction() as t:
        t.ack(elements[0])
        t.release(elements[1])
        t.ack(elements[2])
        t.release(batch[1])
        t.ack(batch)
    assert dataset.take("job").value == staged.take().key == 1
    assert dataset.jobs()["job"].acknowledged == 2
    assert len(staged) == 0
    staged.put(5, [5])
    with pytest.raises(tensoryard.InvalidArgumentError, match="taken with a lease"):
        box.transaction().ack(staged.pop())


def test_a_capped_table_evicts_only_rows_that_the_transaction_has_not_used(box):
    table = box.table("t", **ROWS, max_rows=6)
    table.insert(np.arange(6), np.arange(6))
    with box.transaction() as t:
        t.insert(table, [10, 11], [0, 0])
        t.remove(table, [10])
        t.insert(table, [12, 13, 14], [0, 0, 0])
        keys, _ = t.raw_ops.LookupTableExportV2(table_handle=table, Tkeys="int64", Tvalues="int64")
    assert sorted(keys.result()) == sorted(table.export()[0])
    assert len(table) == 6
    assert table.contains([11, 12, 13, 14]).all()
    t = box.transaction()
    for key in range(20, 27):
        t.insert(table, [key], [0])
    with pytest.raises(tensoryard.ResourceExhaustedError, match="max_rows"):
        t.run()
    assert not table.contains([20]).any()


def test_large_transactions_and_replies(box):
    table = box.table("t", key_dtype="int64", value_dtype="float32", value_shape=64)
    count, keys = box.variable("count", 0), np.arange(MESSAGE_LIMIT // 1024)
    with box.transaction() as t:
        t.insert(table, keys, np.ones((len(keys), 64), np.float32))
        for _ in range(1000):
            t.assign_add(count, 1)
        found = t.find(table, keys)
    assert found.result().all()
    assert count.read() == 1000
    t = box.transaction()
    t.assign_add(count, 1)
    for _ in range(5):
        t.find(table, keys)
    with pytest.raises(tensoryard.ResourceExhaustedError, match="reply"):
        t.run()
    assert count.read() == 1000


def test_what_a_transaction_cannot_hold_is_refused(yard, box):
    count, other = box.variable("count", 0), yard.container("other").variable("count", 0)
    with pytest.raises(tensoryard.InvalidArgumentError, match="transaction's container"):
        box.transaction().assign_add(other, 1)
    named = {"container": "box", "dtype": "int32", "shape": []}
    for error, message, op, arguments in [
        (tensoryard.InvalidArgumentError, "on its own", "DestroyResourceOp", {"resource": count}),
        (tensoryard.InvalidArgumentError, "on its own", "ReadChanges", {"container": "box"}),
        (tensoryard.InvalidArgumentError, "shared name", "VarHandleOp", named),
        (tensoryard.NotFoundError, "cannot create", "OpenVariable", named | {"shared_name": "new"}),
        (
            tensoryard.InvalidArgumentError,
            "one container",
            "OpenVariable",
            named | {"container": "other", "shared_name": "count"},
        ),
    ]:
        t = box.transaction()
        t.assign_add(count, 1)
        getattr(t.raw_ops, op)(**arguments)
        with pytest.raises(error, match=message) as raised:
            t.run()
        assert raised.value.op_index == 1
    assert count.read() == 0
    assert len(box.resources()) == 1


def test_a_transaction_needs_the_rights_of_all_its_ops(tmp_path):
    write_tokens(tmp_path / "tokens", writer="write:box", reader="read:box")
    with Daemon(f"--tokens={tmp_path / 'tokens'}") as daemon:
        writer, reader = (
            tensoryard.connect(daemon.address, token=token_of(name)).container("box")
            for name in ("writer", "reader")
        )
        writer.variable("count", 3)
        count = reader.variable("count")
        with reader.transaction() as t:
            seen = t.read(count)
        t = reader.transaction()
        t.read(count)
        t.assign_add(count, 1)
        with pytest.raises(tensoryard.PermissionDeniedError):
            t.run()
        assert seen.result() == count.read() == 3


@pytest.mark.parametrize("between", ["nothing", "kill", "checkpoint and kill"])
def test_a_retry_gets_the_first_answer_and_changes_nothing(between):
    add = raw_grpc.assign(dtype="INT64", shape=[20_000], ints=[1] * 20_000)
    add["op"] = "AssignAddVariableOp"
    ops = [raw_grpc.read("INT64"), add, raw_grpc.read("INT64") | {"discard_outputs": True}]
    request = raw_grpc.request(transaction=ops, id={"client": "bWU=", "sequence": 1})
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:

        def send():
            with grpc.insecure_channel(
                daemon.address, [("grpc.use_local_subchannel_pool", 1)]
            ) as to:
                return raw_grpc.execute(to, request)

        variable = yard.container("box").variable("v", np.zeros(20_000, np.int64))
        first = send()
        assert [len(result.outputs) for result in first.results] == [1, 0, 0]
        if "checkpoint" in between:
            yard.checkpoint()
        if "kill" in between:
            daemon.restart()
        assert send() == first
        assert (variable.read() == 1).all()


def test_patches_of_a_large_variable_copy_it_at_most_once():
    with Daemon("--memory-limit=128MiB") as daemon, tensoryard.connect(daemon.address) as yard:
        box = yard.container("box")
        grid = box.variable("grid", np.zeros((5_000, 256), np.float32))
        with box.transaction() as t:
            before = t.read(grid)
            for _ in range(50):
                t.scatter_add(grid, [7], 1)
        assert not before.result().any()
        assert (grid[7] == 50).all()


def test_an_op_cannot_store_an_earlier_output_beyond_the_memory_limit():
    with Daemon("--memory-limit=64MiB") as daemon, tensoryard.connect(daemon.address) as yard:
        box = yard.container("box")
        variables = [box.variable(f"v{i}", np.float32(0)) for i in range(40)]
        table = box.table("t", key_dtype="int64", value_dtype="float32", value_shape=1024)
        for variable in variables:
            with contextlib.suppress(tensoryard.ResourceExhaustedError), box.transaction() as t:
                t.raw_ops.AssignVariableOp(resource=variable, value=t.find(table, np.arange(900)))
        assert 32 << 20 < sum(info.bytes for info in box.resources()) <= 64 << 20


def test_work_whose_transaction_failed_is_not_acknowledged_by_its_block_or_loop(box):
    dataset, count = box.dataset("d", data.range(1)), box.variable("count", 0)
    staged = box.staging_map("m", ["int64"])
    staged.put(1, [1])
    staged.close()

    def finish(leased, expected):
        with contextlib.suppress(tensoryard.AbortedError), box.transaction() as t:
            t.ack(leased)
            t.expect(count, expected)

    for expected, acknowledged in ((1, 0), (0, 1)):
        with dataset.take("job", timeout=60) as element:
            finish(element, expected)
        assert dataset.jobs()["job"].acknowledged == acknowledged
    attempts = []
    for item in staged:
        attempts.append(item.attempts)
        finish(item, 2 - item.attempts)
    assert attempts == [1, 2]


def test_a_batch_with_a_tuple_that_was_settled_elsewhere_is_not_acknowledged(box):
    staged = box.staging_map("m", ["int64"])
    for key in range(3):
        staged.put(key, [key])
    batch = staged.take_batch(3)
    batch[0].release()
    with pytest.raises(tensoryard.AbortedError), box.transaction() as t:
        t.ack(batch)
    with box.transaction() as t:
        t.ack(batch[1:])
    assert (len(staged), staged.stats().leased) == (1, 0)


def test_a_transaction_may_enclose_a_block_but_not_a_loop(box):
    dataset, staged = box.dataset("d", data.range(1)), box.staging_map("m", ["int64"])
    with box.transaction() as t, dataset.take("job") as element:
        t.ack(element)
        t.put(staged, 1, [1])
    with pytest.raises(tensoryard.FailedPreconditionError, match="inside the loop"):
        list(map(box.transaction().ack, staged))
    assert (dataset.jobs()["job"].acknowledged, len(staged)) == (1, 1)


def test_an_array_may_be_reused_once_its_op_has_been_added(box):
    staged, buffer = box.staging_map("m", ["int64"]), np.zeros(2, np.int64)
    with box.transaction() as t:
        for key in range(3):
            buffer[:] = key
            t.put(staged, key, [buffer])
    assert staged.take_batch(3).stack(0).tolist() == [[0, 0], [1, 1], [2, 2]]


def test_a_release_must_come_before_the_acknowledgement_of_its_batch(box):
    staged = box.staging_map("m", ["int64"])
    staged.put(1, [1])
    batch, t = staged.take_batch(1), box.transaction()
    t.ack(batch)
    with pytest.raises(tensoryard.InvalidArgumentError, match="acknowledges"):
        t.release(batch[0])
    with box.transaction() as t:
        t.release(batch[0])
        t.ack(batch)
    assert len(staged) == 1
