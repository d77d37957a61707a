"""Checks that a function of uses.py gives the same values locally and on the daemon."""

import numpy as np

from tests.parameter_server.programs import PS
from tests.parameter_server.uses import USES


def values(tf, use, device):
    # Each is read as it comes, since a later step may change a variable.
    return [
        part.numpy() if hasattr(part, "numpy") else part
        for result in use(tf, lambda: tf.device(device))
        for part in tf.nest.flatten(result)
    ]


def check(tf, name):
    local, remote = (values(tf, USES[name], device) for device in ("/job:localhost", PS))
    assert len(local) == len(remote) > 0
    for number, (wanted, got) in enumerate(zip(local, remote, strict=True)):
        wanted, got = np.asarray(wanted), np.asarray(got)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), number
        if wanted.dtype in ("float32", "float64"):
            np.testing.assert_allclose(got, wanted, 2e-5, 1e-6, err_msg=f"value {number}")
        else:
            np.testing.assert_array_equal(got, wanted, f"value {number}")
