"""A disk that can lose power, fill up and fail, under the real daemon. See disk_shim.cc."""

import os
import shutil
import subprocess
from pathlib import Path

from tools.daemon import ROOT, Daemon


class Disk:
    def __init__(self, folder, can_lose_power=True):
        """To lose power, it keeps every file that was ever synced."""
        self.data = folder.resolve() / "data"
        self._state = folder.resolve() / "state"
        self._boots = 0
        self._boot()
        if not can_lose_power:
            (self._state / "synced").unlink()

    def options(self):
        """For a Daemon."""
        variables = {
            "LD_PRELOAD": str(ROOT / "out/bazel-bin/tests/disk_shim.so"),
            "DISK_SHIM_DATA": str(self.data),
            "DISK_SHIM_STATE": str(self._state),
        }
        return {"data_dir": self.data, "variables": variables}

    def daemon(self, *flags, **options):
        return Daemon(*flags, **self.options(), **options)

    def fail(self, call, error):
        """Makes every "write", "sync" or "link" fail with that errno."""
        self._set("fault", f"{call} {error}")

    def kill_at_sync(self, number):
        """Ends the daemon in place of that sync, counted from 1."""
        self._set("last", str(number))

    def unpack(self, archive):
        """Gives the disk a data folder, all of which is synced."""
        self.data.mkdir()
        subprocess.run(["tar", "-xf", archive, "-C", self.data], check=True)
        self._boot()

    def slow_down(self, seconds):
        """Makes every sync take that long."""
        self._set("delay", str(round(seconds * 1e6)))

    def leave_free(self, size):
        self._set("free", str(size))

    def heal(self):
        for name in ("fault", "delay", "free", "last"):
            (self._state / name).unlink(missing_ok=True)

    def cut_power(self, random=None):
        """Takes from a dead daemon's folder what it had not synced. Gives the bytes lost.

        Without `random` that is all of it. With it, some is spared, and some is left as zeros or
        garbage, as file systems do.
        """
        sizes, listings = self._synced()
        for folder, listing in listings.items():
            if folder.exists() and (random is None or random.random() < 0.5):
                for file in self._files(folder):
                    file.unlink()
                for name, inode in listing.items():
                    os.link(self._state / "inodes" / inode, folder / name)
        lost = 0
        for file in self._files(self.data, "**/*"):
            size = file.stat().st_size
            kept = min(size, sizes.get(str(file.stat().st_ino), 0))
            if random is not None and random.random() < 0.5:
                kept = random.randint(kept, size)
            lost += size - kept
            with file.open("r+b") as opened:
                opened.truncate(kept)
                if random is not None and random.random() < 0.3:
                    opened.seek(kept)
                    junk = random.randint(0, size - kept)
                    opened.write(random.choice([bytes, random.randbytes])(junk))
        self._boot()
        return lost

    def _set(self, name, text):
        (self._state / "next").write_text(text)
        (self._state / "next").replace(self._state / name)

    def _synced(self):
        sizes, listings = {}, {}
        for line in (self._state / "synced").read_text().split("\n")[:-1]:
            kind, subject, *rest = line.split()
            if kind == "file":
                sizes[subject] = max(sizes.get(subject, 0), int(rest[0]))
            else:
                listings[Path(subject)] = dict(entry.split("=") for entry in rest)
        return sizes, listings

    @staticmethod
    def _files(folder, pattern="*"):
        return sorted(path for path in folder.glob(pattern) if path.is_file())

    def _boot(self):
        """Whatever is there now is on the disk."""
        shutil.rmtree(self._state, ignore_errors=True)
        (self._state / "inodes").mkdir(parents=True)
        self._boots += 1
        self._set("boot_id", str(self._boots))
        lines = []
        folders = [self.data / name for name in ("", "journal", "rocksdb", "snapshots")]
        for folder in [*folders, *self.data.glob("tier/*")]:
            files = {file: file.stat() for file in self._files(folder)}
            for file, status in files.items():
                lines.append(f"file {status.st_ino} {status.st_size}")
                if not (link := self._state / "inodes" / str(status.st_ino)).exists():
                    os.link(file, link)
            if files:
                names = " ".join(f"{file.name}={status.st_ino}" for file, status in files.items())
                lines.append(f"folder {folder} {names}")
        self._set("synced", "".join(f"{line}\n" for line in lines))
