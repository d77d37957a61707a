"""Connections, timeouts, batches, threads and workers."""

import gc
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import tensoryard
from tests.support.daemons import freeze
from tests.support.polling import wait_until
from tests.support.workers import add_fifty
from tools.daemon import Daemon


@pytest.mark.parametrize("listening", [False, True], ids=["refused", "silent"])
def test_connecting_to_nothing_fails_and_does_not_hang(listening):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        with pytest.raises(tensoryard.UnavailableError, match=f"answered at {address}") as caught:
            tensoryard.connect(address, connect_timeout=0.3)
    assert caught.value.code == grpc.StatusCode.UNAVAILABLE


def test_a_stalled_daemon_times_out_every_kind_of_call():
    with Daemon() as daemon, tensoryard.connect(daemon.address, timeout=0.3) as yard:
        table = yard.container().table("t", key_dtype="int64", value_dtype="int64", timeout=20)
        freeze(daemon.process)
        os.waitpid(daemon.process.pid, os.WUNTRACED)
        for call in (table.size, table.describe, lambda: table.replace([1], [1])):
            with pytest.raises(tensoryard.DeadlineExceededError, match=r"within 0\.3 s"):
                call()
        with pytest.raises(tensoryard.DeadlineExceededError, match=r"within 0\.05 s"):
            table.find([1], timeout=0.05)
        daemon.process.send_signal(signal.SIGCONT)
        assert table.find([1], 7, timeout=20).tolist() == [7]


def test_a_batch_mixes_objects_and_raw_ops(yard, box):
    table = box.table("t", key_dtype="string", value_dtype="int64")
    variable = box.variable("v", [10, 20, 30])
    with yard.batch() as batch:
        batch.insert(table, ["a", "b", "c"], [2, 0, 1])
        batch.remove(table, "c")
        batch.assign(variable, 11, 0)
        batch.assign_add(variable, [2, 2, 2])
        batch.assign_sub(variable, [1, 1, 1])
        batch.scatter_add(variable, [2], [100])
        rows = batch.find(table, ["a", "b"])
        picked = batch.raw_ops.ResourceGather(resource=variable, indices=rows, dtype="int32")
        known, tail = batch.contains(table, "c"), batch.read(variable, slice(1, None))
        with pytest.raises(tensoryard.FailedPreconditionError, match="not run yet"):
            rows.result()
    assert picked.result().tolist() == [131, 12]
    assert (known.result(), tail.result().tolist()) == (False, [21, 131])


def test_a_batch_stops_at_its_first_failure(yard, box):
    variable = box.variable("v", [1])
    batch = yard.batch()
    before = batch.read(variable)
    batch.assign_add(variable, [1, 2])
    skipped = batch.assign(variable, 9)
    with pytest.raises(tensoryard.InvalidArgumentError, match=r"op 1 \(AssignAdd") as caught:
        batch.run()
    assert pickle.loads(pickle.dumps(caught.value)).op_index == 1
    assert before.result().tolist() == variable.read().tolist() == [1]
    with pytest.raises(tensoryard.InvalidArgumentError):
        skipped.result()


def test_raw_ops_explain_mistakes(yard, box):
    assert not hasattr(yard.raw_ops, "Nope")
    assert "LookupTableFind" in dir(yard.raw_ops)
    with pytest.raises(tensoryard.UnimplementedError, match="did you mean LookupTableFindV2"):
        yard.raw_ops.LookupTableFindV3()
    with pytest.raises(tensoryard.InvalidArgumentError, match='no argument "dtyp"'):
        yard.raw_ops.VarHandleOp(dtyp="int8")
    with pytest.raises(tensoryard.InvalidArgumentError, match="must be a resource"):
        yard.raw_ops.LookupTableSizeV2(table_handle="box/t")
    with pytest.raises(
        tensoryard.InvalidArgumentError, match='expected a table, got variable "box/v"'
    ):
        yard.raw_ops.LookupTableSizeV2(table_handle=box.variable("v", 1))


def test_plain_numbers_take_the_dtype_of_their_group(yard, box):
    variable = box.variable("v", np.ones(1))
    yard.raw_ops.ResourceApplyGradientDescent(var=variable, alpha=0.1, delta=np.ones(1))
    assert variable.read().tolist() == [0.9]


def test_listing_describing_and_deleting(yard, box):
    box.table("x", key_dtype="string", value_dtype="bfloat16", value_shape=4).insert(
        "a", [1, 2, 3, 4]
    )
    box.variable("x", np.zeros((2, 3), np.int16))
    with pytest.raises(tensoryard.InvalidArgumentError, match="both a table and a variable"):
        box.describe("x")
    table, variable = box.resources()
    assert (table.size, table.spec["value_dtype"], table.spec["value_shape"]) == (
        1,
        "bfloat16",
        (4,),
    )
    assert (variable.size, variable.bytes, variable.spec) == (
        6,
        12,
        {"dtype": "int16", "shape": (2, 3)},
    )
    assert yard.containers() == [
        tensoryard.ContainerInfo("box", 2, table.bytes + 12, "journal", False)
    ]
    box.delete("x", kind="table")
    box.delete("x", kind="table", missing_ok=True)
    assert box.describe("x") == variable
    assert (box.reset(), yard.containers()) == (1, [])


def test_listings_hide_their_pages(yard):
    with yard.batch() as batch:
        for number in range(1100):
            batch.raw_ops.OpenVariable(
                container=f"c{number}", shared_name="v" * 600, dtype="bool", shape=[]
            )
    assert len(yard.containers()) == len(yard.resources()) == 1100


def test_threads_share_one_client(box):
    table = box.table("t", key_dtype="int64", value_dtype="int64")

    def work(number):
        for step in range(100):
            table.insert(number, step)
            assert table.find(number) == step

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))
    assert len(table) == 16


def test_a_client_leaves_no_threads_behind(daemon):
    before = set(threading.enumerate())
    closed, dropped = tensoryard.connect(daemon.address), tensoryard.connect(daemon.address)
    closed.batch().run()
    dropped.batch().run()
    closed.close()
    with pytest.raises(tensoryard.FailedPreconditionError, match="closed"):
        closed.resources()
    del dropped
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_use_the_parents_objects(box, method):
    variable = box.variable("v", 0)
    for _ in range(2):
        context = multiprocessing.get_context(method)
        workers = [
            context.Process(target=add_fifty, args=[variable], daemon=True) for _ in range(3)
        ]
        for worker in workers:
            worker.start()
        add_fifty(variable)
        for worker in workers:
            worker.join(60)
        assert [worker.exitcode for worker in workers] == [0] * 3
    assert variable.read() == 400


def test_a_script_needs_no_tensorflow_and_exits_quietly_without_closing(yard):
    script = (
        "import sys, tensoryard\n"
        f"variable = tensoryard.connect('{yard.address}').container().variable('v', 5)\n"
        "print(variable.read(), 'tensorflow' in sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "5 False\n", "")


def test_a_table_that_lacks_a_dtype_says_how_to_create_it(box):
    with pytest.raises(tensoryard.NotFoundError, match="give both key_dtype and value_dtype"):
        box.table("new", key_dtype="int64", value_shape=[2])


def test_a_url_is_refused_at_once(daemon):
    with pytest.raises(tensoryard.InvalidArgumentError, match="must be HOST:PORT"):
        tensoryard.connect(f"http://{daemon.address}")


@pytest.mark.parametrize("start", ["batch", "transaction"])
def test_a_buffer_can_be_reused_between_the_ops_of_a_batch(yard, box, start):
    table = box.table("reused", key_dtype="int64", value_dtype="int64")
    staged, buffer = box.staging_map("reused", ["int64"]), np.zeros(1, np.int64)
    with yard.batch() if start == "batch" else box.transaction() as ops:
        for key in range(3):
            buffer[0] = key
            ops.insert(table, buffer, buffer)
            ops.put(staged, key, [buffer])
    assert (
        table.find([0, 1, 2]).tolist()
        == [staged.pop(key)[0].item() for key in range(3)]
        == [0, 1, 2]
    )
