"""Summing the gradients of repeated keys."""

import numpy as np
import pytest
import torch

from tensoryard._pytorch._anchor import sum_by_key


@pytest.mark.parametrize("distinct", [1, 20, 3000, 10**9])
@pytest.mark.parametrize("kind", ["int", "string", "vector"])
def test_each_key_gets_the_sum_of_its_gradients(distinct, kind):
    random = np.random.default_rng(distinct)
    ids = random.integers(distinct, size=200)
    ids[[5, 50, 199]] = ids[0]
    gradients = torch.from_numpy(random.integers(-9, 9, (200, 3))).float()
    keys = {"int": ids, "string": ids.astype("S").astype(object), "vector": np.c_[ids, -ids]}[kind]
    found, sums = sum_by_key([(keys[:70], gradients[:70]), (keys[70:], gradients[70:])])
    found = [int(key[0] if kind == "vector" else key) for key in found]
    assert sorted(found) == np.unique(ids).tolist()
    assert torch.equal(sums, torch.stack([gradients[ids == key].sum(0) for key in found]))
