"""Ops that wait: their order, what ends them, what they cost, and what a restart does to them."""

import concurrent.futures
import queue
import signal
import subprocess
import sys
import time

import grpc
import numpy as np
import pytest

import tensoryard
from benchmarks.waiters import parked
from tensoryard._protocol import _caller
from tensoryard.v1 import ops_pb2
from tests.support.daemons import IDLE_AREA_BYTES
from tests.support.polling import wait_until
from tests.support.raw_grpc import SERVICE, Code, execute, request
from tools.daemon import Daemon

TAKE = {"op": "StagingMapTake", "inputs": {"map": {"resource": {"container": "box", "name": "m"}}}}


@pytest.fixture
def daemon():
    with Daemon() as running:
        yield running


@pytest.fixture
def yard(daemon):
    with tensoryard.connect(daemon.address) as client:
        yield client


@pytest.fixture
def channel(daemon):
    with grpc.insecure_channel(daemon.address, [("grpc.use_local_subchannel_pool", 1)]) as opened:
        yield opened


@pytest.fixture
def staged(box):
    return box.staging_map("m", ["int64"], capacity=2)


@pytest.fixture
def park(yard, staged):
    """Starts a call in a thread, and gives its future once the daemon has it waiting."""
    with concurrent.futures.ThreadPoolExecutor(16) as pool:

        def start(call, *arguments, **options):
            before = staged.stats().waiting
            future = pool.submit(call, *arguments, **options)
            wait_until(lambda: staged.stats().waiting > before)
            return future

        yield start
        yard.close()


def test_waiters_that_can_be_served_are_served_in_arrival_order(staged, park):
    pair = park(staged.take_batch, 2, lease=None)
    consumers = [park(staged.pop) for _ in range(4)]
    for key in (5, 3, 9, 1):
        staged.put(key, [0])
    assert [consumer.result().key for consumer in consumers] == [5, 3, 9, 1]
    assert not pair.done()
    staged.put(10, [0])
    staged.put(11, [0])
    assert pair.result().keys.tolist() == [10, 11]

    staged.put(100, [0])
    staged.put(101, [0])
    for key in (8, 2, 6):
        park(staged.put, key, [0])
    assert [staged.pop().key for _ in range(5)] == [100, 8, 2, 6, 101]


@pytest.mark.parametrize("how", ["deadline", "cancel", "cancel on a stream", "killed client"])
def test_a_waiter_that_has_gone_consumes_nothing(daemon, channel, staged, how):
    def await_parked():
        wait_until(lambda: staged.stats().waiting == 1)

    unary = channel.unary_unary(SERVICE + "Execute")
    if how == "deadline":
        assert unary.future(request(TAKE), timeout=0.3).code() == Code.DEADLINE_EXCEEDED
    elif how == "cancel":
        call = unary.future(request(TAKE))
        await_parked()
        call.cancel()
    elif how == "cancel on a stream":
        requests = queue.SimpleQueue()
        replies = channel.stream_stream(SERVICE + "ExecuteStream")(iter(requests.get, None))
        requests.put(request(TAKE, tag=1))
        await_parked()
        requests.put(request(tag=1, cancel=True))
        assert (
            "cancelled after waiting"
            in ops_pb2.ExecuteResponse.FromString(next(replies)).failure.message
        )
        requests.put(None)
    else:
        box = f"tensoryard.connect('{daemon.address}').container('box')"
        script = f"import tensoryard; {box}.staging_map('m').pop()"
        with subprocess.Popen([sys.executable, "-c", script]) as client:
            await_parked()
            client.kill()
    wait_until(lambda: staged.stats().waiting == 0)
    staged.put(1, [0])
    assert len(staged) == 1


def test_ten_thousand_waiters_hold_no_thread_and_each_gets_its_own_tuple(daemon, yard, staged):
    staged.put(-1, [0])
    staged.pop()
    before = daemon.thread_count()
    with parked(daemon.address, staged, range(10_000)) as replies:
        assert daemon.thread_count() <= before + 2  # gRPC's own pool comes and goes.
        for keys in np.split(np.arange(10_000), 10):
            with yard.batch() as batch:
                for key in keys:
                    batch.put(staged, key, [key])
        served = [next(replies) for _ in range(10_000)]
    assert sorted(reply.results[0].outputs[0].tensor.ints[0] for reply in served) == list(
        range(10_000)
    )
    assert all(reply.tag == reply.results[0].outputs[0].tensor.ints[0] for reply in served)


def test_closing_ends_the_waits_of_producers_and_then_of_consumers(staged, park):
    for key in (1, 2):
        staged.put(key, [0])
    held = staged.take_batch(2)
    producer, consumer, reader = park(staged.put, 3, [0]), park(staged.pop), park(staged.peek, 9)
    staged.close()
    assert isinstance(producer.exception(), tensoryard.FailedPreconditionError)
    assert isinstance(reader.exception(), tensoryard.OutOfRangeError)
    assert staged.stats().waiting == 1
    held.ack()
    assert isinstance(consumer.exception(), tensoryard.OutOfRangeError)


def test_a_wait_goes_on_through_a_clear_and_a_restore_but_not_a_deletion(
    box, staged, park, tmp_path
):
    staged.put(1, [0])
    box.backup(tmp_path / "b")
    staged.pop()
    first, second = park(staged.pop), park(staged.pop)
    staged.clear()
    box.restore(tmp_path / "b")
    served = next(concurrent.futures.as_completed([first, second]))
    assert served.result().key == 1
    wait_until(lambda: staged.stats().waiting == 1)
    staged.delete()
    assert "deleted during the wait" in str((second if served is first else first).exception())


def test_a_wait_in_several_requests_keeps_its_place(staged, park, monkeypatch):
    monkeypatch.setattr(_caller, "_WAIT_SLICE", 0.4)
    with pytest.raises(tensoryard.DeadlineExceededError, match=r"after waiting [1-9]"):
        staged.pop(timeout=1.1)
    monkeypatch.setattr(_caller, "_WAIT_SLICE", 1.5)
    first = park(staged.pop)
    monkeypatch.setattr(_caller, "_WAIT_SLICE", 60)
    time.sleep(0.7)  # A place is exact only to within a request's time on the way.
    second = park(staged.pop)
    time.sleep(1)
    wait_until(lambda: staged.stats().waiting == 2)
    staged.put(1, [0])
    staged.put(2, [0])
    assert (first.result().key, second.result().key) == (1, 2)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_wait_goes_on_after_a_restart(daemon, staged, park, how):
    consumer = park(staged.pop)
    assert daemon.stop(how) == (0 if how == signal.SIGTERM else -how)
    daemon.start()
    staged.put(1, [0])
    assert consumer.result().key == 1


@pytest.mark.parametrize("checkpoint", [False, True])
def test_leases_get_a_fresh_term_after_a_restart(daemon, yard, staged, checkpoint):
    for key in (1, 2):
        staged.put(key, [0])
    lost = staged.take()
    lost.release()
    kept, abandoned = staged.take_batch(2, lease=2)
    if checkpoint:
        yard.checkpoint()
    daemon.stop()
    time.sleep(2.1)
    daemon.start()
    kept.ack()
    assert staged.take().key == abandoned.key
    daemon.restart()
    kept.ack()
    for late in (lost, abandoned):
        with pytest.raises(tensoryard.AbortedError):
            late.ack()


@pytest.mark.parametrize("lease", [0, 60])
def test_a_take_that_is_sent_again_gets_the_same_tuple(daemon, yard, staged, lease):
    for key in (1, 2):
        staged.put(key, [key])
    message = request(
        TAKE | {"attrs": {"lease": {"float_value": lease}}}, id={"client": "bWU=", "sequence": 1}
    )
    replies = []
    for between in (daemon.restart, yard.checkpoint, daemon.restart, lambda: None):
        with grpc.insecure_channel(
            daemon.address, [("grpc.use_local_subchannel_pool", 1)]
        ) as channel:
            replies.append(execute(channel, message))
        between()
    assert replies == [replies[0]] * 4
    assert len(staged) == 1


def test_a_tuple_does_not_expire_while_its_producer_waits_for_slow_consumers(box):
    staged = box.staging_map("m", ["int8", "int8"], capacity=1, expire_after=0.5)
    staged.put(1, [0, 0])
    staged.put(2, {"0": 0})
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(staged.put, 2, {"1": 0}, timeout=20)
        time.sleep(1)
        assert [staged.pop(timeout=5).key for _ in range(2)] == [1, 2]


def test_consumers_can_empty_a_map_that_has_filled_the_daemons_memory():
    with Daemon("--memory-limit=32MiB") as daemon, tensoryard.connect(daemon.address) as yard:
        staged = yard.container().staging_map("m", ["uint8"])
        count = 0
        for size in (1 << 20, 1 << 14, 1):
            try:
                while True:
                    staged.put(count, [np.zeros(size, np.uint8)])
                    count += 1
            except tensoryard.ResourceExhaustedError:
                pass
        staged.close()
        assert sum(1 for _ in staged) == count > 25
        wait_until(lambda: yard.server_info().memory_used_bytes < 10_000 + IDLE_AREA_BYTES)


def test_a_waiting_put_yields_to_another_for_its_key(staged, park):
    for key in (1, 2):
        staged.put(key, [0])
    producers = [park(staged.put, 7, [n], exist_ok=n < 2) for n in range(3)]
    staged.pop()
    assert producers[1].result(10) is None
    assert isinstance(producers[2].exception(10), tensoryard.AlreadyExistsError)
    assert staged.pop(7)[0] == 0


def test_a_retried_move_between_maps_gives_the_tuple_that_it_moved(channel, box, staged):
    other = box.staging_map("other", ["int64"])
    for key in (1, 2):
        staged.put(key, [key])
    keys, values, leases = ({"output": {"op": 0, "index": index}} for index in (0, 1, 4))
    destination = {"resource": {"container": "box", "name": "other"}}
    message = request(
        TAKE | {"attrs": {"lease": {"float_value": 60}}},
        {"op": "StagingMapPut", "inputs": {"map": destination, "key": keys, "values": values}},
        {"op": "StagingMapAck", "inputs": TAKE["inputs"] | {"leases": leases}},
        id={"client": "bWU=", "sequence": 1},
    )
    assert execute(channel, message) == execute(channel, message)
    assert (len(staged), len(other), staged.stats().leased) == (1, 1, 0)


def test_a_batch_too_large_to_keep_for_a_retry_is_not_taken_twice_and_costs_nothing():
    with (
        Daemon("--memory-limit=64MiB", "--max-message-size=64MiB") as daemon,
        tensoryard.connect(daemon.address) as yard,
    ):
        staged = yard.container("box").staging_map("m", ["uint8"])
        for key in range(41):
            staged.put(key, [np.zeros(1 << 20, np.uint8)])
        take = TAKE | {"attrs": {"at_most": {"int_value": 40}}}
        message = request(take, reply_encoding="ATTACHED", id={"client": "bWU=", "sequence": 1})
        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(daemon.address, options) as channel:
            execute(channel, message)
        daemon.restart()
        with (
            grpc.insecure_channel(daemon.address, options) as channel,
            pytest.raises(grpc.RpcError, match="no room to keep"),
        ):
            execute(channel, message)
        assert len(staged) == 1
        assert yard.server_info().memory_used_bytes < 2 << 20


@pytest.mark.parametrize("dtype", ["uint8", "string"])
def test_many_waiters_for_one_tuple_cannot_overdraw_the_memory_limit(dtype):
    peek = {
        "op": "OrderedMapPeek",
        "attrs": {
            "container": {"string_value": "box"},
            "shared_name": {"string_value": "m"},
            "dtypes": {"dtype_list": {"values": [dtype.upper()]}},
        },
        "inputs": {
            name: {"tensor": {"dtype": "INT64", "shape": [1], "ints": [0]}}
            for name in ("key", "indices")
        },
    }
    encoding = "PACKED" if dtype == "uint8" else "ATTACHED"
    with (
        Daemon("--memory-limit=64MiB") as daemon,
        tensoryard.connect(daemon.address) as yard,
        grpc.insecure_channel(daemon.address) as channel,
    ):
        staged = yard.container("box").staging_map("m", [dtype])
        requests = queue.SimpleQueue()
        unread = channel.stream_stream(SERVICE + "ExecuteStream")(iter(requests.get, None))
        for tag in range(300):
            requests.put(request(peek, tag=tag, reply_encoding=encoding))
        wait_until(lambda: staged.stats().waiting == 300)
        staged.put(0, [np.zeros(3 << 20, np.uint8) if dtype == "uint8" else bytes(3 << 20)])
        wait_until(lambda: staged.stats().waiting == 0)
        assert daemon.resident_bytes() < 300 << 20
        unread.cancel()
        requests.put(None)


def test_tensorflows_unstage_waits_at_a_closed_map_for_a_leased_tuple(yard, staged, park):
    staged.put(1, [5])
    leased = staged.take()
    staged.close()
    name = {"container": "box", "shared_name": "m", "dtypes": ["int64"]}
    waiter = park(lambda: yard.raw_ops.OrderedMapUnstageNoKey(indices=[0], **name))
    leased.release()
    assert waiter.result()[0] == 1
