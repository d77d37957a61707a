import uuid

import pytest

import tensoryard
from tools.cluster import Cluster


@pytest.fixture(scope="session")
def two_shards():
    with Cluster("ab", "--etcd-lease=30") as cluster:
        yield cluster


@pytest.fixture(params=["one daemon", "two shards"])
def anywhere(request):
    """A new container, in which tables are to be created with `sharded=True`."""
    server = request.getfixturevalue("daemon" if request.param == "one daemon" else "two_shards")
    with tensoryard.connect(server.address) as yard:
        yield yard.container(uuid.uuid4().hex)
