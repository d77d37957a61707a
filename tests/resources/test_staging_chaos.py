"""Four producers and four consumers, while consumers and the daemon are killed at random."""

import collections
import concurrent.futures
import itertools
import multiprocessing
import os
import random
import threading
import time

import numpy as np
import pytest

import tensoryard
from tools.daemon import Daemon

KILLS = 40


def payload(key):
    return np.full(1 + key % 3000, key)


def produce(staged, slot, enough):
    """Gives its keys. Every other tuple goes in two halves."""
    keys = []
    for key in itertools.count(slot, 4):
        if enough.is_set():
            return keys
        parts = [{"data": payload(key)}, {"label": str(key)}]
        for part in parts if len(keys) % 2 else [parts[0] | parts[1]]:
            staged.put(key, part)
        keys.append(key)


def consume(staged, path, seed, dies):
    """Notes each lease before its acknowledgement, and again once the daemon has confirmed that."""
    log, chance = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), random.Random(seed)

    def note(event, batch):
        lines = (f"{event} {item.key} {item.attempts} {item.lease_id}\n" for item in batch)
        os.write(log, "".join(lines).encode())

    while True:
        try:
            batch = staged.take_batch(chance.randint(1, 3), at_least=1, lease=0.3)
            for item in batch:
                assert np.array_equal(item["data"], payload(item.key))
                assert int(item["label"].item()) == item.key
            note("took", batch)
            if dies:
                os._exit(1)
            time.sleep(0.4 if chance.random() < 0.01 else 0.003)
            batch.ack()
            note("acked", batch)
        except tensoryard.AbortedError:
            note("late", batch)
        except tensoryard.OutOfRangeError:
            return


def was_acknowledged(yard, staged, lease):
    try:
        yard.raw_ops.StagingMapAck(map=staged, leases=np.array([lease]))
    except tensoryard.AbortedError:
        return False
    return True


@pytest.mark.slow
def test_every_tuple_is_acknowledged_exactly_once(tmp_path):
    chance, enough = random.Random(1), threading.Event()
    with (
        Daemon("--checkpoint-threshold=1MiB") as daemon,
        concurrent.futures.ThreadPoolExecutor(4) as pool,
        tensoryard.connect(daemon.address) as yard,
    ):
        staged = yard.container().staging_map(
            "m",
            {"data": "int64", "label": "string"},
            capacity=32,
            memory_limit=500_000,
            max_attempts=0,
        )

        def start_consumer(dies=False):
            arguments = staged, tmp_path / "log", chance.random(), dies
            process = multiprocessing.get_context("spawn").Process(
                target=consume, args=arguments, daemon=True
            )
            process.start()
            return process

        consumers = [start_consumer() for _ in range(4)]
        producers = [pool.submit(produce, staged, slot, enough) for slot in range(4)]
        start_consumer(dies=True).join()  # On a busy machine, no kill may find one at work.
        for _ in range(KILLS):
            time.sleep(chance.uniform(0.1, 0.7))
            assert all(consumer.is_alive() for consumer in consumers)
            if chance.random() < 0.4:
                daemon.restart()
            else:
                consumers.pop(chance.randrange(2)).kill()  # One of the older, which are at work.
                consumers.append(start_consumer())
        enough.set()
        keys = [key for producer in producers for key in producer.result()]
        staged.close()
        for consumer in consumers:
            consumer.join()
            assert consumer.exitcode == 0

        stats = staged.stats()
        assert (stats.ready, stats.leased, stats.incomplete, stats.failed, stats.tuple_bytes) == (
            0,
        ) * 5
        events = collections.defaultdict(set)
        for line in (tmp_path / "log").read_text().splitlines():
            event, *numbers = line.split()
            events[event].add(tuple(map(int, numbers)))
        # A consumer can die between its acknowledgement and its note, so the daemon is asked.
        done = {taken for taken in events["took"] if was_acknowledged(yard, staged, taken[2])}

    assert sorted(key for key, _, _ in done) == sorted(keys)
    assert events["acked"] <= done
    assert not events["late"] & done
    last_attempt = {key: attempt for key, attempt, _ in done}
    assert all(attempt <= last_attempt[key] for key, attempt, _ in events["took"])
    assert len({taken[:2] for taken in events["took"]}) == len(events["took"])
    assert events["took"] - done - events["late"], "no consumer died with a tuple in hand"
    assert events["late"]
