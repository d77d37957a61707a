"""Hosts in network namespaces, joined by this process's own, which routes between them.

It needs to be root of a namespace that has nothing else, as under tools.loopback_only.
"""

import contextlib
import os
import subprocess
from pathlib import Path

from tests.support.polling import wait_until
from tools import loopback_only


def ip(*commands, launcher=()):
    subprocess.run(
        [*launcher, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True
    )


class Host:
    def __init__(self, number):
        self.address, self.router = f"10.77.{number}.2", f"10.77.{number}.1"
        # It holds the namespace for as long as its input is open.
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        pid = self._holder.pid
        wait_until(lambda: os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        self.launcher = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        ip(
            f"link add host{number} type veth peer name wire netns {pid}",
            f"address add {self.router}/24 dev host{number}",
            f"link set host{number} up",
        )
        ip(
            "link set lo up",
            f"address add {self.address}/24 dev wire",
            "link set wire up",
            f"route add default via {self.router}",
            launcher=self.launcher,
        )

    def close(self):
        self._holder.communicate()


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        assert loopback_only.is_inside(), "this would change the machine's own network"
        os.environ["PATH"] += ":/usr/sbin:/sbin"
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        self.hosts = []

    def add_host(self):
        self.hosts.append(Host(len(self.hosts) + 1))
        self.callback(self.hosts[-1].close)
        return self.hosts[-1]

    @contextlib.contextmanager
    def cut(self, host, others, from_clients=False):
        """Drops the packets between `host` and `others` without a word."""
        pairs = [(host.address, other.address) for other in others if other is not host]
        rules = [f"from {a} to {b} blackhole" for pair in pairs for a, b in (pair, pair[::-1])]
        # Clients' requests still arrive, but the answers are lost.
        own_rules = [f"to {host.router} blackhole"] * from_clients
        ip(*(f"rule add {rule}" for rule in rules))
        ip(*(f"rule add {rule}" for rule in own_rules), launcher=host.launcher)
        try:
            yield
        finally:
            ip(*(f"rule del {rule}" for rule in rules))
            ip(*(f"rule del {rule}" for rule in own_rules), launcher=host.launcher)
