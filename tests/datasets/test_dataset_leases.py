"""Explicit leases on a job's elements and on tuples, and what ends a lease or an epoch early."""

import concurrent.futures
import contextlib
import itertools
import multiprocessing
import pickle
import time
import warnings

import pytest

import tensoryard
from tensoryard import data
from tests.support.daemons import fetch
from tests.support.polling import wait_until
from tools.daemon import Daemon


def test_work_that_goes_to_a_pool_counts_only_once_it_is_done(box):
    dataset, done = box.dataset("d", data.range(100).shuffle(100)), []

    def work(pickled):
        with pickle.loads(pickled) as element:
            if element.index % 10 == 0 and element.index not in failed:
                failed.add(element.index)
                raise KeyError
            done.append(element.value)

    failed = set()
    with (
        concurrent.futures.ThreadPoolExecutor(4) as pool,
        contextlib.suppress(tensoryard.OutOfRangeError),
    ):
        while True:
            pool.submit(work, pickle.dumps(dataset.take("job", timeout=60)))
    assert sorted(done) == list(range(100))
    assert len(failed) == 10
    assert dataset.jobs() == {"job": tensoryard.JobInfo(0, 100, 0, 100)}


def test_an_element_whose_lease_ran_out_goes_to_another_reader(box):
    dataset = box.dataset("d", data.from_tensor_slices({"x": [7]}))
    slow = dataset.take("job", lease=0.05)
    again = dataset.take("job", timeout=60)
    assert (again.index, again.value) == (slow.index, slow.value) == (0, {"x": 7})
    for call in (slow.renew, slow.ack):
        with pytest.raises(tensoryard.AbortedError, match="is not held"):
            call()
    slow.release()
    again.renew()
    again.ack()
    again.ack()
    assert dataset.jobs()["job"].acknowledged == 1


def test_a_with_block_renews_its_lease(box):
    dataset, staged = box.dataset("d", data.range(1)), box.staging_map("m", ["int64"])
    for key in range(3):
        staged.put(key, [key])
    with (
        dataset.take("job", lease=4),
        staged.take(lease=4),
        staged.take_batch(2, lease=4) as batch,
    ):
        batch[0].ack()
        time.sleep(6)
    assert (dataset.jobs()["job"].acknowledged, staged.stats().leased, len(staged)) == (1, 0, 0)


def test_a_restore_voids_leases_and_counts_no_attempt(box, tmp_path):
    staged = box.staging_map("m", ["int64"], max_attempts=1)
    staged.put(1, [1])
    before = staged.take(lease=600)
    box.backup(tmp_path / "backup")
    box.restore(tmp_path / "backup")
    with pytest.raises(tensoryard.AbortedError):
        before.ack()
    assert staged.take(timeout=10).attempts == 1


def test_a_job_goes_on_when_it_is_restored_under_its_readers(box, tmp_path):
    dataset, seen = box.dataset("d", data.range(300)), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        for value in dataset.read("job", timeout=30):
            seen.append(value)
            if len(seen) == 5:
                box.backup(tmp_path / "backup")
            if len(seen) == 200:
                box.restore(tmp_path / "backup")
    assert set(seen) == set(range(300))
    assert seen.count(100) == 2
    assert dataset.jobs() == {"job": tensoryard.JobInfo(0, 300, 0, 300)}


def test_a_reader_that_waits_follows_a_restore(box, tmp_path):
    dataset = box.dataset("d", data.range(1))
    dataset.take("job", lease=600)
    box.backup(tmp_path / "backup")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(dataset.take, "job", timeout=60)
        time.sleep(0.2)
        box.restore(tmp_path / "backup")
        assert waiting.result().value == 0


@pytest.mark.parametrize("between", ["nothing", "kill", "checkpoint and kill"])
def test_a_loop_fails_if_another_reader_ends_its_epoch_early(between):
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        dataset = yard.container().dataset("d", data.range(300))
        assert len(list(dataset.read("job"))) == 300
        loop = iter(dataset.read("job", epoch=1))
        assert list(itertools.islice(loop, 15)) == list(range(15))
        with pytest.raises(tensoryard.FailedPreconditionError, match="not finished epoch 1"):
            dataset.take("job", epoch=2)
        next(iter(dataset.read("job", epoch=2)))
        if "checkpoint" in between:
            yard.checkpoint()
        if "kill" in between:
            daemon.restart()
        with (
            pytest.warns(RuntimeWarning, match="lost their lease"),
            pytest.raises(tensoryard.FailedPreconditionError, match="to epoch 2"),
        ):
            list(loop)
        with pytest.raises(tensoryard.FailedPreconditionError):
            dataset.take("job", epoch=1)
        with pytest.raises(tensoryard.OutOfRangeError):
            dataset.take("job", epoch=0)
        # A script that starts again skips both epochs, as before.
        assert list(dataset.read("job")) == list(dataset.read("job", epoch=1)) == []


def test_a_loop_that_waits_for_its_first_element_fails_too():
    with (
        Daemon("--http=127.0.0.1:0") as daemon,
        tensoryard.connect(daemon.address) as yard,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        metrics = daemon.announced("status page") + "/metrics"
        dataset = yard.container().dataset("d", data.range(1))
        dataset.take("job", lease=600)
        loop = pool.submit(list, dataset.read("job", timeout=60))
        wait_until(lambda: "tensoryard_waiters 1\n" in fetch(metrics)[1])
        next(iter(dataset.read("job", epoch=1)))
        assert isinstance(loop.exception(), tensoryard.FailedPreconditionError)


def test_a_reader_whose_elements_turn_slow_gives_the_rest_of_its_page_back(box):
    dataset, seen, leased = box.dataset("d", data.range(20_000)), [], []
    for value in dataset.read("job"):
        seen.append(value)
        if 10_000 <= value < 10_003:
            leased.append(dataset.jobs()["job"].leased)
            time.sleep(0.3)
    assert leased[1:] == [1, 1]
    assert seen == list(range(20_000))


def test_work_whose_lease_ran_out_in_a_queue_is_not_started(box):
    dataset = box.dataset("d", data.range(1))
    queued = dataset.take("job", lease=0.05)
    again = dataset.take("job", timeout=60)
    with pytest.raises(tensoryard.AbortedError), queued:
        pytest.fail("the block ran")
    again.ack()


def test_a_forked_child_that_leaves_the_block_leaves_the_lease_alone(box):
    dataset = box.dataset("d", data.range(1))
    with dataset.take("job") as element:
        child = multiprocessing.get_context("fork").Process(
            target=element.__exit__, args=(SystemExit, SystemExit(), None)
        )
        child.start()
        child.join()
    assert dataset.jobs()["job"].acknowledged == 1
