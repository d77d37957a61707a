"""Runs the examples in the README and docs/, each page in order against an empty daemon or cluster.

A `python` block is a script, a `pycon` block a doctest, and a `console` block a list of commands
with their output, in which `...` matches anything. `sh` blocks are not run.

A block that needs downloads is skipped here, so the other blocks must not depend on it.
tests/interop runs each page that has such a block from start to end.
"""

import contextlib
import doctest
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

from tools.cluster import Cluster
from tools.daemon import BIN, ROOT, Daemon, clean_environment

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
TENSORFLOW_PAGE = ROOT / "docs/tensorflow.md"  # tests/parameter_server runs it.
PYTORCH_PAGE = ROOT / "docs/pytorch.md"  # And tests/pytorch this.
PAGES_APART = TENSORFLOW_PAGE, PYTORCH_PAGE
DOCUMENTED_ADDRESS = "127.0.0.1:7470"
MATCHING = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def needs_downloads(block):
    """Whether the text of a block runs grpcurl, or an example that needs more packages."""
    return bool(re.search(r"^\$ (grpcurl|python examples/(?!async_rl))", block, re.M))


def pages_with_blocks(*, downloads):
    """The pages that have a block that needs downloads, or a block that does not."""
    return [
        page
        for page in PAGES
        if page not in PAGES_APART
        and any(
            needs_downloads(text) == downloads
            for language, text in blocks(page)
            if language in ("console", "python", "pycon")
        )
    ]


def run_console(text, folder, environment):
    for example in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
        # A command runs on while a quote is open or a line ends in a backslash.
        command, expected = re.match(
            r"((?:'[^']*'|\\\n|[^\n])*)\n(.*)", example, re.DOTALL
        ).groups()
        result = subprocess.run(
            ["bash", "-c", command],
            cwd=folder,
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        matches = doctest.OutputChecker().check_output(expected, result.stdout, MATCHING)
        assert matches, f"$ {command}\n{result.stdout}"


def run_page(page, folder, *, skip_downloads=False):
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "out").symlink_to(ROOT / "out")
    is_cluster = page.name.startswith("cluster")
    with (
        Cluster("aabb") if is_cluster else Daemon(f"--dataset-root={folder}") as daemon,
        contextlib.chdir(folder),
        mock.patch.dict(os.environ, PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}"),
    ):
        tools = [ROOT / "out/tools", Path(sys.executable).parent, os.environ["PATH"]]
        environment = clean_environment() | {
            "PATH": os.pathsep.join(map(str, tools)),
            "TENSORYARD_ADDRESS": daemon.address,
        }
        names = {}
        for language, documented in blocks(page):
            if skip_downloads and needs_downloads(documented):
                continue
            text = documented.replace(DOCUMENTED_ADDRESS, daemon.address)
            if language == "console":
                run_console(text, folder, environment)
            elif language == "python":
                exec(text, names)
            elif language == "pycon":
                test = doctest.DocTestParser().get_doctest(text, names, page.name, str(page), 0)
                assert (
                    doctest.DocTestRunner(optionflags=MATCHING).run(test, clear_globs=False).failed
                    == 0
                )
                names = test.globs
