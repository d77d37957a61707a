import subprocess
import sys

import pytest

from tests.conformance.cases import CASE_FILES, FOLDER
from tests.parameter_server.comparison import check
from tests.parameter_server.programs import PS, run_program
from tests.parameter_server.uses import USES


@pytest.mark.parametrize("name", USES)
def test_it_gives_what_it_gives_locally_and_leaves_no_name(tf, yard, name):
    check(tf, name)
    assert yard.resources() == []


def test_the_state_is_on_the_daemon(tf):
    with tf.device(PS):
        assert tf.Variable(1).device == tf.random.normal([]).device == PS


@pytest.mark.parametrize(
    ("streams", "is_async"), [("false", False), ("true", True), ("false", True)]
)
def test_so_do_the_other_modes(daemon, streams, is_async):
    script = f"""
    from tests.parameter_server.comparison import check
    connect()
    tf.config.experimental.set_synchronous_execution({not is_async})
    for name in ("mutable_tables", "reads_and_assignments", "functions", "staging_maps"):
        check(tf, name)
    """
    run_program(script, daemon.address, TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE=streams)


def test_the_conformance_cases_pass_through_tensorflows_client(yard):
    flags = ["--backend", "tensorflow-remote", "--address", yard.address]
    result = subprocess.run(
        [sys.executable, FOLDER / "replay.py", *flags, *CASE_FILES], capture_output=True, text=True
    )
    cases = [line for path in CASE_FILES for line in path.read_text().splitlines()]
    count = sum('"not_remote"' not in case for case in cases)
    assert result.stdout.splitlines()[1:] == [f"{count} passed, 0 failed"], result.stderr
