"""Runs etcd and some daemons on this machine, for `make cluster`, tests and benchmarks."""

from __future__ import annotations

import argparse
import contextlib
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from tools.daemon import BIN, Daemon, clean_environment
from tools.ports import free_port


class Etcd:
    """One member of etcd. `peers` has the address for the others of each, by name."""

    def __init__(
        self,
        folder: Path,
        *flags: str,
        address: str | None = None,
        name: str = "etcd",
        peers: dict[str, str] | None = None,
        scheme: str = "http",
        launcher: Sequence[str] = (),
    ) -> None:
        self.address = address or f"127.0.0.1:{free_port()}"
        peers = peers or {name: f"127.0.0.1:{free_port()}"}
        folder.mkdir(parents=True, exist_ok=True)
        self.data_dir = folder / name
        self._log = folder / f"{name}.log"
        self._command = [
            *launcher,
            "etcd",
            f"--name={name}",
            f"--data-dir={self.data_dir}",
            f"--listen-client-urls={scheme}://{self.address}",
            f"--advertise-client-urls={scheme}://{self.address}",
            f"--listen-peer-urls=http://{peers[name]}",
            f"--initial-advertise-peer-urls=http://{peers[name]}",
            "--initial-cluster=" + ",".join(f"{each}=http://{at}" for each, at in peers.items()),
            "--auto-compaction-retention=1h",
            # Or a member that returns forces an election, which prolongs every lease.
            "--pre-vote",
            *flags,
        ]
        self.start()

    def start(self, *flags: str) -> None:
        with self._log.open("a") as log:
            self.process = subprocess.Popen([*self._command, *flags], stdout=log, stderr=log)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


class Cluster:
    """A context manager. Each letter of `shards` is a daemon, and names its shard.

    Once it is constructed, every shard has a primary, and every standby is in sync.
    """

    def __init__(
        self,
        shards: str,
        *flags: str,
        folder: Path | None = None,
        etcd: Etcd | None = None,
        stderr: int | IO[str] | None = None,
    ) -> None:
        self._stack = contextlib.ExitStack()
        self.folder = folder or Path(
            self._stack.enter_context(tempfile.TemporaryDirectory(prefix="tensoryard-"))
        )
        self.etcd = etcd or Etcd(self.folder)
        self._stack.callback(self.etcd.stop)
        self._flags, self._stderr = flags, stderr
        self.daemons: list[Daemon] = []
        self.client_flags: list[str] = []
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self)
            for shard in shards:
                self.add(shard)
            if shards:
                self.wait_until_whole()
            on_failure.pop_all()

    def add(self, shard: str, *flags: str, **options: Any) -> Daemon:
        """Without a `shard`, the flags must name it and etcd."""
        folder = self.folder / f"{shard}-{len(self.daemons)}"
        daemon = Daemon(
            *(["--etcd", self.etcd.address] if shard and "--etcd" not in self._flags else []),
            *(["--shard", shard] if shard else []),
            *self._flags,
            *flags,
            **{"data_dir": folder, "stderr": self._stderr, **options},
        )
        self.daemons.append(self._stack.enter_context(daemon))
        return daemon

    def running(self) -> list[Daemon]:
        return [daemon for daemon in self.daemons if daemon.process.poll() is None]

    @property
    def address(self) -> str:
        """For clients."""
        return ",".join(daemon.address for daemon in self.daemons)

    def run(
        self, *arguments: str, check: bool = True, through: Sequence[Daemon] = ()
    ) -> subprocess.CompletedProcess[str]:
        """The command line. By default it is given all daemons that run."""
        addresses = ",".join(daemon.address for daemon in through or self.running())
        result = subprocess.run(
            [BIN / "tensoryard", "--address", addresses, *self.client_flags, *arguments],
            capture_output=True,
            text=True,
            cwd=self.folder,
            env=clean_environment(),
        )
        if check and result.returncode != 0:
            raise RuntimeError(result.stderr)
        return result

    def status(self, through: Sequence[Daemon] = ()) -> Any:
        """What `cluster status --json` prints. Empty if no daemon answers."""
        result = self.run("--json", "cluster", "status", check=False, through=through)
        return json.loads(result.stdout or "{}")

    def roles(self, through: Sequence[Daemon] = ()) -> dict[str, dict[str, str]]:
        """By shard and address."""
        info = self.status(through)
        shards = [] if info.get("problem") else info.get("shards", [])
        return {shard["name"]: shard["daemons"] for shard in shards}

    def with_role(self, shard: str, role: str) -> list[Daemon]:
        roles = self.roles().get(shard, {})
        return [daemon for daemon in self.daemons if roles.get(daemon.address) == role]

    def primary(self, shard: str) -> Daemon:
        return self.with_role(shard, "primary")[0]

    def wait_until_whole(self, seconds: float = 60) -> None:
        """Until each daemon that runs is a primary or in sync, and its shard has a primary."""
        give_up = time.monotonic() + seconds
        # Each is asked, since the others learn of a daemon's restart a moment later.
        for daemon in self.running():
            while not self._is_whole(self.roles(through=[daemon])):
                if time.monotonic() > give_up:
                    status = self.run("cluster", "status", check=False, through=[daemon])
                    raise RuntimeError(f"the cluster is not whole:\n{status.stdout}{status.stderr}")
                time.sleep(0.05)

    def _is_whole(self, roles: dict[str, dict[str, str]]) -> bool:
        serving = {
            address
            for shard in roles.values()
            for address, role in shard.items()
            if role in ("primary", "in_sync") and "primary" in shard.values()
        }
        return serving == {daemon.address for daemon in self.running()}

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Runs etcd and a cluster on loopback until Ctrl-C.",
        epilog="Other flags go to the daemons. etcd takes the two ports below --port.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument(
        "--shards",
        type=int,
        default=2,
        choices=range(1, 27),
        metavar="COUNT",
        help="named a, b and so on",
    )
    parser.add_argument(
        "--replicas",
        type=int,
        default=2,
        choices=range(1, 6),
        metavar="COUNT",
        help="daemons in each shard",
    )
    parser.add_argument(
        "--port", type=int, default=7470, help="of the first daemon; each takes two"
    )
    parser.add_argument(
        "--data-dir", type=Path, default=Path("tensoryard-cluster"), help="for all of them"
    )
    options, flags = parser.parse_known_args()
    layout = f"--shards {options.shards} --replicas {options.replicas} --port {options.port}"
    record = options.data_dir / "LAYOUT"
    if record.exists() and record.read_text() != layout:
        parser.error(f"{options.data_dir} is for {record.read_text()}; give another --data-dir")
    options.data_dir.mkdir(parents=True, exist_ok=True)
    record.write_text(layout)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # Just below the daemons', and the same each time, since etcd remembers its own.
    client, peer = (f"127.0.0.1:{options.port - below}" for below in (2, 1))
    etcd = Etcd(options.data_dir, address=client, peers={"etcd": peer})
    with (
        contextlib.suppress(KeyboardInterrupt),
        Cluster("", *flags, folder=options.data_dir.resolve(), etcd=etcd) as cluster,
    ):
        for number in range(options.shards * options.replicas):
            port = options.port + 2 * number
            shard = chr(ord("a") + number // options.replicas)
            cluster.add(shard, f"--http=127.0.0.1:{port + 1}", port=port)
        cluster.wait_until_whole()
        print(cluster.run("cluster", "status").stdout)
        print(f"etcd on {etcd.address}, data in {cluster.folder}")
        print("process ids:", *(f"{each.address}={each.process.pid}" for each in cluster.daemons))
        print(f"status page on http://127.0.0.1:{options.port + 1}")
        print(f"cluster listening on {cluster.address}", flush=True)
        try:
            signal.pause()
        finally:
            for daemon in cluster.running():
                daemon.stop(signal.SIGTERM)


if __name__ == "__main__":
    main()
