"""A job for the released Python client, which test_released_client.py runs in that release's tree.

So `tensoryard`, `tests` and `tools` are the release's here, and only the programs and
`tests.restored` are today's. The imports below name the release's modules: do not update them when
today's modules move.
"""

import multiprocessing
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import tensoryard
from tests import sample_state
from tests.helpers import everything
from tests.restored import as_restored
from tests.test_docs import run_page
from tools.cluster import Cluster
from tools.daemon import ROOT, Daemon

SMALL_MESSAGES = "--max-message-size=1MiB"
PAGES = "python", "tables", "training", "variables", "staging", "quantiles", "datasets", "backups"


def use_every_kind(yard, box, folder):
    sample_state.create_all(yard, box)
    sample_state.change_all(yard, box)
    assert box.variable("scalar").read() == 2.5
    assert box.table("words").find(["imported", "absent"]).tolist() == [7, 0]
    assert len(box.table("sharded")) == 40
    assert list(box.dataset("numbers")) == [0, 1, 2]
    numbers = np.arange(300_000)
    assert np.array_equal(box.variable("paged", numbers).read(), numbers)
    box.delete("paged")
    with pytest.raises(tensoryard.NotFoundError):
        box.variable("paged")
    box.backup(folder / "backup")
    yard.container("copy").restore(folder / "backup")
    assert everything(yard.container("copy")) == as_restored(everything(box))


def count_across(box, fault):
    """Each write applies once, though `fault` comes in their midst."""
    steps, thread, count = box.variable("steps", 0), threading.Timer(0.05, fault), 0
    thread.start()
    while thread.is_alive():
        steps.assign_add(1)
        count += 1
    steps.assign_add(1)
    assert steps.read() == count + 1
    steps.delete()


def main(release, folder):
    assert release == ROOT
    with Daemon(SMALL_MESSAGES) as daemon, tensoryard.connect(daemon.address) as yard:
        box = yard.container("box")
        use_every_kind(yard, box, folder)
        before = everything(box)
        count_across(box, daemon.restart)
        assert everything(box) == before
        steps = box.variable("steps", 0)
        with multiprocessing.get_context("spawn").Pool(1) as workers:
            workers.map(steps.assign_add, [1, 2])
        assert steps.read() == 3
    with (
        Cluster("aab", SMALL_MESSAGES, "--etcd-lease=2") as cluster,
        tensoryard.connect(cluster.address) as yard,
    ):
        box = yard.container("box")
        use_every_kind(yard, box, folder)
        before = everything(box)
        count_across(box, cluster.primary("a").stop)
        assert everything(box) == before
    # `state` has gained two entries, which this page's example would print.
    training = release / "docs/training.md"
    training.write_text(training.read_text().replace("{'evicted': 1}", "{'evicted': 1, ...}"))
    # A feature of a few common values is now summarized without error.
    quantiles = release / "docs/quantiles.md"
    quantiles.write_text(quantiles.read_text().replace("0.00045", "0      "))
    for page in PAGES:
        (folder / page).mkdir()
        run_page(release / f"docs/{page}.md", folder / page)
    files = [
        Path(each.__file__) for name, each in sys.modules.items() if name.startswith("tensory")
    ]
    assert files
    assert all(file.is_relative_to(release / "client/python") for file in files), files


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
