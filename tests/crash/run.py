"""Kills the daemon and cuts its power under concurrent writers, and checks what comes back."""

import collections
import math
import random
import signal
import time

import tensoryard
from tests.crash.writer import Resources, Writer
from tests.support.disk import Disk
from tests.support.flow import LARGE_QUOTA, Flow, running

LEVELS = ("journal", "sync")
FLAGS = ("--checkpoint-threshold=1MiB", "--log-level=debug", LARGE_QUOTA)
FLOWS = ("flow-small", "flow-large")


class CrashTest:
    def __init__(self, folder, seed, allowed_loss):
        """`allowed_loss` is the seconds that a power cut may take from a `journal` container."""
        self.counts = collections.Counter()
        self.worst_loss = 0.0
        self._allowed_loss = allowed_loss
        self._random = random.Random(seed)
        self._disk = Disk(folder)
        self._log = folder / "log"
        self._writers = [Writer(LEVELS[slot % 2], slot, seed) for slot in range(4)]
        self._start_seconds = 0.1

    def run(self, kills, report=lambda: None):
        with self._log.open("a") as self._stderr, self._daemon() as daemon:
            with tensoryard.connect(daemon.address) as yard:
                for level in LEVELS:
                    yard.container(level).set_durability(level)
                for writer in self._writers:
                    Resources(yard, writer.container, writer.slot, create=True)
                for name in FLOWS:
                    yard.container(name).set_durability("sync")
                yard.checkpoint()
            patient = tensoryard.connect(daemon.address, timeout=300)
            flows = [Flow(patient, name) for name in FLOWS]
            for writer in self._writers:
                writer.start(daemon.address)
            try:
                with running(flows, self._random.random()) as check_flows:
                    while self.counts["kills under writers"] < kills:
                        self._round(daemon)
                        check_flows()
                        report()
            except BaseException as error:
                for writer in self._writers:
                    writer.stop(abandon=True)
                error.add_note(f"The daemon's log ends:\n{self._log.read_text()[-2000:]}")
                raise
            for writer in self._writers:
                writer.stop()
            assert daemon.stop(signal.SIGTERM) == 0
            assert not self._check(power_cut_at=None)
        for flow in flows:
            self.counts.update(flow.counts)
        self.counts["writes"] = sum(writer.writes for writer in self._writers)

    def _daemon(self, **options):
        self._stderr.truncate(0)
        return self._disk.daemon(*FLAGS, stderr=self._stderr, **options)

    def _round(self, daemon):
        time.sleep(self._random.uniform(0, 1.5 if self._random.random() < 0.1 else 0.3))
        if self._random.random() < 0.3:
            self._await(self._is_in_checkpoint)
            time.sleep(self._random.uniform(0, 0.02))
        assert daemon.process.poll() is None, "the daemon died by itself"
        daemon.process.kill()
        killed_at = time.monotonic()
        daemon.stop()
        self.counts["kills under writers"] += 1
        self.counts["kills during a checkpoint"] += self._is_in_checkpoint()
        lost_power = self._maybe_cut_power()
        while self._random.random() < 0.35:
            with self._daemon(wait=False):
                self._await(lambda: "recovering" in self._log.read_text())
                time.sleep(self._random.uniform(0, self._start_seconds))
            self.counts["further kills during recovery"] += "recovered" not in self._log.read_text()
            lost_power |= self._maybe_cut_power()

        set_back = self._check(killed_at if lost_power else None)
        self._stderr.truncate(0)
        daemon.start()
        for writer in set_back:
            writer.start(daemon.address)
        writes = [(writer, writer.writes) for writer in self._writers]
        self._await(lambda: all(w.writes > count or w.failure for w, count in writes))

    def _await(self, condition):
        give_up = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < give_up, "nothing happened for a minute"
            time.sleep(0.002)

    def _is_in_checkpoint(self):
        log = self._log.read_text()
        return log.rfind("checkpoint started") > log.rfind("checkpoint finished")

    def _maybe_cut_power(self):
        if self._random.random() < 0.6:
            return False
        self.counts["power cuts"] += 1
        self.counts["power cuts that dropped bytes"] += self._disk.cut_power(self._random) > 0
        return True

    def _check(self, power_cut_at):
        """Reads the folder through a daemon that the writers, and their retries, cannot reach.

        Gives the writers that lost acknowledged writes, stopped and set back to what survived.
        """
        started = time.monotonic()
        with self._daemon() as daemon, tensoryard.connect(daemon.address) as yard:
            self._start_seconds = time.monotonic() - started
            found = [Resources(yard, w.container, w.slot).read() for w in self._writers]
            for name in FLOWS:
                Flow(yard, name).read()
        self.counts["kills during a rollback in place"] += "puts the old" in self._log.read_text()

        set_back, last_sent, first_lost = [], -math.inf, math.inf
        for writer, state in zip(self._writers, found, strict=True):
            if writer.failure:
                raise writer.failure
            name, history = f"writer {writer.slot} ({writer.container})", list(writer.history)
            matches = [i for i, step in enumerate(history) if step.state == state]
            assert matches, f"{name}: an op is torn, repeated or out of order"
            last_sent = max(last_sent, history[matches[0]].sent)
            lost = [s.acknowledged for s in history[matches[-1] + 1 :] if s.acknowledged < math.inf]
            if not lost:
                unanswered = history[matches[0]].acknowledged == math.inf
                self.counts["writes stored but not yet answered, and so retried"] += unanswered
                settled = max(i for i, step in enumerate(history) if step.acknowledged < math.inf)
                del writer.history[:settled]
                continue
            assert writer.container == "journal", f"{name} lost {len(lost)} acknowledged writes"
            assert power_cut_at, f"{name} lost {len(lost)} acknowledged writes to a kill"
            self.worst_loss = max(self.worst_loss, power_cut_at - lost[0])
            assert self.worst_loss <= self._allowed_loss, f"{name} lost {self.worst_loss:.2f} s"
            first_lost = min(first_lost, lost[0])
            writer.stop(abandon=True)
            writer.history[:] = [history[matches[-1]]]
            set_back.append(writer)
        assert last_sent < first_lost, "a write survived, though one before it was lost"
        return set_back
