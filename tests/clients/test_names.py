"""Daemons that are known by a name, whose address changes.

Each test has only loopback, and an /etc/hosts of its own. Its name server is on that loopback.
"""

import os
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensoryard
from tests.support.apart import apart
from tests.support.direct_client import connect_to_one
from tests.support.polling import wait_until
from tools.cluster import Cluster
from tools.daemon import BIN, Daemon

NAME = "yard.test"
ADDRESS = f"{NAME}:7470"
isolated = apart(launcher=["unshare", "--map-root-user", "--net", "--mount"])


class Names:
    """Takes over the look-up of names. Its name server knows none, or if `is_silent` never says."""

    def __init__(self, folder):
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        files = {
            "hosts": f"127.0.0.2 {NAME}",
            "resolv.conf": "nameserver 127.0.0.1",
            "nsswitch.conf": "hosts: files dns",
        }
        for name, text in files.items():
            (folder / name).write_text(text + "\n")
            subprocess.run(["mount", "--bind", folder / name, f"/etc/{name}"], check=True)
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            os.environ.pop(name, None)
        self._hosts = folder / "hosts"
        self.is_silent = False
        self._server = socket.socket(type=socket.SOCK_DGRAM)
        self._server.bind(("127.0.0.1", 53))
        threading.Thread(target=self._serve, daemon=True).start()

    def point(self, host):
        """Points NAME to an address, or with None removes it."""
        self._hosts.write_text(f"{host} {NAME}\n" if host else "")

    def _serve(self):
        no_such_name = b"\x81\x83"  # The flags of that answer.
        while True:
            query, asker = self._server.recvfrom(512)
            if not self.is_silent:
                self._server.sendto(query[:2] + no_such_name + query[4:], asker)


def move(daemon, host):
    daemon.address = f"{host}:7470"
    daemon.start()


def wait_across(folder, outage):
    """Has each client wait for a tuple while the daemon moves. `outage` gets `point`."""
    point = Names(folder).point
    pool = ThreadPoolExecutor()
    with Daemon(host="127.0.0.2", port=7470) as daemon:
        staged = tensoryard.connect(ADDRESS).container().staging_map("m", ["int64"])
        take = [BIN / "tensoryard", "--address", ADDRESS, "exec", "StagingMapTake", "map=m"]
        takers = {
            "python": pool.submit(staged.pop),
            "c++": pool.submit(subprocess.check_call, take),
        }
        wait_until(lambda: staged.stats().waiting == 2)
        daemon.stop()
        seconds = outage(point)
        move(daemon, "127.0.0.3")
        moved = tensoryard.connect(daemon.address).container().staging_map("m")
        for key in range(2):
            moved.put(key, [0])
        point("127.0.0.3")
        give_up = time.monotonic() + seconds
        wait_until(lambda: time.monotonic() > give_up or all(t.done() for t in takers.values()))
        late = [name for name, taker in takers.items() if not taker.done()]
        assert not late, f"{late} did not find the daemon within {seconds} s"
        assert [taker.exception() for taker in takers.values()] == [None, None]


@isolated
def test_clients_find_a_daemon_at_its_new_address(tmp_path):
    def outage(point):
        time.sleep(1.5)  # The clients look the name up again, and get the old address.
        return 5

    wait_across(tmp_path, outage)


@pytest.mark.slow
@isolated
def test_clients_keep_looking_up_a_name_that_does_not_resolve(tmp_path):
    def outage(point):
        point(None)
        time.sleep(19.5)  # gRPC's own back-off would by now be 10 s.
        return 4

    wait_across(tmp_path, outage)


@isolated
def test_clients_give_up_on_an_old_address_that_is_silent(tmp_path):
    silent = []

    def outage(point):
        silent.append(socket.create_server(("127.0.0.2", 7470)))  # It never answers.
        time.sleep(1)
        return 10

    wait_across(tmp_path, outage)


@isolated
def test_a_daemon_finds_another_at_its_new_address(tmp_path):
    point = Names(tmp_path).point
    with Cluster("", "--etcd-lease=2") as cluster:
        first = cluster.add("a")
        second = cluster.add("b", f"--peer-address={ADDRESS}", host="127.0.0.2", port=7470)
        box = connect_to_one(first.address, 15).container()
        wait_until(lambda: all("primary" in each.values() for each in cluster.roles().values()))
        time.sleep(1)
        cluster.run("cluster", "rebalance")
        table = box.table("t", key_dtype="int64", value_dtype="int64", sharded=True)
        table.insert(range(100), range(100))
        second.stop(signal.SIGKILL)
        with ThreadPoolExecutor() as pool:
            found = pool.submit(table.find, range(100))
            time.sleep(1.5)
            assert not found.done()
            point("127.0.0.3")
            move(second, "127.0.0.3")
            assert found.result().tolist() == list(range(100))


@isolated
def test_a_silent_name_server_holds_no_call_beyond_its_timeout(tmp_path):
    names = Names(tmp_path)
    with Daemon(host="127.0.0.2", port=7470) as daemon:
        steps = tensoryard.connect(ADDRESS).container().variable("steps", 0)
        names.point(None)
        names.is_silent = True
        daemon.stop()
        for call in (
            lambda: steps.read(timeout=0.3),
            lambda: tensoryard.connect(ADDRESS, connect_timeout=0.3),
        ):
            start = time.monotonic()
            with pytest.raises((tensoryard.UnavailableError, tensoryard.DeadlineExceededError)):
                call()
            assert time.monotonic() - start < 2
