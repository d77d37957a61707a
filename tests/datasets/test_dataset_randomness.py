"""Random numbers in a pipeline's functions."""

import random
import time

import numpy as np
import pytest

import tensoryard
from tensoryard import data

GENERATOR = np.random.default_rng(1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + random.randrange(1000),
        lambda x: x + np.random.randint(2),
        lambda x: -x if random.random() < 0.02 else x,
        lambda x: -x if GENERATOR.random() < 0.02 else x,
        lambda x: x + time.perf_counter_ns(),
    ],
)
def test_a_function_that_traces_differently_is_refused(function):
    with pytest.raises(tensoryard.UnimplementedError, match=r"data\.random_uniform"):
        data.range(3).map(function)


def test_a_function_with_its_own_fixed_seed_is_a_constant(box):
    pipeline = data.range(2).map(lambda x: x + np.random.default_rng(1).integers(9))
    assert np.diff(list(box.dataset("", pipeline))) == 1


def test_each_element_op_epoch_and_repeat_draws_anew_and_a_seed_repeats_it(box):
    def draw(_):
        return (
            data.random_uniform((), 2, 4, seed=1),
            data.random_uniform((), 2, 4, seed=1),
            data.random_normal((), 10, 3, seed=2),
            data.random_integers((), -1, 2, seed=0),
        )

    pipeline = data.range(4000).map(draw, num_parallel_calls=4).repeat(2).batch(4000)
    dataset = box.dataset("d", pipeline)
    (uniform, twin, normal, integers), repeated = dataset
    assert 2 <= uniform.min() < uniform.max() <= 4
    assert (uniform.mean(), normal.mean(), normal.std()) == pytest.approx((3, 10, 3), abs=0.15)
    assert np.bincount(integers + 1) == pytest.approx([4000 / 3] * 3, rel=0.1)
    for other in (twin, repeated[0], next(iter(dataset.read(epoch=5)))[0], np.roll(uniform, 1)):
        assert abs(np.corrcoef(uniform, other)[0, 1]) < 0.06
    assert np.array_equal(next(iter(box.dataset("again", pipeline)))[0], uniform)


def test_random_ops_work_in_filters_and_on_shapes_that_vary(box):
    kept = list(
        box.dataset(
            "", data.zip({"n": data.range(2000)}).filter(lambda _: data.random_uniform() < 0.25)
        )
    )
    assert 380 < len(kept) < 620
    assert set(kept[0]) == {"n"}
    noise = box.dataset("", data.range(5).batch(3).map(data.random_normal))
    first, second = list(noise), list(noise)
    assert [len(batch) for batch in first] == [3, 2]
    assert not np.array_equal(first[0], second[0])
    with pytest.raises(tensoryard.InvalidArgumentError, match="only in a pipeline's function"):
        data.random_normal()


def test_a_seeded_op_repeats_no_number_in_inner_pipelines_or_later_epochs(box):
    inner = data.range(2).map(lambda _: data.random_uniform(dtype="float64", seed=1))
    for pipeline in (data.range(3).flat_map(lambda _: inner), inner.repeat(3)):
        dataset = box.dataset("", pipeline)
        assert len({number for epoch in range(3) for number in dataset.read(epoch=epoch)}) == 18
