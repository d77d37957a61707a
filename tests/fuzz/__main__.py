"""Runs the libFuzzer targets that `make fuzz` has built. Their inputs stay in out/corpus."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.fuzz import seeds
from tools.daemon import ROOT

TARGETS = ["execute", "records", "graphs", "files", "tensorflow", "transport", "shared_memory"]
CORPUS = ROOT / "out/corpus"


def run(target, seconds, scratch):
    """The inputs that once made it fail come first."""
    findings = ROOT / "tests/fuzz/findings" / target
    command = [
        *(
            ROOT / "out/fuzz-bin/tests/fuzz" / target,
            CORPUS / target,
            *findings.parent.glob(target),
        ),
        *(
            f"-max_total_time={seconds}",
            f"-max_len={seeds.MAX_BYTES}",
            "-timeout=60",
            f"-artifact_prefix={CORPUS}/{target}-",
        ),
    ]
    log = CORPUS / f"{target}.log"
    variables = os.environ | {
        "TMPDIR": scratch,
        "ASAN_SYMBOLIZER_PATH": "/usr/bin/llvm-symbolizer-22",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    with log.open("w") as file:
        passed = subprocess.run(command, stderr=file, env=variables).returncode == 0
    last = re.findall(r"^#(\d+)\s.*cov: (\d+)", log.read_text(errors="replace"), re.M)
    print(
        f"{target}: {last[-1][0]} inputs, {last[-1][1]} edges"
        if passed
        else f"{target} FAILED: see {log}",
        flush=True,
    )
    return passed


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seconds", type=int, default=600, help="for each target")
parser.add_argument("--only", choices=TARGETS, action="append")
options = parser.parse_args()
with (
    tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
    ThreadPoolExecutor(os.cpu_count()) as pool,
):
    if not (CORPUS / "transport").exists():
        seeds.write(CORPUS, Path(folder))
    sys.exit(
        not all(
            list(
                pool.map(
                    lambda target: run(target, options.seconds, folder), options.only or TARGETS
                )
            )
        )
    )
