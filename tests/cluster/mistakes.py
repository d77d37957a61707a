"""Operators' mistakes and bad disks, as faults for faults.py.

Each is a context manager. As it ends, the operator does what `cluster status` advises, and no more.
So the cluster must by then have served the right data, or have refused and said what to do.
"""

import contextlib
import errno
import re
import shutil
import signal
import time

from tests.cluster.operators import advice, daemon_at, put_back, raise_revision, write_to_etcd


class Mistakes:
    def __init__(self, trial, folder):
        self.trial, self.cluster, self._folder = trial, trial.cluster, folder / "copies"
        self._ended_terms = set()  # (shard, term) of the primaries that were killed here.

    def keep_copy(self, victim):
        """Of the folder of a daemon, or of a member of etcd, that is not running."""
        put_back(victim.data_dir, self._copy_of(victim))

    def _copy_of(self, victim, age="old"):
        return self._folder / age / victim.address

    def _kill(self, shard, daemons):
        """A killed primary stays listed until its lease ends, so its term is noted as ended."""
        (before,) = (each for each in self.cluster.status()["shards"] if each["name"] == shard)
        if any(before["daemons"].get(daemon.address) == "primary" for daemon in daemons):
            self._ended_terms.add((shard, before["term"]))
        self.trial.kill(daemons)

    def _start(self, daemons):
        for daemon in self.trial.chance.sample(daemons, len(daemons)):
            daemon.start()
            time.sleep(self.trial.chance.uniform(0, 0.5))

    def _await_primary_or(self, shard, pattern):
        """Gives the match if the shard's problem comes to fit `pattern` before it has a primary."""
        give_up = time.monotonic() + 60
        while True:
            status = self.cluster.status()
            for each in (
                []
                if status.get("problem") or status.get("etcd_problem")
                else status.get("shards", [])
            ):
                has_primary = "primary" in each["daemons"].values()
                if (
                    each["name"] == shard
                    and has_primary
                    and (shard, each["term"]) not in self._ended_terms
                ):
                    return None
                if each["name"] == shard and (found := re.search(pattern, each["problem"])):
                    return found
            assert time.monotonic() < give_up, status
            time.sleep(0.1)

    def _promote_if_advised(self, shard):
        if self._await_primary_or(shard, "cluster promote"):
            time.sleep(1)  # Until each daemon has said what it holds.
            # A daemon that was only slow to rejoin may have become the primary meanwhile.
            if found := self._await_primary_or(shard, r"`cluster promote (\S+)`"):
                self.cluster.run("cluster", "promote", found[1])

    @contextlib.contextmanager
    def stale_folders(self, shard, stopped, stale):
        self._kill(shard, stopped)
        for daemon in stale:
            put_back(daemon.data_dir, self._copy_of(daemon, "latest"))
            put_back(self._copy_of(daemon), daemon.data_dir)
        self._start(stopped)
        yield
        if self._await_primary_or(shard, "is an older copy|is down"):
            self.trial.kill(stale, signal.SIGTERM)
            for daemon in stale:
                put_back(self._copy_of(daemon, "latest"), daemon.data_dir)
            self._start(stale)

    @contextlib.contextmanager
    def wiped_folder(self, shard, stopped, wiped):
        self._kill(shard, stopped)
        shutil.rmtree(wiped.data_dir)
        self._start(stopped)
        yield
        self._promote_if_advised(shard)
        self._copy_anew(wiped)

    @contextlib.contextmanager
    def old_etcd(self, shard, standby):
        """It also raises the revision past the latest, and has a daemon with a new folder join."""
        etcds = self.trial.etcds
        revision = max(map(write_to_etcd, etcds))
        self.trial.kill([*etcds, standby])
        shutil.rmtree(standby.data_dir)
        for etcd in etcds:
            put_back(self._copy_of(etcd), etcd.data_dir)
            etcd.start()
        standby.start()
        raise_revision(etcds[0], past=revision)
        yield
        advice(self.cluster, "with --restore-etcd")
        time.sleep(3)  # Until each daemon has said which state it has.
        address, number = advice(self.cluster, r"at (\S+) with --restore-etcd (\d+)").groups()
        daemon_at(self.cluster, address).restart(f"--restore-etcd={number}")
        self._promote_if_advised(shard)
        self._copy_anew(standby)

    @contextlib.contextmanager
    def bad_disk(self, daemon, is_full):
        disk = self.trial.disks[daemon]
        disk.leave_free(1 << 20) if is_full else disk.fail("write", errno.EIO)
        yield
        disk.heal()

    def _copy_anew(self, daemon):
        """The old copy of a wiped folder is another member's, so it needs a new one."""
        self.cluster.wait_until_whole()
        with self.trial.killed([daemon]):
            pass
