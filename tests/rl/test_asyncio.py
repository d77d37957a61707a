"""The asyncio client."""

import asyncio
import contextlib
import inspect
import os
import pickle
import random
import signal
import threading
import time

import numpy as np
import pytest

import tensoryard
from tensoryard import aio, data
from tests.cluster.flags import QUICK
from tests.support.credentials import Authority, token_of, write_tokens
from tests.support.daemons import freeze
from tools.cluster import Cluster
from tools.daemon import Daemon

INT64S = {"key_dtype": "int64", "value_dtype": "int64"}


def run(address, main, **options):
    async def connect_and_run():
        async with await aio.connect(address, connect_timeout=20, **options) as yard:
            return await main(yard.container("box"), yard)

    return asyncio.run(connect_and_run())


async def until(condition):
    give_up = time.monotonic() + 100
    while not await condition():
        assert time.monotonic() < give_up, "the condition never came true"
        await asyncio.sleep(0.02)


async def waiting(staged, count):
    async def has_all():
        return (await staged.stats()).waiting == count

    await until(has_all)


def thread_count():
    return len(os.listdir("/proc/self/task"))


@pytest.mark.parametrize("name", sorted(set(aio.__all__) - {"connect"}))
def test_each_class_has_the_members_and_arguments_of_the_blocking_one(name):
    blocking, mirror = getattr(tensoryard, name), getattr(aio, name)
    for member in (each for each in dir(blocking) if not each.startswith("_")):
        assert hasattr(mirror, member), member
        if inspect.isfunction(method := getattr(blocking, member)):
            wanted = set(inspect.signature(method).parameters) - {"renew"}
            assert set(inspect.signature(getattr(mirror, member)).parameters) == wanted, member


def test_every_kind_works_as_in_the_blocking_client(yard, tmp_path):
    async def main(box, client):
        table = await box.table("t", **INT64S)
        feed = await box.changes()
        await table.replace(np.arange(200_000), np.arange(200_000) * 2)
        assert (await table.find([3, -1])).tolist() == [6, 0]
        assert sum([len(keys) async for keys, _ in table.export_pages()]) == await table.size()
        async for change in feed:
            assert change.handle.name == "t"
            break
        large = await box.variable("v", np.arange(400_000))
        assert ((await large.read())[-1], await large.shape()) == (399_999, (400_000,))
        stream = await box.quantile_stream("q", 1)
        await stream.add([1, 2, 3])
        assert (await stream.quantiles([1.0])).item() == 3
        numbers = await box.dataset("d", data.range(5))
        assert [int(each) async for each in await box.dataset("copy", numbers)] == [0, 1, 2, 3, 4]
        replay = await box.replay_buffer("r", {"x": "int64"}, capacity=3)
        policy, staged = await box.model("m"), await box.staging_map("s", ["int64"])
        async with await numbers.take("job") as element, box.transaction() as t:
            t.ack([element])
            t.add(replay, {"x": [7]})
            t.put(staged, 1, [8])
            version = t.publish(policy, {"w": np.ones(300_000)})
        assert (await replay.sample(2))["x"].tolist() == [7, 7]
        assert ((await policy.wait()).version, (await staged.pop())["0"]) == (version.result(), 8)
        batch = client.batch()
        found = batch.raw_ops.LookupTableSizeV2(table_handle=table)
        batch.assign(large, [1, 2])
        with pytest.raises(tensoryard.InvalidArgumentError) as failure:
            await batch.run()
        assert (found.result(), failure.value.op_index) == (200_000, 1)
        assert await client.raw_ops.LookupTableSizeV2(table_handle=table) == 200_000
        await box.backup(tmp_path / "backup")
        await client.container("copy").restore(tmp_path / "backup")
        assert (await pickle.loads(pickle.dumps(table)).find([4])).tolist() == [8]
        with pytest.raises(tensoryard.NotFoundError):
            await box.table("absent")

    run(yard.address, main)


@pytest.mark.parametrize("route", ["shared memory", "tcp", "tls"])
def test_large_calls_leave_grpcio_for_a_socket(route, tmp_path):
    flags, options = [f"--shared-memory={'on' if route == 'shared memory' else 'off'}"], {}
    if route == "tls":
        authority = Authority(tmp_path / "ca")
        flags += [*authority.server_flags(), write_tokens(tmp_path / "tokens", root="admin:*")]
        options = {"ca_cert": authority.cert, "token": token_of("root")}

    async def main(box, client):
        table = await box.table("t", **INT64S, value_shape=64)
        pool = client._blocking._connection._transport().streams

        async def has_socket():
            await table.find([1])
            areas = [
                each._area is not None
                for each in pool._idle_sockets.copy()
                if each.has_replied or each._area
            ]
            return (route == "shared memory") in areas

        await until(has_socket)
        rows = np.random.default_rng(1).integers(1 << 60, size=(40_000, 64))
        await table.insert(range(40_000), rows)
        found = await asyncio.gather(*(table.find(range(i, 40_000, 4)) for i in range(4)))
        assert all(np.array_equal(found[i], rows[i::4]) for i in range(4))

    with Daemon(*flags) as daemon:
        run(daemon.address, main, **options)


@pytest.mark.slow
def test_ten_thousand_waiting_calls_take_no_threads_even_through_an_outage():
    async def main(box, _):
        staged = await box.staging_map("s", ["int64"])
        before = thread_count()
        takes = [asyncio.create_task(staged.take(lease=600)) for _ in range(10_000)]
        await waiting(staged, 10_000)
        assert thread_count() < before + 40
        daemon.stop()
        await asyncio.sleep(1.5)
        assert thread_count() < before + 40
        daemon.start()
        for first in range(0, 10_000, 500):
            async with box.transaction() as t:
                for key in range(first, first + 500):
                    t.put(staged, key, [key])
        assert sorted(each.key for each in await asyncio.gather(*takes)) == list(range(10_000))

    with Daemon() as daemon:
        run(daemon.address, main, timeout=200)


def test_the_loop_runs_on_while_the_daemon_is_frozen_and_during_a_tight_loop_of_calls():
    async def main(box, _):
        counter = await box.variable("counter", 0)

        async def count():
            while True:
                await counter.assign_add(1)

        counting = asyncio.create_task(count())
        for _ in range(200):
            await asyncio.sleep(0.001)
        freeze(daemon.process)
        for call in counter.read(timeout=0.2), counter.describe(timeout=0.2):
            with pytest.raises(tensoryard.DeadlineExceededError):
                await call
        counting.cancel()
        await asyncio.wait([counting])
        daemon.process.send_signal(signal.SIGCONT)
        assert await counter.read() > 0

    with Daemon() as daemon:
        run(daemon.address, main)


def test_concurrent_writes_apply_once_through_a_restart():
    async def main(box, _):
        counter = await box.variable("counter", 0)

        async def work(number):
            for step in range(20):
                await counter.assign_add(1)
                if number == 0 and step == 5:
                    await asyncio.to_thread(daemon.restart)

        await asyncio.gather(*map(work, range(100)))
        assert await counter.read() == 2000

    with Daemon() as daemon:
        run(daemon.address, main)


def test_ops_are_split_among_shards_and_waits_follow_a_failover():
    async def main(box, _):
        table, keys = await box.table("t", **INT64S, sharded=True), np.arange(100)
        await table.insert(keys, keys * 2)
        models = [await box.model(name) for name in "abcdef"]
        waits = [asyncio.create_task(model.wait()) for model in models]
        replay = await box.replay_buffer("r", {"x": "int64"}, capacity=1)
        await replay.add({"x": [5]})
        await asyncio.to_thread(lambda: cluster.primary("a").stop(signal.SIGTERM))
        for model in models:
            await model.publish({"w": np.ones(1_500_000)})
        assert [each["w"].sum() for each in await asyncio.gather(*waits)] == [1_500_000] * 6
        assert np.array_equal(await table.find(keys), keys * 2)
        assert (await replay.sample(1))["x"] == 5
        original = await box.dataset("d", data.from_tensor_slices(np.arange(20_000)).take(2))
        for name in "abcd":
            assert [int(each) async for each in await box.dataset(f"copy {name}", original)] == [
                0,
                1,
            ]

    with Cluster("aab", *QUICK, "--etcd-lease=30") as cluster:
        cluster.wait_until_whole()
        run(cluster.address, main)


@pytest.mark.parametrize("verb", ["take", "pop", "element"])
def test_a_call_that_is_cancelled_at_any_moment_consumes_nothing(yard, verb):
    async def main(box, _):
        staged = await box.staging_map("s", ["int64"], max_attempts=1)
        numbers, chance = await box.dataset("d", data.range(60)), random.Random(1)
        for key in range(60):
            await staged.put(key, [key])
        got, cancelled = [], 0
        while len(got) < 60:
            call = (
                numbers.take("job", max_attempts=1, timeout=20)
                if verb == "element"
                else getattr(staged, verb)(timeout=20)
            )
            task = asyncio.create_task(call)
            for _ in range(chance.choice([1, 2, 3, 5, 30])):
                await asyncio.sleep(chance.choice([0, 0, 1e-3]))
            task.cancel()
            await asyncio.wait([task])
            cancelled += task.cancelled()
            if not task.cancelled():
                async with task.result() as item:
                    got.append(item.index if verb == "element" else item.key)
        assert (sorted(got), cancelled > 0) == (list(range(60)), True)

    run(yard.address, main)


def test_a_cancelled_wait_leaves_the_daemon_and_a_cancelled_block_counts_no_attempt(yard):
    async def main(box, _):
        staged, entered = await box.staging_map("s", ["int64"], max_attempts=1), asyncio.Event()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(staged.take(), 0.1)
        await waiting(staged, 0)
        await staged.put(1, [1])

        async def hold():
            async with await staged.take():
                entered.set()
                await asyncio.Event().wait()

        holding = asyncio.create_task(hold())
        await entered.wait()
        holding.cancel()
        await asyncio.wait([holding])
        assert (await staged.take(timeout=20)).attempts == 1

    run(yard.address, main)


@pytest.mark.parametrize("source", ["map", "dataset"])
def test_async_for_acknowledges_nothing_that_the_program_has_not_finished(yard, source):
    async def main(box, _):
        staged, numbers = (
            await box.staging_map("s", ["int64"]),
            await box.dataset("d", data.range(9)),
        )
        for key in range(9):
            await staged.put(key, [key])
        await staged.close()
        all_out, done, failed = asyncio.Event(), [], set()

        async def work(item):
            number = item.key if source == "map" else item.index
            with contextlib.suppress(KeyError):
                async with item:
                    await all_out.wait()
                    if number % 2 and number not in failed:
                        failed.add(number)
                        raise KeyError
                    done.append(number)

        tasks = []
        async for item in staged if source == "map" else numbers.read("job"):
            tasks.append(asyncio.create_task(work(item)))
            if len(tasks) == 9:
                leased = (
                    await staged.stats() if source == "map" else (await numbers.jobs())["job"]
                ).leased
                assert leased == 9
                all_out.set()
        await asyncio.gather(*tasks)
        assert (sorted(done), len(tasks)) == (list(range(9)), 13)

    run(yard.address, main)


def test_a_loop_that_never_acknowledges_is_warned(yard):
    async def main(box, _):
        staged = await box.staging_map("s", ["int64"])
        for key in range(3):
            await staged.put(key, [key])
        async for item in staged:
            if item.key == 2:
                break

    with pytest.warns(RuntimeWarning, match="not acknowledged"):
        run(yard.address, main)


def test_other_tasks_never_see_or_cause_a_mix_of_two_versions(yard):
    async def main(box, _):
        policy = await box.model("m")
        trained, served = ({name: np.zeros(200_000) for name in "ab"} for _ in range(2))

        async def train_and_serve():
            while True:
                for array in trained.values():
                    array += 1
                assert served["a"][0] == served["b"][-1]
                await asyncio.sleep(0)

        other = asyncio.create_task(train_and_serve())
        for _ in range(3):
            await policy.publish(trained)
            await policy.latest(into=served)
        assert served["a"][0] == served["b"][-1] > 0
        assert other.cancel()

    run(yard.address, main)


def test_one_client_serves_the_loops_of_several_threads(yard):
    table = asyncio.run(
        asyncio.run(aio.connect(yard.address)).container("box").table("t", **INT64S)
    )
    asyncio.run(table.insert(range(50), range(50)))
    sums = []

    async def look_up():
        sums.append(sum(await asyncio.gather(*map(table.find, range(50)))))

    threads = [threading.Thread(target=asyncio.run, args=[look_up()]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sums == [1225] * 3


@pytest.mark.parametrize("source", ["map", "dataset"])
def test_an_item_that_is_always_too_slow_for_its_timeout_is_set_aside(yard, source):
    async def main(box, _):
        staged, numbers = (
            await box.staging_map("s", ["int64"]),
            await box.dataset("d", data.range(3)),
        )
        for key in range(3):
            await staged.put(key, [key])
        await staged.close()
        done = []

        async def work(item):
            async with item:
                number = item.key if source == "map" else item.index
                if number == 0:
                    asyncio.current_task().cancel()
                    await asyncio.Event().wait()
                done.append(number)

        async def loop():
            async for item in staged if source == "map" else numbers.read("job"):
                await asyncio.wait([asyncio.create_task(work(item))])

        with pytest.raises(tensoryard.FailedPreconditionError, match="failed"):
            await loop()
        assert sorted(done) == [1, 2]

    run(yard.address, main)


def test_a_loop_does_not_seem_to_be_done_after_a_step_that_timed_out(yard):
    async def main(box, _):
        staged = await box.staging_map("s", ["int64"])
        tuples, changes = aiter(staged), aiter(await box.changes())
        for loop in (tuples, changes):
            with contextlib.suppress(asyncio.TimeoutError):
                while True:
                    await asyncio.wait_for(anext(loop), 0.2)
        await staged.put(1, [1])
        assert (await anext(tuples)).key == 1
        with pytest.raises(tensoryard.FailedPreconditionError, match="start the loop again"):
            await anext(changes)

    run(yard.address, main)


def test_a_write_that_is_sent_again_has_the_values_that_it_began_with():
    async def main(box, _):
        staged, buffer = await box.staging_map("s", ["int64"]), np.ones(1000, np.int64)
        daemon.stop()
        putting = asyncio.create_task(staged.put(1, [buffer]))
        await asyncio.sleep(0)
        buffer[:] = 2
        daemon.start()
        await putting
        assert ((await staged.pop())[0] == 1).all()

    with Daemon() as daemon:
        run(daemon.address, main)


def test_cancelled_samples_use_up_none_of_those_that_are_allowed(yard):
    async def main(box, _):
        replay = await box.replay_buffer("r", {"x": "int64"}, capacity=99, samples_per_insert=2)
        await replay.add({"x": np.arange(60)})
        got, cancelled, chance = 0, 0, random.Random(1)
        while got < 60:
            task = asyncio.create_task(replay.sample(2, timeout=20))
            for _ in range(chance.choice([1, 2, 3, 30])):
                await asyncio.sleep(chance.choice([0, 0, 1e-3]))
            task.cancel()
            await asyncio.wait([task])
            cancelled += task.cancelled()
            got += not task.cancelled() and "x" in task.result()
            assert cancelled < 1000
        assert cancelled > 0
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(replay.sample(2), 0.1)

    run(yard.address, main)
