"""TensorFlow in this process is the daemon's client, and sometimes its worker too."""

import pytest

from tools import loopback_only

if not loopback_only.is_inside():
    pytest.exit("TensorFlow listens on every address; run these tests as `make interop-test` does")
