"""Running iterators go on through a restart or a failover of the daemon."""

import itertools
import signal
import time

import pytest
import tensorflow as tf

import tensoryard
from tests.tf_workers.workers import Workers, numbers, served, service, worker_processes
from tools.cluster import Cluster
from tools.daemon import Daemon

D = tf.data.Dataset


def take_and_pause(iterator, count):
    """A reply that is on its way when the daemon dies is lost, so this lets all arrive."""
    taken = numbers(itertools.islice(iterator, count))
    time.sleep(1)
    return taken


def test_two_workers_give_each_element_once_across_kills():
    with Daemon() as daemon, worker_processes(daemon.address, 2):
        dataset = served(
            daemon.address, D.range(3000).map(tf.strings.as_string), "distributed_epoch"
        )
        iterator = iter(dataset)
        seen = take_and_pause(iterator, 500)
        daemon.restart()
        seen += take_and_pause(iterator, 500)
        with tensoryard.connect(daemon.address) as yard:
            yard.checkpoint()
        daemon.restart()
        assert sorted(seen + numbers(iterator)) == [*range(3000)]
        assert sorted(numbers(dataset)) == [*range(3000)]


def test_the_daemons_own_pass_goes_on_in_its_order():
    with Daemon() as daemon:
        consumers = [
            iter(served(daemon.address, D.range(900).shuffle(900), job_name="j")) for _ in range(2)
        ]
        seen = take_and_pause(consumers[0], 200)
        daemon.restart()
        seen += numbers(itertools.islice(consumers[1], 200))
        daemon.stop(signal.SIGTERM)
        daemon.start()
        assert sorted(seen + numbers(consumers[0]) + numbers(consumers[1])) == [*range(900)]
        daemon.restart()
        assert numbers(served(daemon.address, D.range(900).shuffle(900), job_name="j")) == []


def test_workers_are_known_after_a_restart_before_they_call():
    with Daemon() as daemon, Workers(daemon.address) as workers:
        workers.add(heartbeat_interval_ms=600_000), workers.add(heartbeat_interval_ms=600_000)
        daemon.restart()
        assert sorted(numbers(served(daemon.address, D.range(2)))) == [0, 0, 1, 1]
        # A standby that takes over knows them only from the datasets.
        (daemon.data_dir / "WORKERS").unlink()
        daemon.restart()
        assert sorted(numbers(served(daemon.address, D.range(2)))) == [0, 0, 1, 1]


def test_a_rollback_ends_an_iterator_rather_than_repeat_elements():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        iterator = iter(served(daemon.address, D.range(900)))
        next(iterator)
        yard.container().snapshot("early")
        take_and_pause(iterator, 100)
        yard.container().rollback("early")
        with pytest.raises(tf.errors.NotFoundError, match="restored"):
            numbers(iterator)


@pytest.mark.parametrize("worker_count", [0, 2])
def test_iterators_on_every_shard_go_on_through_failovers(worker_count):
    with Cluster("aabb", "--etcd-lease=4") as cluster:
        primaries = [cluster.primary(shard) for shard in "ab"]
        address = cluster.with_role("a", "in_sync")[0].address
        with Workers(address) as workers:
            for _ in range(worker_count):
                workers.add()
            names = [
                service.register_dataset(address, D.range(200), dataset_id=n) for n in "abcdef"
            ]
            with tensoryard.connect(address) as yard:
                assert len({info.state["shard"] for info in yard.resources()}) == 2
            for primary in primaries:
                iterators = [
                    iter(service.from_dataset_id("distributed_epoch", address, name))
                    for name in names
                ]
                seen = [numbers(itertools.islice(iterator, 50)) for iterator in iterators]
                time.sleep(1)
                primary.stop()
                for start, iterator in zip(seen, iterators, strict=True):
                    assert sorted(start + numbers(iterator)) == [*range(200)]
