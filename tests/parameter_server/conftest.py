"""TensorFlow in this process is the client of the session's daemon."""

import tempfile

import pytest

from tools import loopback_only
from tools.daemon import Daemon

if not loopback_only.is_inside():
    pytest.exit("TensorFlow listens on every address; run these tests as `make interop-test` does")


@pytest.fixture(scope="session")
def daemon():
    roots = [f"--{use}-root={tempfile.gettempdir()}" for use in ("dataset", "checkpoint")]
    with Daemon("--max-message-size=32MiB", "--memory-limit=1GiB", *roots) as running:
        yield running
        assert running.process.poll() is None, "the daemon died during the tests"


@pytest.fixture(scope="session")
def tf(daemon):
    import tensorflow

    cluster = tensorflow.train.ClusterSpec({"ps": [daemon.address]})
    tensorflow.config.experimental_connect_to_cluster(cluster)
    return tensorflow
