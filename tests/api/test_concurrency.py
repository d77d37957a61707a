"""Eight clients at once, each with its own connection."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensoryard

CLIENTS = 8


@pytest.fixture
def together(yard):
    """Runs `work(number, container)` in every client, and gives the results."""

    def run(work):
        start = threading.Barrier(CLIENTS)

        def client(number):
            with tensoryard.connect(yard.address) as own:
                start.wait()
                return work(number, own.container("box"))

        with ThreadPoolExecutor(CLIENTS) as pool:
            return list(pool.map(client, range(CLIENTS)))

    return run


def open_table(box):
    return box.table("t", key_dtype="int64", value_dtype="int64", value_shape=[3])


def test_clients_agree_with_a_model(box, together):
    """Each owns some keys of one table, and must always find them as it left them."""

    def work(number, container):
        table = open_table(container)
        sums = container.variable("sums", np.zeros(16, np.int64))
        random = np.random.default_rng(number)
        model, added = {}, np.zeros(16, np.int64)
        for _ in range(300):
            keys = random.integers(0, 400, random.integers(0, 60)) * CLIENTS + number
            action = random.integers(4)
            if action == 0:
                values = random.integers(0, 1000, (len(keys), 3))
                table.insert(keys, values)
                model.update(zip(keys.tolist(), values.tolist(), strict=True))
            elif action == 1:
                table.remove(keys)
                model = {key: row for key, row in model.items() if key not in keys}
            elif action == 2:
                sums.scatter_add(keys % 16, keys)
                np.add.at(added, keys % 16, keys)
            assert table.find(keys, -1).tolist() == [model.get(k, [-1] * 3) for k in keys.tolist()]
        return table.handle, model, added

    handles, models, additions = zip(*together(work), strict=True)
    assert len(set(handles)) == 1
    keys, values = open_table(box).export()
    assert dict(zip(keys.tolist(), values.tolist(), strict=True)) == {
        key: row for model in models for key, row in model.items()
    }
    assert box.variable("sums").read().tolist() == sum(additions).tolist()


def test_racing_creators_of_a_variable_agree_on_one_value(together):
    def work(number, container):
        # The second is too large for one message.
        sizes = (1, 200_000)
        return [container.variable(f"v{n}", np.full(n, number))[-1].item() for n in sizes]

    results = together(work)
    assert results == [results[0]] * CLIENTS


def test_a_read_never_sees_half_a_write_even_in_pages(box, together):
    size = 300_000
    box.variable("v", np.zeros(size, np.int64))

    def work(number, container):
        variable = container.variable("v")
        for step in range(8):
            if number == 0:
                variable.assign(np.full(size, step))
            elif number < 4:
                variable[::-1] = number * 100 + step
            else:
                assert len(np.unique(variable[:: 1 if number % 2 else 1000])) == 1

    together(work)


def test_deleting_during_ops_gives_only_not_found(box, together):
    def work(number, container):
        finished = 0
        for _ in range(60):
            if number == 0:
                container.reset()
                continue
            with contextlib.suppress(tensoryard.NotFoundError):
                table = open_table(container)
                table.insert(np.arange(5000), np.ones((5000, 3), np.int64))
                assert table.find(np.arange(5000)).all()
                finished += 1
        return finished

    assert sum(together(work)) > 0
