"""Versions of a model: whole, in order, and through restarts and rollbacks."""

import concurrent.futures
import pickle
import threading

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import tensoryard
from tests.support.arrays import DTYPES, bits
from tests.support.credentials import token_of, write_tokens
from tests.support.polling import wait_until
from tests.support.sample_state import counting
from tools.daemon import Daemon

Invalid = tensoryard.InvalidArgumentError


def filled(number, count=5, size=30_000):
    """Tensors that take many pages at the tests' message limit."""
    return {f"layer.{i}": np.full(size, number, np.float32) for i in range(count)}


def numbers_in(weights):
    return set(np.concatenate(list(weights.values())).tolist())


def same(weights, tensors):
    return [(n, bits(a)) for n, a in weights.items()] == [(n, bits(a)) for n, a in tensors.items()]


def test_every_dtype_shape_and_layout_comes_back_in_order(box):
    policy = box.model("policy")
    tensors = {dtype: counting(dtype, (3, 5)) for dtype in DTYPES if dtype != "string"}
    tensors |= {
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3), np.int16),
        "transposed": counting("float32", (700, 900)).T,
        "broadcast": np.broadcast_to(np.int8(3), (9, 1001)),
    }
    tensors |= {f"expert.{i}": np.int8([i % 100]) for i in range(3000)}
    assert policy.publish(tensors) == 1
    assert same(policy.latest(), tensors)
    assert all(array.flags.writeable for array in policy.latest().values())
    assert policy.publish({}) == 2
    assert len(policy.latest()) == 0


def test_it_keeps_the_last_few_versions(box):
    policy = box.model("policy", keep=2)
    with pytest.raises(tensoryard.NotFoundError, match="no version has been published"):
        policy.latest()
    assert [policy.publish(filled(number)) for number in (1, 2, 3)] == [1, 2, 3]
    assert (policy.latest().version, numbers_in(policy.get(2))) == (3, {2})
    for gone in (1, 4):
        with pytest.raises(tensoryard.NotFoundError, match=f"versions 2 to 3, but not {gone}"):
            policy.get(gone)
    assert box.model("policy").describe().spec == {"keep": 2}
    with pytest.raises(Invalid, match="keep 2, not 3"):
        box.model("policy", keep=3)


@pytest.mark.parametrize("bad", [{"a": "text"}, {"a": {"b": 1}}, {"a": None}, {1: 2.0}, [1.0]])
def test_what_is_no_dict_of_numbers_is_refused(box, bad):
    with pytest.raises(Invalid, match="box/policy"):
        box.model("policy").publish(bad)


def test_no_read_is_torn_while_versions_come_and_go(box):
    policy, done = box.model("policy", keep=1), threading.Event()
    policy.publish(filled(1, 82, 2000))

    def read():
        seen = 0
        while not done.is_set():
            weights = policy.latest()
            assert numbers_in(weights) == {weights.version}
            assert weights.version >= seen
            seen = weights.version

    with concurrent.futures.ThreadPoolExecutor() as pool:
        readers = [pool.submit(read) for _ in range(3)]
        for number in range(2, 60):
            policy.publish(filled(number, 82, 2000))
        done.set()
        for reader in readers:
            reader.result()


def test_a_slow_reader_finishes_its_version_which_is_then_freed(yard, box):
    policy, ops = box.model("policy", keep=1), yard.raw_ops
    policy.publish(filled(1))
    first = ops.ModelGet(model=policy, reader=7)
    for number in range(2, 30):
        policy.publish(filled(number))
    data, page = list(first.data), first
    while not page.done:
        page = ops.ModelRead(model=policy, stamp=first.stamp, reader=7, start=sum(map(len, data)))
        data += page.data
    assert np.concatenate(data).view(np.float32).tolist() == [1] * 150_000
    with pytest.raises(tensoryard.AbortedError, match="is gone"):
        ops.ModelRead(model=policy, stamp=first.stamp, start=0)


def test_a_reader_loads_into_its_own_arrays_or_leaves_them_alone(box):
    policy = box.model("policy")
    policy.publish({"w": counting("float32", (300, 400)), "b": np.float32([1, 2])})
    own = {"b": np.zeros(2, np.float64), "w": np.zeros((400, 300), np.float32).T}
    assert policy.latest(into=own)["w"] is own["w"]
    assert np.array_equal(own["w"], counting("float32", (300, 400)))
    assert own["b"].tolist() == [1, 2]
    wrong = {"w": np.zeros((300, 400), np.float32), "b": np.zeros(3), "c": np.zeros(1)}
    with pytest.raises(Invalid, match=r"'b' is \[3\], not \[2\]; the version has no 'c'"):
        policy.latest(into=wrong)
    assert not wrong["w"].any()


def test_a_wait_ends_with_a_newer_version_or_says_what_it_waited_for(box):
    policy = box.model("policy")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first, third = pool.submit(policy.wait), pool.submit(policy.wait, newer_than=2)
        wait_until(lambda: policy.describe().state["waiting"] == 2)
        policy.publish(filled(1))
        assert first.result().version == 1
        with pytest.raises(tensoryard.DeadlineExceededError, match="above 1; the latest is 1"):
            policy.wait(newer_than=1, timeout=0.2)
        policy.publish(filled(2))
        policy.publish(filled(3))
        assert numbers_in(third.result()) == {3}
        last = pool.submit(policy.wait, newer_than=3)
        wait_until(lambda: policy.describe().state["waiting"] == 1)
        policy.delete()
        with pytest.raises(tensoryard.NotFoundError):
            last.result()


def test_waiters_and_uploads_go_on_through_a_restart():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        policy = yard.container().model("policy")
        seen = policy.publish(filled(1))
        yard.raw_ops.ModelUpload(model=policy, upload=5, start=0, values=[np.int32([1, 2])])
        with concurrent.futures.ThreadPoolExecutor() as pool:
            waiting = pool.submit(policy.wait, newer_than=seen)
            wait_until(lambda: policy.describe().state["waiting"])
            yard.checkpoint()
            daemon.restart()
            layout = [tensoryard.v1.values_pb2.INT32, 1, 3]
            yard.raw_ops.ModelPublish(
                model=policy, upload=5, names=["a"], layout=layout, values=[np.int32([3])]
            )
            assert (waiting.result().version, waiting.result()["a"].tolist()) == (2, [1, 2, 3])


def test_a_reader_of_a_version_that_a_rollback_undid_gets_the_present_one(box):
    policy = box.model("policy")
    policy.publish(filled(1))
    box.snapshot("one", replace=True)
    policy.publish(filled(2))
    seen = pickle.loads(pickle.dumps(policy.latest().version))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(box.model("policy").wait, newer_than=seen)
        wait_until(lambda: policy.describe().state["waiting"])
        box.rollback("one")
        assert (waiting.result().version, numbers_in(waiting.result())) == (1, {1})
    assert policy.publish(filled(22)) == 2
    assert numbers_in(box.model("policy").wait(newer_than=seen)) == {22}
    assert numbers_in(policy.wait(newer_than=2)) == {22}  # This object has read the old 2.
    with pytest.raises(tensoryard.DeadlineExceededError):
        policy.wait(newer_than=2, timeout=0.1)
    box.delete_snapshot("one")


def test_a_transaction_publishes_a_version_of_any_size_or_nothing(box):
    policy, step = box.model("policy"), box.variable("step", 0)
    tensors = filled(1, 20)
    with box.transaction() as t:
        versions = t.publish(policy, tensors), t.publish(policy, {"small": 1})
        t.assign_add(step, 1)
        tensors["layer.0"][:] = 9
    assert [each.result() for each in versions] == [1, 2]
    assert numbers_in(policy.get(1)) == {1}
    t = box.transaction()
    t.publish(policy, filled(3, 20))
    t.expect(step, 0)
    with pytest.raises(tensoryard.AbortedError):
        t.run()
    assert (policy.latest().version, policy.describe().state["uploads"]) == (2, 0)


def test_a_version_that_does_not_fit_leaves_nothing_and_a_reader_needs_only_to_read(tmp_path):
    tokens = write_tokens(tmp_path / "tokens", learner="write:rl", actor="read:rl")
    with Daemon("--memory-limit=64MiB", tokens) as daemon:
        learner, actor = (
            tensoryard.connect(daemon.address, token=token_of(name))
            for name in ("learner", "actor")
        )
        policy = learner.container("rl").model("policy")
        policy.publish(filled(1))
        with pytest.raises(tensoryard.ResourceExhaustedError):
            policy.publish({"w": np.zeros(100 << 20, np.int8)})
        assert policy.describe().bytes < 1 << 20
        assert actor.container("rl").model("policy").wait().version == 1
        with pytest.raises(tensoryard.PermissionDeniedError):
            actor.container("rl").model("policy").publish(filled(2))


def test_safetensors_go_in_and_out_by_the_command_line(box, cli, tmp_path):
    shards = [
        {"odd": np.int8([1, 2, 3]), "w": counting("float32", (600, 500))},
        {"half": np.ones(3, ml_dtypes.bfloat16), "step": np.array(7), "none": np.zeros((0, 2))},
    ]
    (tmp_path / "model").mkdir()
    for number, shard in enumerate(shards):
        safetensors.numpy.save_file(shard, tmp_path / f"model/part-{number}.safetensors")
    tensors = dict(sorted((shards[0] | shards[1]).items()))
    assert "version 1, 5 tensors" in cli("import", "--kind=model", "box/policy", "model").stdout
    assert same(box.model("policy").latest(), tensors)
    assert "version 2" in cli("import", "box/policy", "model/part-0.safetensors").stdout
    assert "options" in cli("import", "--upsert", "box/policy", "model", code=1).stderr
    assert "earlier file" in cli("import", "box/policy", "model", "model", code=1).stderr
    cli("export", "box/policy", "first.safetensors", "--model-version=1")
    assert same(
        dict(sorted(safetensors.numpy.load_file(tmp_path / "first.safetensors").items())), tensors
    )
    many = {f'layers.{i}.é"': np.full((1, 1, 1), i) for i in range(2000)}
    box.model("policy").publish(many)
    cli("export", "box/policy", "many.safetensors")
    assert safetensors.numpy.load_file(tmp_path / "many.safetensors") == many
    assert "only as .safetensors" in cli("export", "box/policy", "a.csv", code=1).stderr
