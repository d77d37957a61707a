"""Takes a table of more than 4 GiB through backup and restore.

It needs 6 GiB of memory and 15 GiB of disk, so `make test` leaves it out. Run it as
`python -m tests.long_runs.large_backup`.
"""

import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import tensoryard
from tools.daemon import BIN, Daemon, clean_environment

ROWS, WIDTH, PAGE = 17_000_000, 64, 100_000


def pages():
    for start in range(0, ROWS, PAGE):
        bits = np.random.default_rng(start).bytes(PAGE * WIDTH * 4)
        yield np.arange(start, start + PAGE), np.frombuffer(bits, np.float32).reshape(PAGE, WIDTH)


def run(daemon, *arguments):
    start = time.monotonic()
    command = [BIN / "tensoryard", "--address", daemon.address, *arguments]
    subprocess.run(command, check=True, env=clean_environment())
    print(f"{arguments[0]} took {time.monotonic() - start:.0f} s", flush=True)


def main():
    with tempfile.TemporaryDirectory(prefix="tensoryard-") as folder:
        file = Path(folder, "large.backup")
        with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
            layout = {"key_dtype": "int64", "value_dtype": "float32", "value_shape": WIDTH}
            table = yard.container("large").table("rows", **layout)
            for keys, rows in pages():
                table.insert(keys, rows)
            run(daemon, "backup", "large", file)
        assert file.stat().st_size > 4 << 30
        with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
            run(daemon, "restore", "copy", file)
            daemon.restart()
            table = yard.container("copy").table("rows")
            assert len(table) == ROWS
            for keys, rows in pages():
                assert table.find(keys).tobytes() == rows.tobytes()
    print(f"all {ROWS:,} rows are unchanged, after a kill of the second daemon too")


if __name__ == "__main__":
    main()
