import pytest

import tensoryard
from tests.cluster.flags import QUICK
from tests.support.direct_client import connect_to_one
from tools.cluster import Cluster


@pytest.fixture(scope="package")
def shared_cluster():
    """Nothing fails in it, so its lease is one that a busy machine cannot cost it."""
    with Cluster("aabc", *QUICK, "--etcd-lease=30") as cluster:
        yield cluster
        assert cluster.running() == cluster.daemons, "a daemon died during the tests"


@pytest.fixture(params=["routing", "through a primary", "through a standby"])
def yard(shared_cluster, request):
    """Takes the place of the client of one daemon, in each way that there is to a cluster."""
    role = "primary" if "primary" in request.param else "in_sync"
    with (
        tensoryard.connect(shared_cluster.address)
        if request.param == "routing"
        else connect_to_one(shared_cluster.with_role("a", role)[0].address, 60)
    ) as client:
        yield client
        for container in client.containers():
            client.container(container.name).reset()
            client.container(container.name).set_durability(None)
