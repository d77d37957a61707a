"""Tuples that use up their attempts: which ones are set aside, and who gets to know."""

import asyncio
import contextlib
import itertools
import json

import pytest

import tensoryard
from tests.support.daemons import fetch
from tools.daemon import Daemon


def closed_map(box, count, **settings):
    staged = box.staging_map("m", ["int64"], **settings)
    for key in range(count):
        staged.put(key, [key])
    staged.close()
    return staged


def learn(staged, is_bad, **options):
    """Starts the loop again after each crash, and gives the keys that were done."""
    done = []
    while True:
        with contextlib.suppress(KeyError):
            for batch in staged.consume_batches(32, **options):
                if is_bad(batch):
                    raise KeyError
                done += batch.keys.tolist()
            return done


def test_a_bad_tuple_takes_no_good_ones_with_it(box):
    staged = closed_map(box, 96)
    done = learn(staged, lambda batch: 40 in batch.keys, allow_failed=True)
    assert done == [key for key in range(96) if key != 40]
    assert [(item.key, item.attempts) for item in staged.scan("failed")] == [(40, 5)]


def test_a_loop_does_not_end_normally_while_tuples_have_failed(box, cli):
    staged, crashes = closed_map(box, 96), iter([True] * 5)
    with pytest.raises(tensoryard.FailedPreconditionError, match="1 of its tuples have failed"):
        learn(staged, lambda _: next(crashes, False))
    with pytest.raises(tensoryard.FailedPreconditionError):
        list(staged)
    assert json.loads(cli("--json", "failed", "box/m").stdout) == [{"key": 0, "attempts": 5}]
    assert cli("failed", "box/m", "--requeue").stdout == "requeued 1\n"
    assert [item.key for item in staged] == [0]


def test_failed_tuples_show_in_the_log_and_in_a_metric(tmp_path):
    with (tmp_path / "log").open("w") as log, Daemon("--http=127.0.0.1:0", stderr=log) as daemon:
        page = daemon.announced("status page")
        with tensoryard.connect(daemon.address) as yard:
            staged = closed_map(yard.container("box"), 2, max_attempts=1)
            for _ in range(2):
                staged.take().release()
        assert "tensoryard_failed_tuples 2\n" in fetch(f"{page}/metrics")[1]
    assert (tmp_path / "log").read_text().count('"box/m" has set key 0 aside') == 1


def passed_through(items):
    """Stands for a progress bar."""
    try:
        for item in items:  # noqa: UP028
            yield item
    finally:
        del items


@pytest.mark.parametrize("wrap", [iter, enumerate, passed_through])
def test_an_exception_is_an_attempt_and_a_break_or_a_return_is_none(box, wrap):
    staged = closed_map(box, 2, max_attempts=1)

    def return_from_loop():
        for item in wrap(staged.consume()):
            return item

    def raise_in_loop():
        for _ in wrap(staged.consume()):
            {}["missing"]

    for _ in range(3):
        for _ in wrap(staged.consume_batches(2)):
            break
        return_from_loop()
    assert (staged.stats().ready, staged.peek(0).attempts) == (2, 0)
    with contextlib.suppress(KeyError):
        raise_in_loop()
    assert staged.stats().failed == 1


def leave_a_kept_iterator(items):
    numbered = enumerate(items)
    for _ in numbered:
        break


@pytest.mark.parametrize(
    "leave",
    [
        leave_a_kept_iterator,
        lambda items: next(iter(items)),
        lambda items: list(itertools.islice(items, 1)),
        lambda items: [item for _, item in zip(range(1), items, strict=False)],
        lambda items: any(True for _ in items),
    ],
)
def test_other_harmless_ends_of_a_loop_are_no_attempt(box, leave):
    staged, dataset = closed_map(box, 2, max_attempts=1), box.dataset("d", tensoryard.data.range(2))
    leave(staged.consume())
    leave(dataset.read("job", max_attempts=1))
    assert (staged.stats().ready, dataset.jobs()["job"].failed) == (2, ())


def raise_through_finally(items):
    for _ in items:
        try:
            int("x")
        finally:
            str(items)


def raise_through_with(items):
    for _ in items:
        with contextlib.nullcontext():
            int("x")


def raise_again(items):
    for _ in items:
        try:
            int("x")
        except ValueError:
            raise


def raise_in_an_inner_loop(items):
    for _ in items:
        for _ in map(int, "x"):
            pass


@pytest.mark.parametrize(
    "fail", [raise_through_finally, raise_through_with, raise_again, raise_in_an_inner_loop]
)
def test_an_exception_is_an_attempt_however_it_leaves_the_body(box, fail):
    staged = closed_map(box, 2, max_attempts=1)
    with pytest.raises(ValueError, match="invalid literal"):
        fail(staged.consume())
    assert staged.stats().failed == 1


def test_a_cancelled_wait_or_block_is_no_attempt(box):
    staged = box.staging_map("m", ["int64"], max_attempts=1)
    with pytest.raises(tensoryard.DeadlineExceededError):
        staged.take(timeout=0.01)
    staged.put(1, [1])
    for error in (KeyboardInterrupt, asyncio.CancelledError):
        with pytest.raises(error), staged.take():
            raise error
    assert staged.take().attempts == 1
