"""Absurd sizes and names, and the message and memory limits."""

import numpy as np
import pytest

import tensoryard
from tests.support.daemons import IDLE_AREA_BYTES, MESSAGE_LIMIT
from tests.support.polling import wait_until
from tools.daemon import Daemon

INT64S = {"key_dtype": "int64", "value_dtype": "int64"}


@pytest.mark.parametrize(
    "shape",
    [[2**62, 4], [2**40], [2**70], [0, 2**40, 2**40], [MESSAGE_LIMIT // 8], [-1], [-2], [1] * 254],
)
def test_an_absurd_row_is_refused_when_the_table_is_created(yard, box, shape):
    with pytest.raises(tensoryard.InvalidArgumentError):
        box.table("t", **INT64S, value_shape=shape)
    with pytest.raises(tensoryard.InvalidArgumentError):
        yard.raw_ops.MutableHashTableOfTensorsV2(**INT64S, value_shape=shape, shared_name="t")
    assert yard.resources() == []


def test_other_absurd_resources_are_refused_when_created(yard, box):
    with pytest.raises(tensoryard.ResourceExhaustedError, match=r'"box/v": this needs 4\.0 TiB'):
        box.variable("v", dtype="float32", shape=[2**20, 2**20])
    with pytest.raises(
        tensoryard.InvalidArgumentError, match="int32, int64 or string, got float32"
    ):
        box.table("t", key_dtype="float32", value_dtype="float32")
    with pytest.raises(tensoryard.InvalidArgumentError, match="value_dtype must be one of"):
        box.table("t", key_dtype="int64", value_dtype="float128")
    with pytest.raises(tensoryard.InvalidArgumentError, match="initial_num_buckets"):
        yard.raw_ops.MutableDenseHashTableV2(
            empty_key=0, value_dtype="int8", initial_num_buckets=2**60, shared_name="t"
        )
    assert yard.resources() == []


@pytest.mark.parametrize(
    ("container", "name"),
    [
        ("a b", "t"),
        ("_a", "t"),
        ("c" * 256, "t"),
        ("c", "a\nb"),
        ("c", "n" * 1025),
        ("c", ""),
        ("c", "_t"),
        ("c", 5),
        ("c", "\udc80"),
    ],
)
def test_a_bad_name_is_refused(yard, container, name):
    with pytest.raises(tensoryard.InvalidArgumentError, match="name"):
        yard.container(container).table(name, **INT64S)
    assert yard.resources() == []


def test_a_request_or_reply_over_the_message_limit_changes_nothing(box):
    table = box.table("t", **INT64S, value_shape=[1000])
    keys = np.arange(200)
    with pytest.raises(tensoryard.ResourceExhaustedError, match=r'"box/t": the request .* limit'):
        table.insert(keys, np.ones((200, 1000), np.int64))
    with pytest.raises(
        tensoryard.ResourceExhaustedError, match=r'"box/t": the reply .* limit of 1\.0 MiB'
    ):
        table.find(keys)
    assert len(table) == 0


def test_replies_are_limited_together_and_by_their_text(yard, box):
    table = box.table("t", key_dtype="int64", value_dtype="string")
    with pytest.raises(tensoryard.ResourceExhaustedError, match="message limit"):
        table.find(np.arange(50_000), "x" * 500_000)
    table.insert(1, "x" * 400_000)
    batch = yard.batch()
    results = [batch.find(table, 1) for _ in range(3)]
    with pytest.raises(tensoryard.ResourceExhaustedError) as caught:
        batch.run()
    assert caught.value.op_index == 2
    assert len(results[1].result().item()) == 400_000


def test_at_the_memory_limit_a_write_fails_whole_and_deleting_makes_room():
    with Daemon("--memory-limit=32MiB") as daemon, tensoryard.connect(daemon.address) as yard:
        table = yard.container().table("t", **INT64S, value_shape=[128])
        rows = np.ones((1000, 128), np.int64)

        def fill():
            for start in range(0, 100_000, 1000):
                table.insert(np.arange(start, start + 1000), rows)

        with pytest.raises(tensoryard.ResourceExhaustedError, match=r"memory limit of 32\.0 MiB"):
            fill()
        assert len(table) in range(25_000, 32_000, 1000)
        assert table.find([0]).all()
        table.delete()
        # The receipt of one request.
        wait_until(lambda: yard.server_info().memory_used_bytes < 1000 + IDLE_AREA_BYTES)


def test_whatever_string_can_be_stored_can_be_read_back(box):
    table = box.table("t", key_dtype="int64", value_dtype="string")
    with pytest.raises(tensoryard.ResourceExhaustedError, match="reads these strings back"):
        table.insert(1, "x" * (MESSAGE_LIMIT - 2000))
    table.insert(1, "x" * (MESSAGE_LIMIT - 33_000))
    assert len(table.export()[1][0]) == MESSAGE_LIMIT - 33_000
