"""Named jobs: sharing a pass, leases, epochs, and what kills and restarts do to them."""

import concurrent.futures
import itertools
import multiprocessing
import os
import random
import time
import warnings

import numpy as np
import pytest

import tensoryard
from tensoryard import data
from tensoryard._datasets import _reader
from tests.support.polling import wait_until
from tools.daemon import Daemon


@pytest.fixture
def daemon():
    with Daemon() as running:
        yield running


@pytest.fixture
def yard(daemon):
    with tensoryard.connect(daemon.address) as client:
        yield client


def shuffled(box, count):
    return box.dataset("d", data.range(count).shuffle(count))


def test_readers_of_one_job_share_a_pass(box):
    dataset = shuffled(box, 20_000)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        shares = list(pool.map(list, [dataset.read("job")] * 3))
    assert sorted(itertools.chain(*shares)) == list(range(20_000))
    assert dataset.jobs() == {"job": tensoryard.JobInfo(0, 20_000, 0, 20_000)}
    assert list(dataset.read("job")) == []
    assert len(list(dataset.read("job", epoch=2))) == 20_000
    assert list(dataset.read("job", epoch=1)) == []
    dataset.delete_job("job")
    assert len(list(dataset.read("job"))) == 20_000


@pytest.mark.parametrize("between", ["nothing", "kill", "checkpoint and kill", "restore"])
def test_a_job_resumes_at_the_element_that_was_in_hand(daemon, yard, box, tmp_path, between):
    seen = list(itertools.islice(shuffled(box, 500).read("job"), 101))
    if between == "restore":
        box.backup(tmp_path / "b")
        box.reset()
        box.restore(tmp_path / "b")
    if "checkpoint" in between:
        yard.checkpoint()
    if "kill" in between:
        daemon.restart()
    rest = list(box.dataset("d").read("job"))
    assert rest[0] == seen[-1]
    assert sorted(seen + rest[1:]) == list(range(500))


def test_a_reader_of_the_whole_goes_on_through_a_restart(daemon, box):
    seen = []
    for element in shuffled(box, 30_000):
        seen.append(element)
        if len(seen) == 10_000:
            daemon.restart()
    assert sorted(seen) == list(range(30_000))


def test_leases_outlast_a_restart_and_a_late_acknowledgement_does_not_count(daemon, yard, box):
    dataset, ops = box.dataset("d", data.range(4)), yard.raw_ops

    def take(reader, ticket, **attrs):
        while True:
            page = ops.DatasetJobTake(
                dataset=dataset, job="j", reader=reader, ticket=ticket, max_elements=1, **attrs
            )
            if page.indices.size:
                return page.indices.item()

    def lost(reader, index):
        return ops.DatasetJobAck(dataset=dataset, job="j", reader=reader, indices=[index]).tolist()

    assert [take(1, ticket) for ticket in (7, 7, 8)] == [0, 0, 1]
    daemon.restart()
    assert take(2, 1, lease=0.05) == 2
    wait_until(lambda: dataset.jobs()["j"].leased == 2)
    assert take(3, 1) == 2
    assert [lost(2, 2), lost(3, 2), lost(1, 0), lost(1, 3)] == [[2], [], [], [3]]


def train(dataset, path):
    """Notes each element that it has done, and each acknowledgement and its answer."""
    log, ack, warn = (
        os.open(path, os.O_WRONLY | os.O_CREAT),
        _reader.JobReader._ack,
        _reader.JobReader._warn,
    )
    sent = []

    def note_sent(reader, indices):
        sent[:] = indices.tolist()
        os.write(log, "".join(f"sent {i}\n" for i in sent).encode())
        return ack(reader, indices)

    def note_confirmed(reader, lost):
        os.write(
            log, "".join(f"{'lost' if i in lost else 'confirmed'} {i}\n" for i in sent).encode()
        )
        warn(reader, lost)

    _reader.JobReader._ack, _reader.JobReader._warn = note_sent, note_confirmed
    warnings.simplefilter("ignore")
    for index, value in dataset.read("job", lease=1):
        time.sleep(0.002)
        os.write(log, f"done {index} {value}\n".encode())


@pytest.mark.slow
def test_three_trainers_acknowledge_each_element_once_while_they_and_the_daemon_are_killed(
    daemon, box, tmp_path
):
    count, chance, numbers = 9000, random.Random(1), itertools.count()
    dataset = box.dataset("d", data.zip(data.range(count), data.range(count).shuffle(count)))

    def start():
        arguments = dataset, tmp_path / str(next(numbers))
        process = multiprocessing.get_context("spawn").Process(
            target=train, args=arguments, daemon=True
        )
        process.start()
        return process

    trainers = [start() for _ in range(3)]
    for round_ in range(1, 7):
        wait_until(
            lambda due=round_ * 1000: any(job.acknowledged > due for job in dataset.jobs().values())
        )
        time.sleep(chance.uniform(0, 0.05))
        if round_ % 2:
            trainers.pop(0).kill()
            trainers.append(start())
        else:
            daemon.restart()
    for trainer in trainers:
        trainer.join()
        assert trainer.exitcode == 0

    confirmed, in_doubt, values = [], set(), set()
    for log in tmp_path.iterdir():
        lines = [line.split() for line in log.read_text().splitlines()]
        done, sent, answered = (
            [int(line[1]) for line in lines if line[0] in kinds]
            for kinds in (["done"], ["sent"], ["confirmed", "lost"])
        )
        assert set(sent) <= set(done)
        confirmed += [int(line[1]) for line in lines if line[0] == "confirmed"]
        in_doubt.update(sent[len(answered) :])  # A killed trainer heard no answer to its last.
        values.update((int(line[1]), int(line[2])) for line in lines if line[0] == "done")
    assert len(confirmed) == len(set(confirmed))
    assert set(confirmed) | in_doubt == set(range(count))
    assert np.array_equal(np.sort(np.array(list(values)), 0), np.tile(np.arange(count), (2, 1)).T)
    assert dataset.jobs()["job"] == tensoryard.JobInfo(0, count, 0, count)


def test_a_thread_does_not_wait_for_its_own_iterator(box):
    dataset = box.dataset("d", data.range(20))
    peeking, seen = iter(dataset.read("job")), []
    assert next(peeking) == 0
    with pytest.raises(tensoryard.FailedPreconditionError, match="unfinished iterator"):
        seen.extend(dataset.read("job"))
    del peeking
    assert seen + list(dataset.read("job")) == [*range(1, 20), 0]


def test_a_job_shows_a_known_length_before_any_reader_has_seen_the_end(box):
    known = box.dataset("known", data.range(10**9))
    unknown = box.dataset("unknown", data.range(10**9).filter(lambda x: x > 5))
    for dataset in known, unknown:
        dataset.take("job").ack()
    assert (known.jobs()["job"].length, unknown.jobs()["job"].length) == (10**9, None)
