"""Other hosts, other tasks, and the examples."""

import contextlib
import os
import re
import subprocess
import sys

import pytest

from tests.parameter_server.programs import run_program
from tests.support.credentials import write_tokens
from tools.daemon import BIN, ROOT, Daemon, clean_environment

HERE, THERE = "10.77.0.1", "10.77.0.2"


@contextlib.contextmanager
def other_host():
    """A network namespace that is wired to this one alone. Gives the prefix that runs in it."""
    command = ["unshare", "--net", "sh", "-c", "echo; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        enter = ["nsenter", "--net", f"--target={holder.pid}"]
        for prefix, line in (
            ([], f"link add here type veth peer name there netns {holder.pid}"),
            ([], f"address add {HERE}/24 dev here"),
            ([], "link set here up"),
            (enter, f"address add {THERE}/24 dev there"),
            (enter, "link set there up"),
            (enter, "link set lo up"),
        ):
            subprocess.run([*prefix, "/bin/ip", *line.split()], check=True)
        yield enter
        subprocess.run(["/bin/ip", "link", "delete", "here"], check=True)


def test_a_client_on_another_host_is_dialled_and_a_third_host_only_if_listed():
    script = """
    tasks = sys.argv[1].split()
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"ps": tasks}))
    v = []
    for task in range(3):
        with tf.device(f"/job:ps/task:{task}"):
            v.append(tf.Variable(float(task)))
    print(tf.function(lambda x: v[0].assign_add(x) + 0)(tf.constant(5.0)).numpy())
    print(tf.function(lambda: v[1].assign_add(v[0]) + 0)().numpy())
    with tf.device("/job:ps/task:1"):
        print(tf.identity(v[0].read_value()).numpy())
    try:
        tf.function(lambda: v[2].assign_add(v[0]))()
    except tf.errors.PermissionDeniedError as error:
        print("--allow-dial" in error.message)
    """
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context(other_host())
        daemons = [
            stack.enter_context(Daemon("--allow-anonymous", *flags, host=HERE))
            for flags in ([], [f"--allow-dial={HERE}:*"], [])
        ]
        tasks = " ".join(daemon.address for daemon in daemons)
        assert run_program(script, tasks, *enter).split() == ["5.0", "6.0", "5.0", "True"]


def test_with_tokens_it_has_its_own_address_and_rights(tmp_path):
    script = """
    connect()
    with tf.device(PS):
        print(tf.Variable(3).numpy())
        try:
            handle = tf.raw_ops.VarHandleOp(
                dtype=tf.int32, shape=[], container="ads", shared_name="v"
            )
            tf.raw_ops.VarIsInitializedOp(resource=handle).numpy()
        except tf.errors.OpError as error:
            print("ads" in error.message)
    """
    flags = "--tensorflow-listen=127.0.0.1:0", "--tensorflow-rights=write:default"
    with Daemon(write_tokens(tmp_path / "tokens", root="admin:*"), *flags) as daemon:
        assert run_program(script, daemon.announced("TensorFlow")).split() == ["3", "True"]


def run_example(name, *arguments):
    environment = clean_environment() | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.check_output(command, env=environment, text=True, timeout=200)


def test_two_workers_reach_the_loss_that_they_reach_with_tensorflows_ps(daemon):
    ours, theirs = (
        [float(loss) for loss in re.findall(r"\d+\.\d+", run_example("train_with_workers.py", ps))]
        for ps in (daemon.address, "tensorflow")
    )
    print(ours, theirs)
    assert ours[0] == theirs[0] > 3
    # The workers' steps interleave differently in each run.
    assert ours[1] == pytest.approx(theirs[1], rel=0.1)
    assert ours[1] < 0.012  # The ratings' noise alone gives 0.01.


def test_the_docs_examples_give_what_they_show(tmp_path):
    script = f"""
    from pathlib import Path
    from tests.support.doc_examples import TENSORFLOW_PAGE, run_page
    run_page(TENSORFLOW_PAGE, Path({str(tmp_path)!r}))
    """
    run_program(script, "")
