"""Requests that are large enough to run on all cores give what their ops give one at a time."""

import grpc
import numpy as np
import pytest

import tensoryard
from tensoryard._protocol import _framing
from tensoryard.v1 import ops_pb2
from tests.support.raw_grpc import execute
from tests.support.resource_contents import everything
from tools.daemon import Daemon

TABLES, ROWS, WIDTH = 6, 3000, 32


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as running:
        yield running


def make_tables(box):
    optimizers = tensoryard.Adagrad(0.1), tensoryard.Adam(0.01), tensoryard.SGD(0.5)
    return [
        box.table(
            f"t{number}",
            key_dtype="int64",
            value_dtype="float32",
            value_shape=[WIDTH],
            initializer=tensoryard.Normal(seed=number),
            optimizer=optimizers[number % 3],
        )
        for number in range(TABLES)
    ]


def random_ops(chance):
    """Runs of ops of one kind, mostly on different tables, of which a few must fail."""
    for _ in range(3):
        kind = chance.choice(["find", "lookup", "insert", "apply_gradients"])
        for table in chance.choice(TABLES, 5, replace=chance.random() < 0.3):
            keys = chance.integers(0, 2 * ROWS, ROWS)
            rows = chance.normal(size=(ROWS, WIDTH)).astype(np.float32)
            if kind == "apply_gradients" and chance.random() < 0.1:
                rows[-1, -1] = np.nan
            yield str(kind), table, (keys,) if kind in ("find", "lookup") else (keys, rows)


@pytest.mark.parametrize("seed", range(3))
def test_a_batch_has_the_results_and_the_first_failure_of_its_ops_in_order(daemon, yard, seed):
    chance = np.random.default_rng(seed)
    together, alone = yard.container("together"), yard.container("alone")
    ours, theirs = make_tables(together), make_tables(alone)
    for _ in range(5):
        ops, expected, failure = list(random_ops(chance)), [], None
        try:
            for kind, table, arguments in ops:
                expected.append(getattr(theirs[table], kind)(*arguments))
        except tensoryard.InvalidArgumentError:
            failure = len(expected)
        try:
            with yard.batch() as batch:
                results = [getattr(batch, kind)(ours[table], *given) for kind, table, given in ops]
            assert failure is None
        except tensoryard.InvalidArgumentError as error:
            assert error.op_index == failure  # noqa: PT017
        for result, rows in zip(results, expected, strict=False):
            assert np.array_equal(result.result(), rows)
    daemon.restart()
    assert everything(together) == everything(alone)


def test_a_large_op_that_is_split_gives_what_its_parts_do(yard):
    chance = np.random.default_rng(1)
    whole, parts = make_tables(yard.container("whole"))[0], make_tables(yard.container("parts"))[0]
    keys = chance.permutation(60_000)
    gradients = chance.normal(size=(len(keys), WIDTH)).astype(np.float32)
    rows = whole.lookup(keys)
    whole.apply_gradients(keys, gradients)
    for part in np.split(np.arange(len(keys)), 60):
        assert np.array_equal(parts.lookup(keys[part]), rows[part])
        parts.apply_gradients(keys[part], gradients[part])
    asked = chance.integers(0, 70_000, 60_000)
    found = np.concatenate([parts.find(part) for part in np.split(asked, 60)])
    assert np.array_equal(whole.find(asked), found)


def test_writes_that_ran_at_once_apply_once_when_their_request_is_repeated(daemon, yard):
    tables = make_tables(yard.container("box"))[2::3]
    keys, ones = np.arange(4 * ROWS), np.ones((4 * ROWS, WIDTH), np.float32)
    before = [table.lookup(keys) for table in tables]
    ops = [table._apply_gradients(keys, ones, None, 1.0, None, None, None).op for table in tables]
    request = b"".join(_framing.encode_request(ops, b"", 1 << 30, 0))
    for age in range(3):
        identity = ops_pb2.RequestId(client=b"c" * 15, sequence=1, retry_age_micros=age)
        with grpc.insecure_channel(daemon.address) as channel:
            reply = execute(
                channel, request + ops_pb2.ExecuteRequest(id=identity).SerializeToString()
            )
        assert (len(reply.results), reply.HasField("failure")) == (2, False)
        if age == 1:
            daemon.restart()
    for table, rows in zip(tables, before, strict=True):
        assert np.array_equal(table.find(keys), rows - 0.5)
