"""Single keys from many threads share requests, and get what they would alone."""

import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensoryard
from tests.support.daemons import fetch, freeze
from tools.daemon import Daemon

THREADS, CALLS = 24, 100


def on_threads(work):
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(work, range(THREADS)))


@pytest.mark.parametrize(("key_dtype", "value_shape"), [("int64", (3,)), ("string", ())])
def test_each_thread_reads_its_own_last_write_in_its_own_shape(key_dtype, value_shape):
    with Daemon("--http=127.0.0.1:0", "--durability=memory") as daemon:
        box = tensoryard.connect(daemon.address).container()
        table = box.table("t", key_dtype=key_dtype, value_dtype="int64", value_shape=value_shape)

        def work(thread):
            key, shape = str(thread) if key_dtype == "string" else thread, (1,) * (thread % 3)
            for call in range(CALLS):
                if call % 10 == 0:
                    written = thread * CALLS + call
                    table.insert(key, np.full(value_shape, written))
                found = table.find(np.full(shape, key).tolist())
                assert (type(found), found.shape) == (np.ndarray, shape + value_shape)
                assert (found == written).all()
                found += 1

        on_threads(work)
        metrics = fetch(daemon.announced("status page") + "/metrics")[1]
    finds = re.search(r'^tensoryard_ops_total{.*"LookupTableFindV2".*} (\d+)', metrics, re.M)
    assert int(finds[1]) < THREADS * CALLS


def test_a_bad_key_fails_its_caller_alone(yard, box):
    yard.raw_ops.MutableDenseHashTableV2(
        empty_key=np.int64(0), value_dtype="int64", container=box.name, shared_name="t"
    )
    table = box.table("t")
    table.insert(np.arange(1, THREADS), np.arange(1, THREADS))

    def work(key):
        for _ in range(CALLS):
            if key == 0:
                with pytest.raises(tensoryard.InvalidArgumentError, match="key 0 is reserved"):
                    table.find(key)
            else:
                assert table.find(key) == key

    on_threads(work)


def test_a_stalled_daemon_costs_each_caller_one_timeout():
    with Daemon() as daemon, tensoryard.connect(daemon.address, timeout=2) as yard:
        table = yard.container().table("t", key_dtype="int64", value_dtype="int64")
        freeze(daemon.process)

        def work(key):
            start = time.monotonic()
            with pytest.raises(tensoryard.DeadlineExceededError):
                table.find(key)
            return time.monotonic() - start

        assert max(on_threads(work)) < 4
        daemon.process.send_signal(signal.SIGCONT)
        assert on_threads(table.find) == [0] * THREADS
