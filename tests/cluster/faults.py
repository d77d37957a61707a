"""Kills, pauses, partitions and mistreats a cluster and its etcd under load, while slots move.

`make cluster-test` runs this, in a network namespace of its own.
"""

import argparse
import contextlib
import itertools
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np

import tensoryard
from tests.cluster.mistakes import Mistakes
from tests.cluster.network import Network
from tests.cluster.workload import Workload
from tests.support.direct_client import PATIENCE
from tests.support.disk import Disk
from tests.support.flow import LARGE_QUOTA
from tests.support.polling import wait_until
from tools.cluster import Cluster, Etcd

SHARDS = "aaabbcc"
DEFAULT_LEASE = 5
LONGEST_FAILOVER = 10
BALLAST_ROWS = 100_000  # So that moves and copies take long enough to be hit.


class Trial(contextlib.ExitStack):
    def __init__(self, folder, lease, seed):
        super().__init__()
        self.lease, self.chance = lease, random.Random(seed)
        self.network = self.enter_context(Network())
        self.hosts, self.disks = {}, {}
        hosts = {f"etcd{i}": self.network.add_host() for i in range(3)}
        peers = {name: f"{host.address}:2380" for name, host in hosts.items()}
        self.etcds = []
        for name, host in hosts.items():
            etcd = Etcd(
                folder,
                address=f"{host.address}:2379",
                name=name,
                peers=peers,
                launcher=host.launcher,
            )
            self.callback(etcd.stop)
            self.etcds.append(etcd)
            self.hosts[etcd] = host
        flags = ["--etcd", ",".join(etcd.address for etcd in self.etcds), "--allow-anonymous"]
        flags += ["--memory-limit=1GiB", LARGE_QUOTA, "--log-level=info"] + [
            f"--etcd-lease={lease}"
        ] * (lease != DEFAULT_LEASE)
        self.cluster = self.enter_context(Cluster("", *flags, folder=folder, etcd=self.etcds[0]))
        for number, shard in enumerate(SHARDS):
            host = self.network.add_host()
            log = self.enter_context((folder / f"{shard}-{number}.log").open("a"))
            disk = Disk(folder / f"{shard}-{number}", can_lose_power=False)
            place = {"host": host.address, "port": 7470, "launcher": host.launcher}
            daemon = self.cluster.add(shard, **place, **disk.options(), stderr=log)
            self.hosts[daemon], self.disks[daemon] = host, disk
        self.cluster.wait_until_whole()
        self.mistakes = Mistakes(self, folder)
        self.yard = tensoryard.connect(self.cluster.address, timeout=PATIENCE)

    def wait_until_healthy(self):
        self.cluster.wait_until_whole()
        wait_until(
            lambda: not any(shard["daemon_problems"] for shard in self.cluster.status()["shards"])
        )

    def kill(self, victims, how=signal.SIGKILL):
        for victim in victims:
            victim.process.send_signal(how)
        for victim in victims:
            victim.process.communicate()
            assert victim.process.returncode == (0 if how == signal.SIGTERM else -how)

    @contextlib.contextmanager
    def killed(self, victims, how=signal.SIGKILL):
        """Their folders are copied meanwhile, for later mistakes. etcd's must be of one instant."""
        self.kill(victims, how)
        if victims == self.etcds or victims[0] not in self.etcds:
            for victim in victims:
                self.mistakes.keep_copy(victim)
        yield
        for victim in victims:
            victim.start()

    @contextlib.contextmanager
    def paused(self, victims):
        for victim in victims:
            victim.process.send_signal(signal.SIGSTOP)
        yield
        for victim in victims:
            victim.process.send_signal(signal.SIGCONT)

    def cut(self, victim, others, from_clients=False):
        return self.network.cut(
            self.hosts[victim], [self.hosts[each] for each in others], from_clients
        )

    def faults(self, shard):
        """Each by name, with whether it amounts to the death of the shard's primary."""
        while (info := self.yard.cluster_info()).problem:  # It may have just restarted.
            time.sleep(0.02)
        roles = next(each for each in info.shards if each.name == shard).daemons
        members = [
            each for each, name in zip(self.cluster.daemons, SHARDS, strict=True) if name == shard
        ]
        members.sort(key=lambda daemon: roles.get(daemon.address) != "primary")
        primary, standby = members[0], self.chance.choice(members[1:])
        etcd, daemons, everyone = (
            self.chance.choice(self.etcds),
            self.cluster.daemons,
            list(self.hosts),
        )
        anyone, bad_disk = self.chance.choice(members), self.mistakes.bad_disk
        stale, wiped = self.mistakes.stale_folders, self.mistakes.wiped_folder
        return {
            "kill a primary": (True, lambda: self.killed([primary])),
            "pause a primary": (True, lambda: self.paused([primary])),
            "cut a primary from etcd": (True, lambda: self.cut(primary, self.etcds)),
            "cut a primary from all": (
                True,
                lambda: self.cut(primary, everyone, from_clients=True),
            ),
            "cut a primary from all but clients": (True, lambda: self.cut(primary, everyone)),
            "stop a primary": (True, lambda: self.killed([primary], signal.SIGTERM)),
            "cut a primary from the daemons": (False, lambda: self.cut(primary, daemons)),
            "cut a primary from clients": (False, lambda: self.cut(primary, [], from_clients=True)),
            "kill a standby": (False, lambda: self.killed([standby])),
            "pause a standby": (False, lambda: self.paused([standby])),
            "cut a standby from all": (False, lambda: self.cut(standby, everyone)),
            "kill a whole shard": (False, lambda: self.killed(members)),
            "kill one of etcd": (False, lambda: self.killed([etcd])),
            "pause one of etcd": (False, lambda: self.paused([etcd])),
            "cut one of etcd from the others": (False, lambda: self.cut(etcd, self.etcds)),
            "kill all of etcd": (False, lambda: self.killed(self.etcds)),
            "pause all of etcd": (False, lambda: self.paused(self.etcds)),
            "put back a stale folder": (False, lambda: stale(shard, [anyone], [anyone])),
            "put back a stale folder in a shard that is down": (
                False,
                lambda: stale(shard, members, [anyone]),
            ),
            "put back all folders of a shard": (False, lambda: stale(shard, members, members)),
            "wipe a folder": (False, lambda: wiped(shard, [anyone], anyone)),
            "wipe a folder in a shard that is down": (False, lambda: wiped(shard, members, anyone)),
            "put back an old etcd": (False, lambda: self.mistakes.old_etcd(shard, standby)),
            "fill a primary's disk": (True, lambda: bad_disk(primary, is_full=True)),
            "break a primary's disk": (True, lambda: bad_disk(primary, is_full=False)),
            "fill a standby's disk": (False, lambda: bad_disk(standby, is_full=True)),
        }


def keep_slots_moving(trial, stop, rounds):
    for plan in itertools.cycle([("drain", "c"), ("rebalance", "--include", "c")]):
        while trial.cluster.run("--timeout=10", "cluster", *plan, check=False).returncode != 0:
            time.sleep(0.2)
        rounds.append(plan)
        if stop.is_set():
            return


def await_write(workload, after):
    """Gives the time by which a write to every shard has begun and ended since then."""
    give_up = after + PATIENCE
    while len(later := [at for at in workload.write_times[-1000:] if at > after]) < 2:
        assert time.monotonic() < give_up, "writes have not resumed"
        if workload.failures:
            raise workload.failures[0]
        time.sleep(0.02)
    return later[1]


def inject(trial, workload, names):
    """Gives how often each fault came, how many met a move, and the failovers' durations."""
    counts, during_moves, failovers = Counter(), 0, []
    is_whole = True
    for number, name in enumerate(names, 1):
        # On a shard's only copy, these would lose data or refuse writes in any system.
        if name.startswith(("put back", "wipe", "fill", "break")):
            trial.wait_until_healthy()
        is_death, fault = trial.faults(trial.chance.choice(SHARDS))[name]
        give_up = time.monotonic() + 2
        while (
            not (is_moving := "moving" in trial.yard.cluster_info().activity)
            and time.monotonic() < give_up
        ):
            time.sleep(0.01)
        start, note = time.monotonic(), ""
        with fault():
            if is_death and is_whole and trial.chance.random() < 0.8:
                failovers.append(await_write(workload, time.monotonic()) - start)
                note = f", writes resumed after {failovers[-1]:.1f} s"
            else:
                time.sleep(trial.chance.uniform(0, 1.5 * trial.lease))
        counts[name] += 1
        during_moves += is_moving
        print(f"{number}: {name}{' during a move' * is_moving}{note}", flush=True)
        # At times the next comes before the cluster has got over this one.
        if is_whole := trial.chance.random() < 0.75:
            trial.cluster.wait_until_whole()
            await_write(workload, time.monotonic())
            trial.cluster.wait_until_whole()  # A lease may have run out as the fault ended.
    return counts, during_moves, failovers


def run(folder, count, lease, seed, only):
    with Trial(folder, lease, seed) as trial:
        box = trial.yard.container("ballast")
        ballast = box.table(
            "rows", key_dtype="int64", value_dtype="float32", value_shape=32, sharded=True
        )
        ballast.insert(
            np.arange(BALLAST_ROWS),
            np.random.default_rng(seed).random((BALLAST_ROWS, 32), np.float32),
        )
        digest = trial.cluster.run("digest", "ballast").stdout
        for victims in (trial.etcds, trial.cluster.daemons):  # For the first copies.
            with trial.killed(victims):
                pass
            trial.cluster.wait_until_whole()
        forwarders = [daemon.address for daemon in trial.cluster.daemons]
        workload = Workload(trial.cluster.address, forwarders, seed)
        stop, rounds = threading.Event(), []
        mover = threading.Thread(target=keep_slots_moving, args=(trial, stop, rounds), daemon=True)
        mover.start()

        kinds = only or list(trial.faults("a"))
        shuffled = (trial.chance.sample(kinds, len(kinds)) for _ in itertools.count())
        names = itertools.islice(itertools.chain.from_iterable(shuffled), count)
        counts, during_moves, failovers = inject(trial, workload, names)

        stop.set()
        trial.cluster.wait_until_whole()
        mover.join(PATIENCE)
        assert not mover.is_alive(), trial.yard.cluster_info()
        print(workload.finish())
        assert trial.cluster.run("digest", "ballast").stdout == digest
        assert len(trial.cluster.running()) == len(SHARDS), "a daemon has died by itself"
    print(f"{counts.total()} faults of {len(counts)} kinds, {during_moves} of them during a move")
    print(f"{len(rounds)} drains and rebalances; no call failed")
    if failovers:
        print(
            f"{len(failovers)} failovers: writes resumed after {np.median(failovers):.1f} s in the "
            f"median, and {max(failovers):.1f} s at most"
        )
        assert max(failovers) < LONGEST_FAILOVER


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=104)
    parser.add_argument("--lease", type=int, default=DEFAULT_LEASE)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--only", action="append", metavar="FAULT", help="such as 'kill a primary'")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the data and the logs")
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    with tempfile.TemporaryDirectory(prefix="tensoryard-") as scratch:
        run(
            options.keep or Path(scratch), options.faults, options.lease, options.seed, options.only
        )


if __name__ == "__main__":
    main()
