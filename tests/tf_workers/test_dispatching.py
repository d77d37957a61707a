"""Sharding, shared jobs and workers that come and go, with TensorFlow's dispatcher as control."""

import itertools
import re
import subprocess
import sys
import threading
import time
import types

import pytest
import tensorflow as tf

from tensoryard import connect, data
from tests.support.credentials import write_tokens
from tests.tf_workers.workers import Workers, numbers, served, service
from tools.daemon import Daemon
from tools.ports import free_port

D, Policy = tf.data.Dataset, service.ShardingPolicy


@pytest.fixture(params=["tensoryard", "stock"])
def both(request):
    """The workers of a dispatcher, which has a fixed list of them only if a test is `static`."""
    if request.param == "tensoryard":
        with Daemon() as daemon, Workers(daemon.address) as workers:
            yield workers
        return
    listed = ["localhost:%port%"] * 2 if "static" in request.node.name else None
    dispatcher = service.DispatchServer(service.DispatcherConfig(worker_addresses=listed))
    with Workers(dispatcher.target.removeprefix("grpc://")) as workers:
        yield workers
    dispatcher.stop()


@pytest.fixture
def own(request):
    with Daemon(*getattr(request, "param", ())) as daemon, Workers(daemon.address) as workers:
        yield types.SimpleNamespace(daemon=daemon, workers=workers, address=daemon.address)


def texts(count):
    """The daemon cannot run this."""
    return D.range(count).map(tf.strings.as_string)


def take(iterator, count):
    return numbers(itertools.islice(iterator, count))


def test_without_sharding_each_worker_gives_everything_and_with_it_a_share(both):
    both.add(), both.add()
    assert sorted(numbers(served(both.address, D.range(9)))) == sorted([*range(9)] * 2)
    split = served(both.address, texts(50).repeat(2), Policy.DYNAMIC)
    assert sorted(numbers(split)) == sorted([*range(50)] * 2)


def test_static_policies_give_each_element_once(both, tmp_path):
    both.add(), both.add()
    for i in range(4):
        (tmp_path / str(i)).write_text(f"{i}\n{i + 4}\n")
    lines = D.list_files(f"{tmp_path}/*", shuffle=False).flat_map(tf.data.TextLineDataset)
    hinted = D.range(8).shard(tf.data.experimental.SHARD_HINT, tf.data.experimental.SHARD_HINT)
    for policy, dataset in (
        (Policy.FILE, lines),
        (Policy.DATA, D.range(8)),
        (Policy.FILE_OR_DATA, texts(8)),
        (Policy.HINT, hinted),
    ):
        assert sorted(numbers(served(both.address, dataset, policy))) == [*range(8)], policy


def test_consumers_share_a_job_epoch_after_epoch(both):
    both.add(), both.add()
    consumers = [served(both.address, texts(60), Policy.DYNAMIC, job_name="j") for _ in range(2)]
    for _ in range(2):
        iterators = [iter(consumer) for consumer in consumers]
        seen = [take(iterator, 5) for iterator in iterators] + list(map(numbers, iterators))
        assert sorted(itertools.chain(*seen)) == [*range(60)]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"processing.mode"):
        iter(served(both.address, texts(60), job_name="j"))


def test_coordinated_consumers_stay_in_step_as_workers_come_and_go(both):
    first = both.add()
    consumers = [
        served(
            both.address, D.range(2**40).repeat(), job_name="j", num_consumers=2, consumer_index=i
        )
        for i in range(2)
    ]
    # Both must wait at once, as the replicas of a step do.
    rounds = iter(D.from_tensor_slices(consumers).interleave(lambda each: each, 2, 1, 2).batch(2))

    def read_until(is_wanted):
        give_up, before = time.monotonic() + 60, -1
        while True:
            left, right = next(rounds).numpy()
            assert (left % 2, right) == (0, left + 1)
            if is_wanted(before, left):
                return
            before = left
            assert time.monotonic() < give_up

    read_until(lambda _, left: left > 200)
    both.add()
    read_until(lambda before, left: left < before)  # The new worker starts from 0.
    first.stop()
    streak = itertools.count()
    read_until(lambda *_: next(streak) > 500)


def test_a_worker_may_join_and_return_in_an_epoch(both):
    port = free_port()
    first = both.add(port=port)
    iterator = iter(served(both.address, texts(100)))
    seen = take(iterator, 10)
    first.stop()
    both.add()
    seen += take(iterator, 100)
    both.add(port=port)
    seen += numbers(iterator)
    # The worker that has returned starts over.
    assert (seen.count(0), seen.count(99)) == (3, 2)


def test_trainers_share_a_cache(both):
    both.add()
    for trainer in ("a", "b"):
        cache = service.CrossTrainerCache(trainer)
        dataset = served(
            both.address, D.range(99).repeat(), job_name="j", cross_trainer_cache=cache
        )
        assert take(dataset, 5) == [*range(5)]


def test_the_refusal_lists_every_op_and_its_command_starts_a_worker(own):
    dataset = texts(4).map(tf.strings.upper).window(2).flat_map(lambda window: window)
    with pytest.raises(tf.errors.UnimplementedError) as refusal:
        served(own.address, dataset)
    assert "AsString, StringUpper, WindowDataset" in refusal.value.message
    script = re.search(r'python -c "(.*)"', refusal.value.message)[1]
    with subprocess.Popen([sys.executable, "-c", script]) as worker:
        try:
            while worker.poll() is None:
                try:
                    assert numbers(served(own.address, dataset)) == [0, 1, 2, 3]
                    break
                except tf.errors.UnimplementedError:
                    time.sleep(0.2)
            assert worker.poll() is None
        finally:
            worker.kill()
    # Without the worker, the daemon runs what it can again.
    assert numbers(served(own.address, D.range(3))) == [0, 1, 2]


def test_a_dataset_of_tensoryards_own_stays_on_the_daemon_unless_it_needs_workers(own):
    own.workers.add(), own.workers.add()
    with connect(own.address) as yard:
        name = yard.container().dataset("d", data.range(6)).id
    for policy in (Policy.OFF, Policy.DATA):
        assert sorted(numbers(service.from_dataset_id(policy, own.address, name))) == [*range(6)]


@pytest.mark.parametrize("own", [["--worker-timeout=3"]], indirect=True)
def test_a_lost_worker_fails_its_epoch_and_no_later_one(own):
    first, _ = own.workers.add(), own.workers.add()
    dataset = served(own.address, texts(200))
    iterator = iter(dataset)
    take(iterator, 10)
    first.stop()
    with pytest.raises(tf.errors.FailedPreconditionError, match="--worker-timeout"):
        numbers(iterator)
    assert numbers(dataset) == [*range(200)]


@pytest.mark.parametrize("own", [["--worker-count=2"]], indirect=True)
def test_static_shards_wait_for_the_worker_count(own):
    first, added = own.workers.add(heartbeat_interval_ms=60_000), []
    late = threading.Timer(1, lambda: added.append(own.workers.add(heartbeat_interval_ms=60_000)))
    late.start()
    iterator = iter(served(own.address, D.range(8), Policy.DATA))
    late.join()
    assert [worker._num_tasks() for worker in (first, *added)] == [1, 1]
    assert sorted(numbers(iterator)) == [*range(8)]


def test_trainers_with_their_own_static_shards_need_the_worker_count(own):
    own.workers.add()
    with pytest.raises(tf.errors.FailedPreconditionError, match="--worker-count"):
        iter(served(own.address, D.range(8), Policy.DATA, target_workers="LOCAL"))


def test_a_worker_that_the_daemon_may_not_dial_is_refused(own):
    # Nothing is sent there, and this network has no such host.
    with pytest.raises(Exception, match="--allow-dial"):
        own.workers.add(worker_address="192.0.2.1:%port%")


def test_a_worker_gets_no_dataset_beyond_its_addresss_rights(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    flags = write_tokens(tmp_path / "tokens", root="admin:*"), f"--tensorflow-listen={address}"
    with Daemon(*flags, "--tensorflow-rights=write:default") as daemon, Workers(address) as workers:
        with pytest.raises(Exception, match="--tensorflow-listen"):
            Workers(daemon.address).add()
        daemon.restart("--tensorflow-rights=write:ads")
        workers.add(heartbeat_interval_ms=60_000)
        name = service.register_dataset(address, texts(1000), dataset_id="ads/d")
        iterator = iter(service.from_dataset_id(Policy.OFF, address, name))
        daemon.restart()
        later = workers.add()
        assert later._num_tasks() == 0
        with pytest.raises(tf.errors.NotFoundError):
            numbers(iterator)
