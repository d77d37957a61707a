"""Actors sample rollouts for prompts, scorers score them, and a learner trains on batches of both.

One worker of each kind is killed in the middle of its work, and the whole job is rolled back while
the others run. Every prompt still counts exactly once.

Run it with a daemon up. It replaces the container `pipeline`.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

import numpy as np

import tensoryard
from tensoryard import data

PROMPTS = 400
LEASE = 2  # Seconds after which a dead worker's work goes to another.
TRUE_WEIGHTS = np.array([2.0, -1.0, 0.5])

Work = Callable[[tensoryard.Container, bool], None]


def die(who: str) -> None:
    print(f"{who} is killed with work in hand", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def unless_lease_is_lost() -> contextlib.AbstractContextManager[None]:
    """A worker that has lost its lease changes nothing, and another does that work instead."""
    return contextlib.suppress(tensoryard.AbortedError)


def act(box: tensoryard.Container, is_doomed: bool) -> None:
    prompts = box.dataset("run/prompts")
    to_score, to_learn = box.staging_map("run/to-score"), box.staging_map("run/to-learn")
    random = np.random.default_rng()
    while True:
        try:
            prompt = prompts.take("act", lease=LEASE)
        except tensoryard.OutOfRangeError:
            return
        with unless_lease_is_lost(), prompt, box.transaction() as t:
            obs = random.normal(size=3)  # A second attempt at the prompt samples something else.
            if is_doomed:
                die("an actor")
            t.ack(prompt)
            t.put(to_learn, prompt.value, {"obs": obs})  # Half a tuple, which a scorer completes.
            t.put(to_score, prompt.value, {"obs": obs})


def score(box: tensoryard.Container, is_doomed: bool) -> None:
    to_learn = box.staging_map("run/to-learn")
    for rollout in box.staging_map("run/to-score").consume(lease=LEASE):
        if is_doomed:
            die("a scorer")
        with unless_lease_is_lost(), box.transaction() as t:
            t.ack(rollout)
            t.put(to_learn, rollout.key, {"score": rollout["obs"] @ TRUE_WEIGHTS})


def learn(box: tensoryard.Container, is_doomed: bool) -> None:
    weights, seen = box.variable("run/weights"), box.variable("run/seen")
    for batch in box.staging_map("run/to-learn").consume_batches(16, within=0.5, lease=LEASE):
        if is_doomed:
            die("a learner")
        obs, scores = batch.stack("obs"), batch.stack("score")
        with unless_lease_is_lost(), box.transaction() as t:
            t.ack(batch)
            t.assign_sub(weights, obs.T @ (obs @ weights.read() - scores) / 32)
            t.scatter_add(seen, batch.keys, 1)


def start(work: Work, box: tensoryard.Container, is_doomed: bool = False) -> BaseProcess:
    spawn = multiprocessing.get_context("spawn")
    worker = spawn.Process(target=work, args=(box, is_doomed), daemon=True)
    worker.start()
    return worker


def start_stage(work: Work, box: tensoryard.Container, count: int) -> list[BaseProcess]:
    """Runs one worker that is killed, and then starts `count` that are not."""
    start(work, box, is_doomed=True).join()
    return [start(work, box) for _ in range(count)]


def await_progress(seen: tensoryard.Variable, prompts: int) -> None:
    while seen.read().sum() < prompts:
        time.sleep(0.005)


def main() -> None:
    with tensoryard.connect() as yard:
        box = yard.container("pipeline")
        box.reset()
        # In a cluster, the names' common prefix keeps the resources on one shard.
        box.dataset("run/prompts", data.range(PROMPTS))
        # The capacities make fast stages wait for slow ones.
        to_score = box.staging_map("run/to-score", {"obs": "float64"}, capacity=64)
        scored = {"obs": "float64", "score": "float64"}
        to_learn = box.staging_map("run/to-learn", scored, capacity=64)
        weights = box.variable("run/weights", np.zeros(3))
        seen = box.variable("run/seen", np.zeros(PROMPTS, np.int64))

        actors = start_stage(act, box, 2)
        scorers = start_stage(score, box, 2)
        (learner,) = start_stage(learn, box, 1)

        # The cursor, the queues and the weights go back together, under the running workers.
        await_progress(seen, PROMPTS // 4)
        box.snapshot("early", replace=True)
        await_progress(seen, PROMPTS // 2)
        box.rollback("early")
        box.delete_snapshot("early")
        print("the job is rolled back to a snapshot", flush=True)
        actors.append(start(act, box))  # The others may have run out of prompts by now.

        # Closing a map once its producers are done lets its consumers finish.
        for producers, staged in ((actors, to_score), (scorers, to_learn)):
            for process in producers:
                process.join()
            staged.close()
        learner.join()
        print(f"learned from {(seen.read() == 1).sum()} of {PROMPTS} prompts, once each")
        print("weights", weights.read().round(2).tolist())


if __name__ == "__main__":
    main()
