"""Transactions in a cluster, by each way that there is to one."""

import concurrent.futures
import itertools

import grpc
import numpy as np
import pytest

import tensoryard
from tensoryard._protocol._framing import Op, encode_request
from tensoryard.v1 import ops_pb2
from tests.support.polling import wait_until
from tests.support.random_ops import check_against_batches
from tests.support.raw_grpc import execute
from tests.support.resource_contents import everything
from tools.cluster import Cluster


def test_resources_with_a_common_prefix_transact(yard):
    batched, box = check_against_batches(yard, seed=5, rounds=15)
    assert everything(box) == everything(batched)


def test_a_transaction_over_several_shards_is_refused_with_advice(box):
    variables = [box.variable(f"v{i}", 0) for i in range(20)]
    t = box.transaction()
    for variable in variables:
        t.assign_add(variable, 1)
    with pytest.raises(
        tensoryard.FailedPreconditionError, match=r"transaction .* up to their first"
    ):
        t.run()
    assert not any(variable.read() for variable in variables)
    table = box.table("t", key_dtype="int64", value_dtype="int64", sharded=True)
    t = box.transaction()
    t.insert(table, range(100), range(100))
    with pytest.raises(tensoryard.FailedPreconditionError, match="sharded table"):
        t.run()
    assert len(table) == 0


@pytest.mark.parametrize("prefix", "pqrs")
def test_a_transaction_waits_and_fails_as_on_one_daemon(box, prefix):
    count = box.variable(f"{prefix}/count", 0)
    staged = box.staging_map(f"{prefix}/map", ["int64"], capacity=1)

    def put(key):
        with box.transaction(timeout=60) as t:
            t.assign_add(count, 1)
            t.put(staged, key, [key])

    put(1)
    with pytest.raises(tensoryard.AlreadyExistsError) as raised:
        put(1)
    assert raised.value.op_index == 1
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(put, 2)
        wait_until(lambda: staged.stats().waiting == 1)
        assert (count.read(), staged.pop().key) == (1, 1)
        waiting.result()
    assert count.read() == 2


def test_a_standby_takes_transactions_with_large_reads_and_answers_for_them():
    flags = "--memory-limit=256MiB", "--etcd-lease=4"
    with Cluster("aa", *flags) as cluster, tensoryard.connect(cluster.address, timeout=120) as yard:
        box = yard.container("box")
        large, count = box.variable("large", np.ones(1 << 20)), box.variable("count", 0)
        (primary,) = cluster.with_role("a", "primary")
        for step in range(6):
            with box.transaction() as t:
                seen = t.read(large)
                t.assign_add(count, 1)
            assert seen.result().all()
            if step == 2:
                cluster.wait_until_whole()
                primary.stop()
        assert count.read() == 6


def test_a_repeated_batch_never_reads_its_own_later_write(shared_cluster):
    box = tensoryard.connect(shared_cluster.address).container("repeated")
    table = box.table("t", key_dtype="int64", value_dtype="int64", sharded=True)
    variable, keys = box.variable("v", np.int64(0)), np.arange(50)
    rows = {"table_handle": table.handle, "keys": keys}
    one = {"resource": variable.handle, "value": np.array(1)}
    batches = (
        [
            Op("LookupTableFindV2", rows | {"default_value": np.array(0)}),
            Op("LookupTableInsertV2", rows | {"values": keys + 1}),
        ],
        [
            Op("ReadVariableOp", {"resource": variable.handle}, variable._read(..., None).op.attrs),
            Op("AssignAddVariableOp", one),
        ],
    )
    outcomes = set()
    for sequence, (daemon, ops) in enumerate(itertools.product(shared_cluster.daemons, batches), 1):
        table.remove(keys)
        fields = ops_pb2.ExecuteRequest(id={"client": b"me", "sequence": sequence})
        request = b"".join(encode_request(ops, fields.SerializeToString(), 1 << 20, 0))
        with grpc.insecure_channel(daemon.address) as channel:
            first = execute(channel, request)
            try:
                again = execute(channel, request)
                assert (again.results, again.attachments) == (first.results, first.attachments)
                outcomes.add("the first answer")
            except grpc.RpcError as error:
                outcomes.add(error.code())
    assert outcomes == {"the first answer", grpc.StatusCode.UNKNOWN}
    assert variable.read() == len(shared_cluster.daemons)
    box.reset()
