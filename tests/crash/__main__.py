"""The long crash test. docs/durability.md says what it checks."""

import argparse
import random
import tempfile
from pathlib import Path

from tests.crash.run import CrashTest

parser = argparse.ArgumentParser(prog="make crash-test", description=__doc__)
parser.add_argument("--kills", type=int, default=500)
parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
options = parser.parse_args()

print(f"seed {options.seed}", flush=True)
with tempfile.TemporaryDirectory(prefix="tensoryard-crash-") as folder:
    test = CrashTest(Path(folder), options.seed, allowed_loss=1.0)

    def report():
        if (kills := test.counts["kills under writers"]) % 25 == 0:
            print(f"{kills} of {options.kills} kills", flush=True)

    test.run(options.kills, report)
for name, count in sorted(test.counts.items(), key=lambda item: -item[1]):
    print(f"{count:>9,} {name}")
print(f"passed; the most that a power cut took from `journal` was {test.worst_loss:.2f} s")
