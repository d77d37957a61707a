import re
import subprocess

from tests.support.doc_examples import DOCUMENTED_ADDRESS, blocks, run_console
from tools import loopback_only
from tools.daemon import ROOT, clean_environment

CONDA = ROOT / "out/conda/bin"


def run(*command, **options):
    """Gives what it printed."""
    result = subprocess.run(
        command, capture_output=True, text=True, **{"env": clean_environment()} | options
    )
    assert result.returncode == 0, f"{command}\n{result.stdout[-3000:]}\n{result.stderr[-3000:]}"
    return result.stdout


def run_readme(address, python, cli, folder):
    """Its examples, in `folder` and with that interpreter and command line."""
    examples = [each for each in blocks(ROOT / "README.md") if each[0] in ("pycon", "console")]
    assert len(examples) == 2
    for language, text in examples:
        if language == "pycon":
            (folder / "example.txt").write_text(text.replace(DOCUMENTED_ADDRESS, address))
            assert re.search(
                r"[1-9]\d* passed and 0 failed",
                run(python, "-m", "doctest", "-v", "example.txt", cwd=folder),
            )
        else:
            environment = clean_environment() | {"TENSORYARD_ADDRESS": address}
            run_console(text.replace("out/bin/tensoryard", cli), folder, environment)


def check_starts_a_worker(command):
    """`command` is a worker's, with 127.0.0.1:7472 as the daemon's address."""
    run(*loopback_only.command("tests.deploy.worker", *command[1:]), cwd=ROOT)
