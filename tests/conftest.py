import contextlib
import subprocess

import pytest

import tensoryard
from tests.support.daemons import MESSAGE_LIMIT
from tools.daemon import BIN, Daemon, clean_environment

# So that a failed `assert` in these helpers shows its values, as one in a test does.
pytest.register_assert_rewrite(
    "tests.conformance.cases",
    "tests.parameter_server.comparison",
    "tests.support.public_names",
    "tests.support.doc_examples",
)


def pytest_addoption(parser):
    parser.addoption("--tcp", action="store_true", help="start daemons without shared memory")


def pytest_configure(config):
    if config.getoption("--tcp"):
        Daemon.common_variables["TENSORYARD_SHARED_MEMORY"] = "off"


@pytest.fixture(scope="session")
def daemon():
    """Its small message limit makes modest data take many pages."""
    with Daemon(f"--max-message-size={MESSAGE_LIMIT}", "--memory-limit=1GiB") as running:
        yield running
        assert running.process.poll() is None, "the daemon died during the tests"


@pytest.fixture
def yard(daemon):
    """A client of a daemon that holds nothing."""
    with tensoryard.connect(daemon.address) as client:
        yield client
        for container in client.containers():
            client.container(container.name).reset()


@pytest.fixture
def box(yard):
    return yard.container("box")


@pytest.fixture
def cli(yard, tmp_path):
    """Runs the command line in a scratch folder, and checks its exit code."""

    def run(*arguments, code=0, **options):
        result = subprocess.run(
            [BIN / "tensoryard", "--address", yard.address, *arguments],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=clean_environment(),
            **options,
        )
        assert code in (result.returncode, None), result.stderr
        return result

    return run


@pytest.fixture(params=["in memory", "tiered"])
def each_store(request, monkeypatch):
    """Runs a test twice. The second time, the tables that it makes keep hardly a row in memory."""
    if request.param == "in memory":
        return
    if request.node.get_closest_marker("only_in_memory"):
        pytest.skip("it is about the memory or the settings of a table that is not tiered")
    open_table = tensoryard.Container.table

    def open_tiered(self, name, **settings):
        if "key_dtype" in settings and "value_dtype" in settings:
            with contextlib.suppress(tensoryard.Error):  # The plain call gives any error.
                return open_table(self, name, **{"memory_bytes": 2048} | settings)
        return open_table(self, name, **settings)

    monkeypatch.setattr(tensoryard.Container, "table", open_tiered)
