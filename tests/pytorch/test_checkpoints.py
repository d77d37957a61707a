"""`save`, `load` and `load_state_dict` never pair dense weights with the wrong rows."""

import copy

import numpy as np
import pytest
import torch

import tensoryard
from tensoryard.torch import Embedding, EmbeddingCollection, load, save
from tests.pytorch.twins import Shared, assert_trained_alike, batches, open_tables
from tests.support.trainable_tables import (
    counting_table,
    fill_cold_and_hot,
    hot_rows_lost,
    make_table,
)


class Job:
    def __init__(self, box, dtype="float32", **options):
        tables = open_tables(box, tensoryard.Adam(0.05), value_dtype=dtype, sharded=True)
        self.model = Shared(tables, **options).float()
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def train(self, seed):
        for batch in batches(5, seed, has_every_id=False):
            self.optimizer.zero_grad()
            self.model(batch).backward()
            self.optimizer.step()
            self.schedule.step()

    def state(self):
        exports = [table.export_with_slots() for table in self.model.tables.values()]
        rows = [column[np.argsort(export[0])].tobytes() for export in exports for column in export]
        return rows, [each.tolist() for each in self.model.head.parameters()]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_job_resumes_bit_for_bit_here_or_elsewhere(anywhere, tmp_path, dtype):
    job, path = Job(anywhere, dtype), tmp_path / "job.ckpt"
    job.train(1)
    save(path, torch.compile(job.model), job.optimizer, schedule=job.schedule, step=5)
    job.train(2)
    expected = job.state()
    elsewhere = tensoryard.connect(anywhere._connection.address).container(anywhere.name + "-2")
    for resumed in job, Job(anywhere, dtype), Job(elsewhere, dtype):
        assert load(path, resumed.model, resumed.optimizer, schedule=resumed.schedule) == {
            "step": 5
        }
        assert resumed.state() != expected
        resumed.train(2)
        assert resumed.state() == expected


def test_many_pages_of_string_keys_and_an_empty_table_come_back(box, tmp_path):
    words, empty = make_table(box, "words", 64, "string"), make_table(box, "empty")
    model = EmbeddingCollection({"word": words, "none": empty})
    keys = [f"é{i}\0" for i in range(3000)]
    words.apply_gradients(keys, np.ones((3000, 64)))
    rows = words.find(keys)
    save(tmp_path / "file", model)
    words.remove(keys[:100])
    empty.lookup([1])
    load(tmp_path / "file", model)
    np.testing.assert_array_equal(words.find(keys), rows)
    assert (len(words), len(empty)) == (3000, 0)


def test_a_load_that_fails_leaves_the_rows(box, tmp_path):
    job, path = Job(box), tmp_path / "job.ckpt"
    save(path, job.model, job.optimizer)
    job.train(1)
    rows = job.state()[0]
    with pytest.raises(tensoryard.InvalidArgumentError, match="no state for"):
        load(path, job.model, scaler=torch.amp.GradScaler("cpu"))
    job.model.more = torch.nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match="Missing key"):
        load(path, job.model)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(tensoryard.DataLossError, match="damaged"):
        load(path, job.model)
    torch.save(job.model.state_dict(), path)
    with pytest.raises(tensoryard.DataLossError, match="not written by"):
        load(path, job.model)
    assert job.state()[0] == rows
    with pytest.raises(tensoryard.InvalidArgumentError, match="best must hold only"):
        save(path, job.model, best=np.float64(1))


def test_another_optimizers_state_is_refused_but_a_serving_table_takes_the_rows(box, tmp_path):
    trained = make_table(box)
    trained.apply_gradients([1], np.ones((1, 5)))
    save(tmp_path / "file", Embedding(trained))
    with pytest.raises(tensoryard.InvalidArgumentError, match=r"SGD with momentum.*Adagrad"):
        load(
            tmp_path / "file", Embedding(make_table(box, "other", optimizer=tensoryard.SGD(1, 0.9)))
        )
    serving = make_table(box, "serving", optimizer=None)
    load(tmp_path / "file", Embedding(serving, live_rows=True))
    assert len(serving) == 0
    load(tmp_path / "file", Embedding(serving))
    np.testing.assert_array_equal(serving.find(1), trained.find(1))


def test_a_state_dict_loads_only_onto_its_own_rows(anywhere):
    job = Job(anywhere)
    job.train(1)
    state = copy.deepcopy(job.model.state_dict())
    best = copy.deepcopy(job.model)
    anywhere.snapshot("then")
    job.model.tables["users"].lookup([1000])  # A row that has not been trained changes nothing.
    twin = Job(anywhere).model
    twin.load_state_dict(state, assign=True)
    assert_trained_alike(job.model, twin, 0)
    job.train(2)
    for earlier, strict in (state, True), (state, False), (best.state_dict(), True):
        with pytest.raises(RuntimeError, match=r"saved with other rows.*live_rows"):
            job.model.load_state_dict(earlier, strict)
    server = Job(anywhere, live_rows=True).model
    server.load_state_dict(state)
    with pytest.raises(RuntimeError, match="does not say which rows"):
        job.model.load_state_dict(server.state_dict())
    anywhere.rollback("then")
    for earlier in state, best.state_dict():
        job.model.load_state_dict(earlier)


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_hot_rows_stay_hot_through_a_checkpoint(anywhere, tmp_path, eviction):
    table = counting_table(anywhere, max_rows=4200, eviction=eviction, sharded=True)
    fill_cold_and_hot(table)
    save(tmp_path / "file", Embedding(table))
    load(tmp_path / "file", Embedding(table))
    assert hot_rows_lost(table) == 0


@pytest.mark.parametrize("way", ["rollback", "load"])
def test_a_prefetch_from_before_a_rollback_is_dropped(anywhere, tmp_path, way):
    table = make_table(anywhere, initializer=tensoryard.Constant(1), sharded=True)
    model, features = EmbeddingCollection({"id": table}), {"id": torch.arange(10)}
    anywhere.snapshot("start")
    save(tmp_path / "start", model)
    model(features)["id"].sum().backward()
    model.prefetch(features)
    model._prefetch.future.result()
    anywhere.rollback("start") if way == "rollback" else load(tmp_path / "start", model)
    assert (model(features)["id"] == 1).all()
