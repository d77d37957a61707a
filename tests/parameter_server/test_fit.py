"""A whole job by `fit`, with TensorFlow's own parameter server as the reference."""

import contextlib
import json
import subprocess
import sys

import numpy as np

from tools.daemon import ROOT
from tools.ports import free_port

TASK = "import tensorflow as tf; tf.distribute.Server({!r}, {!r}, 0).join()"


def fit(folder, ps, fatal_epoch=-1):
    """Gives the lines that the chief prints. With no `ps`, it only loads the weights."""
    (folder / "words").write_text("".join(f"word {number}\n" for number in range(50)))
    cluster = {job: [f"127.0.0.1:{free_port()}"] for job in ("chief", "worker", "ps")} if ps else {}
    jobs = ["worker", "ps"] if ps == "tensorflow" else ["worker"] if ps else []
    if ps and ps != "tensorflow":
        cluster["ps"] = [ps]
    with contextlib.ExitStack() as stack:
        for job in jobs:
            task = subprocess.Popen([sys.executable, "-c", TASK.format(cluster, job)])
            stack.callback(stack.enter_context(task).kill)
        arguments = folder, json.dumps(cluster), str(fatal_epoch)
        command = [sys.executable, "-m", "tests.parameter_server.fit", *arguments]
        chief = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, timeout=200)
    assert chief.returncode == (0 if fatal_epoch < 0 else -9)
    return chief.stdout.splitlines()


def test_a_killed_job_resumes_and_its_checkpoint_loads_in_plain_tensorflow(
    daemon, tmp_path_factory
):
    ours, theirs = map(tmp_path_factory.mktemp, ("ours", "theirs"))
    assert fit(ours, daemon.address, fatal_epoch=2) == ["epoch 0", "epoch 1", "epoch 2"]
    *epochs, resumed = fit(ours, daemon.address)
    assert epochs == ["epoch 2", "epoch 3"]
    predictions = json.loads(resumed)
    np.testing.assert_allclose(predictions, json.loads(fit(ours, None)[-1]), atol=1e-6)
    fit(theirs, "tensorflow", fatal_epoch=2)
    np.testing.assert_allclose(predictions, json.loads(fit(theirs, "tensorflow")[-1]), atol=1e-4)
    np.testing.assert_allclose(predictions[:50], np.linspace(-1, 1, 60)[:50], atol=0.3)
