"""Both clients behind a real nginx, with the configuration that docs/deploy.md shows."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensoryard
from tests.support.credentials import token_of, write_tokens
from tests.support.daemons import freeze
from tests.support.polling import succeeds, wait_until
from tests.support.resource_contents import everything
from tools.daemon import BIN, ROOT, Daemon, clean_environment
from tools.ports import free_port


@contextlib.contextmanager
def nginx(folder, daemon, timeouts=()):
    """Yields its address and process. `timeouts` names the settings to cut to 300 ms."""
    [server] = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)
    port = free_port()
    changes = {"listen 8470": f"listen 127.0.0.1:{port}", "127.0.0.1:7470": daemon.address}
    for old, new in (changes | {f"{name} 24d": f"{name} 300ms" for name in timeouts}).items():
        assert old in server
        server = server.replace(old, new)
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    (folder / "nginx.conf").write_text(f"""
        daemon off;
        pid nginx.pid;
        events {{}}
        http {{
            access_log off;
            {"".join(f"{kind}_temp_path {kind};" for kind in kinds)}
            {server}
        }}""")
    command = ["/usr/sbin/nginx", "-p", folder, "-c", "nginx.conf", "-e", "error.log"]
    with subprocess.Popen(command) as process:
        try:
            wait_until(
                lambda: succeeds(lambda: socket.create_connection(("127.0.0.1", port)).close())
            )
            yield f"127.0.0.1:{port}", process
        finally:
            process.terminate()


@pytest.fixture
def daemon():
    with Daemon() as running:
        yield running


@pytest.fixture
def pool(daemon):
    threads = ThreadPoolExecutor(200)
    yield threads
    threads.shutdown(wait=False)


def cli(address, *arguments):
    command = [BIN / "tensoryard", "--address", address, "--timeout=30", "--json", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    assert result.returncode == 0, result.stderr
    return result.stdout


def pop(client, address):
    """Waits for a tuple of default/m, and gives its key."""
    if client == "c++":
        output = json.loads(cli(address, "exec", "StagingMapTake", "map=m", "lease=0"))
        return output["keys"]["data"][0]
    with tensoryard.connect(prefix(client) + address) as yard:
        yard.batch().run()  # nginx resets a stream that has replied, and answers others with 502.
        return yard.container().staging_map("m").pop(timeout=30).key


def prefix(client):
    """With this before its address, the Python client leaves all to grpcio, as it does for TLS."""
    return "ipv4:" if client == "grpcio" else ""


CLIENTS = ["python", "grpcio", "c++"]


def test_large_messages_transfers_tokens_and_many_waits_pass(tmp_path, pool):
    with (
        Daemon(write_tokens(tmp_path / "tokens", me="admin:*")) as daemon,
        nginx(tmp_path, daemon) as (address, _),
        tensoryard.connect(address, token=token_of("me"), timeout=20) as yard,
    ):
        box, numbers = yard.container(), np.random.default_rng(1).random(1 << 20)
        assert np.array_equal(box.variable("v", numbers).read(), numbers)
        box.backup(tmp_path / "backup")
        cli(
            address, f"--token={token_of('me')}", "--container=copy", "restore", tmp_path / "backup"
        )
        assert everything(yard.container("copy")) == everything(box)
        staged = box.staging_map("m", ["int64"])
        takers = [pool.submit(staged.pop, timeout=20) for _ in range(200)]
        wait_until(lambda: staged.stats().waiting == 200)
        staged.close()
        assert {type(taker.exception()) for taker in takers} == {tensoryard.OutOfRangeError}


@pytest.mark.parametrize("client", CLIENTS)
def test_writes_apply_once_across_kills_and_reloads(daemon, pool, tmp_path, client):
    with nginx(tmp_path, daemon) as (address, proxy), tensoryard.connect(daemon.address) as direct:
        steps = direct.container().variable("steps", 0)
        yard = tensoryard.connect(prefix(client) + address, timeout=30)
        proxied, is_over = yard.container().variable("steps"), False

        def write():
            count = 0
            while not is_over:
                if client == "c++":
                    cli(address, "exec", "AssignAddVariableOp", "resource=steps", "value=1")
                else:
                    proxied.assign_add(1)
                count += 1
            return count

        def await_progress():
            goal = steps.read() + 10
            wait_until(lambda: steps.read() > goal or any(each.done() for each in writers))

        writers = [pool.submit(write) for _ in range(4)]
        try:
            for _ in range(3):
                await_progress()
                daemon.restart()
                await_progress()
                proxy.send_signal(signal.SIGHUP)  # It sends GOAWAY.
            await_progress()
        finally:
            is_over = True
        assert sum(writer.result() for writer in writers) == steps.read()


@pytest.mark.parametrize("client", CLIENTS)
def test_a_wait_goes_on_across_kills(daemon, pool, tmp_path, client):
    staged = tensoryard.connect(daemon.address).container().staging_map("m", ["int64"])
    with nginx(tmp_path, daemon) as (address, _):
        taker = pool.submit(pop, client, address)
        for _ in range(3):
            wait_until(lambda: staged.stats().waiting == 1 or taker.done())
            daemon.stop()
            time.sleep(0.1)  # nginx answers 502 meanwhile.
            daemon.start()
        staged.put(7, [0])
        assert taker.result() == 7
        assert len(staged) == 0


def test_the_cpp_client_goes_on_after_a_kill_on_a_stream_that_has_replied(daemon, pool, tmp_path):
    box = tensoryard.connect(daemon.address).container()
    dataset = box.dataset("d", tensoryard.data.range(5))
    holder = iter(dataset.read("job"))
    assert next(holder) == 0
    with nginx(tmp_path, daemon) as (address, _):
        reader = pool.submit(cli, "ipv4:" + address, "read", "d", "--job=job")
        # It reads the others, and then waits for the element that is held here.
        wait_until(lambda: dataset.jobs()["job"].acknowledged == 4 or reader.done())
        daemon.restart()
        assert list(holder) == []
        assert reader.result().split() == ["1", "2", "3", "4"]


@pytest.mark.parametrize("setting", ["grpc_read_timeout", "client_body_timeout"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_wait_outlasts_nginxs_timeouts(daemon, pool, tmp_path, client, setting):
    staged = tensoryard.connect(daemon.address).container().staging_map("m", ["int64"])
    with nginx(tmp_path, daemon, [setting]) as (address, _):
        taker = pool.submit(pop, client, address)
        time.sleep(1.2)
        staged.put(7, [0])
        assert taker.result() == 7
        assert len(staged) == 0


def test_a_write_that_meets_a_504_applies_once(daemon, pool, tmp_path):
    with (
        nginx(tmp_path, daemon, ["grpc_read_timeout", "client_body_timeout"]) as (address, _),
        tensoryard.connect(address) as yard,
    ):
        steps = yard.container().variable("steps", 0)
        freeze(daemon.process)
        calls = [
            pool.submit(steps.assign_add, 1),
            pool.submit(yard.containers),
            pool.submit(cli, address, "exec", "AssignAddVariableOp", "resource=steps", "value=1"),
        ]
        time.sleep(1)
        daemon.process.send_signal(signal.SIGCONT)
        assert [call.exception() for call in calls] == [None] * 3
        assert steps.read() == 2
        assert "upstream timed out" in (tmp_path / "error.log").read_text()
