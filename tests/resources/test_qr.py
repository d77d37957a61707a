"""Qr works in blocks of columns, so these shapes lie on both sides of a block's edge."""

import numpy as np
import pytest


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("shape", [(47, 47), (49, 49), (150, 100), (100, 150), (2, 97, 96)])
def test_qr_gives_numpys_factors(yard, shape, full):
    matrix = np.random.default_rng(1).standard_normal(shape)
    q, r = yard.raw_ops.Qr(input=matrix, full_matrices=full)
    wanted_q, wanted_r = np.linalg.qr(matrix, mode="complete" if full else "reduced")
    np.testing.assert_allclose(q, wanted_q, atol=1e-9)
    np.testing.assert_allclose(r, wanted_r, atol=1e-9)
