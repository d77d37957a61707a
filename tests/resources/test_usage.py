"""How rows have been used decides evictions and expiry, also after a restart or a restore."""

import signal
import time

import pytest

import tensoryard
from tests.support.daemons import fetch
from tests.support.polling import wait_until
from tests.support.trainable_tables import counting_table, fill_cold_and_hot, hot_rows_lost
from tools.daemon import Daemon

pytestmark = pytest.mark.usefixtures("each_store")


def metric(page, name):
    lines = fetch(page + "/metrics")[1].splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"tensoryard_{name} "))


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
@pytest.mark.parametrize("way", ["stop", "checkpoint", "kill", "backup"])
def test_hot_rows_stay_hot(tmp_path, way, eviction):
    with Daemon("--http=127.0.0.1:0") as daemon, tensoryard.connect(daemon.address) as yard:
        box = yard.container("box")
        table = counting_table(box, max_rows=4000, eviction=eviction)
        fill_cold_and_hot(table)
        if way == "backup":
            box.backup(tmp_path / "backup")
            box.restore(tmp_path / "backup")
        else:
            if way == "checkpoint":
                yard.checkpoint()
            if way == "kill":
                wait_until_quiet(daemon.announced("status page"))
            daemon.stop(signal.SIGTERM if way == "stop" else signal.SIGKILL)
            daemon.start()
        assert hot_rows_lost(table) == 0


def wait_until_quiet(page):
    """Also shows that an idle table without a time to live writes nothing."""

    def is_quiet():
        before = metric(page, "journal_written_bytes_total")
        time.sleep(1.2)
        return metric(page, "journal_written_bytes_total") == before

    wait_until(is_quiet)


@pytest.mark.slow
def test_time_to_live_counts_on_through_kills_but_not_while_the_daemon_is_down():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        table = counting_table(yard.container("box"), time_to_live=4)
        table.lookup([1, 2])
        daemon.stop()
        time.sleep(4.5)
        daemon.start()
        time.sleep(0.3)
        assert len(table) == 2
        for _ in range(12):
            table.find(2)
            time.sleep(1)
            if len(table) < 2:
                break
            daemon.restart()
        assert table.contains([1, 2]).tolist() == [False, True]


def test_rows_are_not_older_after_a_restart_than_before():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        box = yard.container("box")
        altered, capped = counting_table(box, "altered"), counting_table(box, "capped", max_rows=9)
        empty = counting_table(box, "empty", time_to_live=5)
        altered.insert([1], [1])
        time.sleep(5.5)
        for table in capped, empty:
            table.insert([1], [1])
        for table in altered, capped:
            table.alter(time_to_live=5)
        time.sleep(0.7)
        daemon.restart()
        time.sleep(0.3)
        assert [len(table) for table in (altered, capped, empty)] == [1, 1, 1]


def test_expiry_by_the_last_write_ignores_reads(box):
    table = counting_table(box, time_to_live=2, expiry="write")
    table.lookup([1, 2])

    def read_one_has_gone():
        table.find(1)
        table.apply_gradients([2], [-1])
        return 1 not in table

    wait_until(read_one_has_gone)
    assert table.find(2) > 10


def test_lfu_counts_each_use_once_and_the_repeats_that_create_a_row(box):
    table = counting_table(box, max_rows=3, eviction="lfu")
    table.lookup([1, 1, 1, 1, 2])
    table.lookup([2, 3, 3, 3, 3, 3])
    table.apply_gradients([2], [1])
    table.lookup([4])
    assert sorted(table.export()[0]) == [1, 3, 4]


def test_a_read_can_count_as_no_use(box):
    table = counting_table(box, max_rows=4000)
    fill_cold_and_hot(table)
    cold = range(2000, 4000)
    table.find(cold, counts_as_use=False)
    table.find([[*cold]], combiner="sum", counts_as_use=False)
    with box.transaction() as t:
        t.insert(table, [0], [1])
        t.find(table, cold, counts_as_use=False)
    assert hot_rows_lost(table) == 0


@pytest.mark.only_in_memory
def test_hits_misses_and_evictions_are_counted():
    with Daemon("--http=127.0.0.1:0") as daemon, tensoryard.connect(daemon.address) as yard:
        box, page = yard.container("box"), daemon.announced("status page")
        table = counting_table(box, max_rows=2)
        table.lookup([1, 2, 2])
        table.lookup([2, 3])
        table.find([1, 3])
        with box.transaction() as t:
            t.insert(table, [3], [1])
            t.find(table, [3, 9])
        assert table.describe().state == {"hits": 3, "misses": 6, "evicted": 1}
        table.delete()
        assert metric(page, 'table_keys_read_total{result="hit"}') == 3
        assert metric(page, 'table_keys_read_total{result="miss"}') == 6
        assert metric(page, 'table_rows_dropped_total{cause="evicted"}') == 1


@pytest.mark.only_in_memory
def test_evictions_in_a_row_draw_independent_samples(box):
    for _ in range(150):
        table = counting_table(box, max_rows=4000)
        fill_cold_and_hot(table)
        assert hot_rows_lost(table) == 0
        table.delete()
