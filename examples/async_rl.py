"""Asynchronous RL: asyncio actors sample answers, a scorer rewards them, and a learner trains.

The policy learns by GRPO to answer a prompt of three digits with the digit after each. The actors,
the scorer, the learner and the daemon are each killed once, and the learner then rolls the job back
to its last snapshot. Every prompt is still trained on exactly once.
"""

from __future__ import annotations

import asyncio
import contextlib
import multiprocessing
import time
from collections.abc import Callable, Coroutine
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
import numpy.typing as npt

import tensoryard
from tensoryard import aio, data

PROMPTS, LENGTH, DIGITS = 480, 3, 10
GROUP, GROUPS_A_STEP = 8, 4  # The answers to each prompt, and the prompts of each training step.
LEASE = 2  # Seconds after which a dead worker's work goes to another.
LEARNING_RATE = 8.0

Array = npt.NDArray[Any]
Role = Callable[[aio.Container], Coroutine[Any, Any, None]]


def chances(logits: Array, prompts: Array) -> Array:
    """The policy: for each digit of a prompt, the chance of answering with each digit."""
    odds: Array = np.exp(logits[prompts] - logits.max())
    odds /= odds.sum(-1, keepdims=True)
    return odds


def unless_lease_is_lost() -> contextlib.AbstractContextManager[None]:
    """A worker that has lost its lease changes nothing, and that work is delivered again."""
    return contextlib.suppress(tensoryard.AbortedError)


async def act(rl: aio.Container) -> None:
    prompts, policy = await rl.dataset("prompts"), await rl.model("policy")
    rollouts, random = await rl.staging_map("rollouts"), np.random.default_rng()
    weights = await policy.latest()

    async def follow_the_learner() -> None:
        nonlocal weights
        while True:
            weights = await policy.wait(newer_than=weights.version)

    async def answer(prompt: aio.LeasedElement) -> None:
        digits, used = prompt.value, weights
        scores = np.log(chances(used["logits"], digits))
        answers = (scores + random.gumbel(size=(GROUP, *scores.shape))).argmax(-1)
        await asyncio.sleep(0.01)  # As an inference server would take its time.
        async with rl.transaction() as t:
            t.ack(prompt)
            for i, tokens in enumerate(answers):
                values = {"prompt": digits, "tokens": tokens}
                t.put(
                    rollouts,
                    prompt.index * GROUP + i,
                    values,
                    group=prompt.index,
                    version=used.version,
                )

    async def work() -> None:
        while True:  # A rollback can bring prompts back after the last has been answered.
            async for prompt in prompts.read("act", lease=LEASE):
                with unless_lease_is_lost():
                    async with prompt:
                        await answer(prompt)
            await asyncio.sleep(0.1)

    await asyncio.gather(follow_the_learner(), *(work() for _ in range(4)))


async def score(rl: aio.Container) -> None:
    rollouts = await rl.staging_map("rollouts")
    async for batch in rollouts.consume_batches(32, at_least=1, lacking=["reward"], lease=LEASE):
        with unless_lease_is_lost():
            async with batch, rl.transaction() as t:
                for rollout in batch:
                    is_right = rollout["tokens"] == (rollout["prompt"] + 1) % DIGITS
                    t.fill(rollout, {"reward": is_right.mean()})


async def learn(rl: aio.Container) -> None:
    if await rl.snapshots():
        await rl.rollback("last")
        print("the learner has rolled the job back to its snapshot", flush=True)
    policy, rollouts = await rl.model("policy"), await rl.staging_map("rollouts")
    trained, rewards = await rl.variable("trained"), await rl.variable("rewards")
    while (await trained.read()).sum() < PROMPTS:
        batch = await rollouts.take_groups(GROUPS_A_STEP, at_least=1, lease=LEASE)
        weights = await policy.latest()
        prompts, tokens = batch.stack("prompt"), batch.stack("tokens")
        reward = batch.stack("reward").reshape(-1, GROUP)
        advantage = (reward - reward.mean(1, keepdims=True)).reshape(-1, 1, 1)
        gradient = advantage * (np.eye(DIGITS)[tokens] - chances(weights["logits"], prompts))
        np.add.at(weights["logits"], prompts, LEARNING_RATE * gradient / GROUP)
        groups = [rollout.group for rollout in batch[::GROUP]]
        with unless_lease_is_lost():
            async with batch, rl.transaction() as t:
                t.ack(batch)
                t.publish(policy, weights)
                t.scatter_add(trained, groups, 1)
                t.scatter_add(rewards, groups, reward.mean(1))
        if weights.version % 10 == 1:
            await rl.snapshot("last", replace=True)


def run(role: Role, address: str) -> None:
    async def connect_and_run() -> None:
        async with await aio.connect(address, connect_timeout=60) as yard:
            await role(yard.container("rl"))

    asyncio.run(connect_and_run())


def start(role: Role, address: str) -> BaseProcess:
    worker = multiprocessing.get_context("spawn").Process(
        target=run, args=(role, address), daemon=True
    )
    worker.start()
    return worker


def create(rl: tensoryard.Container) -> None:
    digits = np.random.default_rng(1).integers(DIGITS, size=(PROMPTS, LENGTH))
    rl.dataset("prompts", data.from_tensor_slices(digits))
    rl.model("policy").publish({"logits": np.zeros((DIGITS, DIGITS))})
    # The limit holds the actors back, so that they answer with weights that are a few steps old.
    components = {"prompt": "int64", "tokens": "int64", "reward": "float64"}
    rl.staging_map("rollouts", components, group_size=GROUP, memory_limit=4096)
    rl.variable("trained", np.zeros(PROMPTS, np.int64))
    rl.variable("rewards", np.zeros(PROMPTS))


def main() -> None:
    with tensoryard.start(log_level="error") as yard:
        rl, address = yard.container("rl"), yard.address
        create(rl)
        trained = rl.variable("trained")
        roles: dict[str, Role] = {"actors' process": act, "scorer": score, "learner": learn}
        workers = {name: start(role, address) for name, role in roles.items()}
        for turn, name in enumerate(["actors' process", "scorer", "daemon", "learner"], 1):
            while trained.read().sum() < turn * PROMPTS // 6:
                time.sleep(0.005)
            print(f"the {name} is killed", flush=True)
            if name == "daemon":
                yard.restart()
            else:
                workers[name].kill()
                workers[name].join()
                workers[name] = start(roles[name], address)
        workers["learner"].join()
        for worker in workers.values():
            worker.kill()

        print(f"trained on {(trained.read() == 1).sum()} of {PROMPTS} prompts, once each")
        rewards = rl.variable("rewards").read()
        print(f"the mean reward went from {rewards[:24].mean():.2f} to {rewards[-24:].mean():.2f}")


if __name__ == "__main__":
    main()
