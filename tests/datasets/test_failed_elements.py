"""Elements of a job that keep failing: which ones are set aside, and who gets to know."""

import contextlib
import json

import pytest

import tensoryard
from tensoryard import data
from tests.support.daemons import fetch
from tools.daemon import Daemon


def train(dataset, bad, **options):
    """Starts the loop again after each exception, and gives the elements that were done."""
    done = []
    while True:
        with contextlib.suppress(KeyError):
            for element in dataset.read("job", **options):
                if element in bad:
                    raise KeyError
                done.append(int(element))
            return done


def test_a_poison_element_is_set_aside_alone_and_the_loop_says_so(box, cli):
    dataset = box.dataset("d", data.range(300))
    with pytest.raises(tensoryard.FailedPreconditionError, match="2 of its elements have failed"):
        train(dataset, {40, 299})
    assert dataset.jobs() == {"job": tensoryard.JobInfo(0, 298, 0, 300, (40, 299))}
    with pytest.raises(tensoryard.FailedPreconditionError, match="have failed"):
        dataset.take("job")
    assert train(dataset, set(), allow_failed=True) == []
    assert [each["index"] for each in json.loads(cli("--json", "failed", "box/d").stdout)] == [
        40,
        299,
    ]
    assert "requeued 2" in cli("failed", "box/d", "--requeue").stdout
    assert train(dataset, {299}, allow_failed=True, max_attempts=2) == [40]
    dataset.requeue("job")
    assert train(dataset, set()) == [299]


def test_crashes_blame_a_whole_page_but_set_aside_only_what_fails_alone(tmp_path):
    with (tmp_path / "log").open("w") as log, Daemon("--http=127.0.0.1:0", stderr=log) as daemon:
        yard, metrics = tensoryard.connect(daemon.address), daemon.announced("status page")
        dataset = yard.container("box").dataset("d", data.range(8))
        ops, pages = yard.raw_ops, []
        for reader in range(1, 100):
            who = {"dataset": dataset, "job": "job", "reader": reader}
            page = ops.DatasetJobTake(**who, ticket=1, lease=0.3, max_attempts=3, allow_failed=True)
            if page.done:
                break
            if 5 in page.indices:  # The reader dies, and its lease runs out.
                pages.append(page.indices.tolist())
                while dataset.jobs()["job"].leased:
                    pass
            else:
                ops.DatasetJobAck(**who)
        assert (len(pages), pages[-1]) == (3, [5])
        assert "tensoryard_failed_elements 1" in fetch(metrics + "/metrics")[1]
        assert "has set element 5 of the job" in (tmp_path / "log").read_text()
        for checkpoints in (False, True):
            if checkpoints:
                yard.checkpoint()
            daemon.restart()
            assert dataset.jobs()["job"] == tensoryard.JobInfo(0, 7, 0, 8, (5,))


def test_a_break_or_a_cancelled_block_is_no_attempt(box):
    dataset = box.dataset("d", data.range(3))
    for _ in range(3):
        for _ in dataset.read("job", max_attempts=1):
            break
        with pytest.raises(KeyboardInterrupt), dataset.take("job", max_attempts=1):
            raise KeyboardInterrupt
        dataset.take("job", max_attempts=1).release(count_attempt=False)
    assert dataset.jobs()["job"].failed == ()
    dataset.take("job", max_attempts=1).release()
    assert dataset.jobs()["job"].failed == (0,)


def test_without_a_limit_no_element_is_set_aside(box):
    dataset = box.dataset("d", data.range(3))
    for _ in range(10):
        dataset.take("job", max_attempts=None).release()
    assert list(dataset.read("job")) == [0, 1, 2]
