"""The Python client in a program that gevent has monkey-patched."""

import os
import signal
import time

import gevent
import numpy as np
import pytest

import tensoryard
from tests.support import sample_state
from tests.support.apart import apart
from tests.support.credentials import Authority
from tests.support.daemons import freeze
from tests.support.polling import wait_until
from tests.support.resource_contents import everything
from tests.support.restored import as_restored
from tools.cluster import Cluster
from tools.daemon import Daemon

PATCH = "from gevent import monkey; monkey.patch_all"
under_gevent = apart(PATCH + "()")


def all_at_once(work, count):
    greenlets = [gevent.spawn(work, number) for number in range(count)]
    return [greenlet.get() for greenlet in greenlets]


def use_after_idling():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        steps = yard.container().variable("steps", 0)
        for pause in (0.06, 0.7):
            time.sleep(pause)
            steps.assign_add(1)
        assert steps.read() == 2
        daemon.restart()
        assert steps.read() == 2
        assert len(yard.resources()) == 1


@under_gevent
def test_a_client_goes_on_after_idling():
    use_after_idling()


@apart(f"import tensoryard; {PATCH}()")
def test_the_patches_may_come_after_the_import():
    use_after_idling()


@apart(PATCH + "(thread=False)")
def test_threads_may_stay_unpatched():
    use_after_idling()


@pytest.mark.parametrize("way", ["plain", "tls", "cluster"])
@under_gevent
def test_every_kind_of_call_works_and_greenlets_serve_each_others_waits(way, tmp_path):
    authority = Authority(tmp_path / "authority")
    flags = "--max-message-size=1MiB", *(authority.server_flags() if way == "tls" else ())
    with (
        Cluster("ab", *flags) if way == "cluster" else Daemon(*flags) as daemon,
        tensoryard.connect(
            daemon.address, ca_cert=authority.cert if way == "tls" else None
        ) as yard,
    ):
        box = yard.container("box")
        sample_state.create_all(yard, box)
        box.backup(tmp_path / "backup")
        yard.container("copy").restore(tmp_path / "backup")
        assert everything(yard.container("copy")) == as_restored(everything(box))
        numbers = np.arange(500_000)
        assert np.array_equal(box.variable("paged", numbers).read(), numbers)
        unnamed = yard.raw_ops.MutableHashTableV2(key_dtype="int64", value_dtype="int64")
        assert yard.raw_ops.LookupTableSizeV2(table_handle=unnamed) == 0

        table = box.table("many", key_dtype="int64", value_dtype="int64")
        table.insert(numbers[:100], numbers[:100])
        assert all_at_once(table.find, 100) == list(range(100))
        assert len(set(all_at_once(lambda _: len(yard.containers()), 100))) == 1

        staged = box.staging_map("waits", ["int64"])
        takers = [gevent.spawn(staged.pop, key) for key in range(100)]
        wait_until(lambda: staged.stats().waiting == 100)
        all_at_once(lambda key: staged.put(key, [key]), 100)
        assert [taker.get().key for taker in takers] == list(range(100))
        staged.put(1, [1])
        staged.close()
        assert [item.key for item in staged.consume()] == [1]


@under_gevent
def test_writes_apply_once_across_a_kill():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        steps = yard.container().variable("steps", 0)
        writers = gevent.spawn(all_at_once, lambda _: [steps.assign_add(1) for _ in range(50)], 20)
        wait_until(steps.read)
        daemon.restart()
        writers.get()
        assert steps.read() == 1000


@under_gevent
def test_calls_to_a_frozen_daemon_time_out_and_hold_nothing_else_up():
    with Daemon() as daemon:
        clients = [tensoryard.connect(daemon.address) for _ in range(15)]
        steps = clients[0].container().variable("steps", 0)
        freeze(daemon.process)
        listings = [gevent.spawn(client.containers) for client in clients * 2]
        with pytest.raises(tensoryard.DeadlineExceededError):
            steps.read(timeout=0.2)
        with pytest.raises(tensoryard.DeadlineExceededError):
            clients[0].containers(timeout=0.2)
        assert gevent.get_hub().threadpool.apply(lambda: "free") == "free"
        daemon.process.send_signal(signal.SIGCONT)
        assert all(listing.get() for listing in listings)


@under_gevent
def test_a_killed_greenlet_ends_its_wait_and_strands_no_other():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        staged = yard.container().staging_map("m", ["int64"])
        with gevent.Timeout(0.1, False):
            staged.pop()
        wait_until(lambda: staged.stats().waiting == 0)

        table = yard.container().table("t", key_dtype="int64", value_dtype="int64")
        freeze(daemon.process)
        finders = [gevent.spawn(table.find, key) for key in range(6)]
        gevent.sleep(0)
        finders.pop(2).kill()  # It was about to send the keys of those after it.
        daemon.process.send_signal(signal.SIGCONT)
        assert [finder.get() for finder in finders] == [0] * 5


@under_gevent
def test_a_forked_worker_connects_by_itself():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        steps = yard.container().variable("steps", 0)
        if (child := os.fork()) == 0:
            try:
                steps.assign_add(len(yard.resources()))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert steps.read() == len(yard.resources()) == 1
