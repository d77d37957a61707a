"""Writes compile_commands.json, for clangd and editors, from what Bazel would run."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from pathlib import Path

from tools.daemon import ROOT


def main(bazel: str, path: str) -> None:
    def ask(*arguments: str) -> str:
        return subprocess.check_output([bazel, *arguments], cwd=ROOT, text=True).strip()

    # Bazel's own folder to run in changes with each build, and its paths would not be the editor's.
    folders = {"bazel-out": ask("info", "output_path")}
    folders["external"] = ask("info", "output_base") + "/external"
    actions = ask(
        "aquery", "--define=joined=no", "--output=jsonproto", "mnemonic(CppCompile, //...)"
    )
    entries = []
    for action in json.loads(actions)["actions"]:
        line = "\0".join(action["arguments"])
        # Only GCC knows this flag, and can read its precompiled headers.
        line = re.sub(r"\0-fno-canonical-system-headers|\0-include\0bazel/precompiled\.h", "", line)
        line = re.sub(r"(?<=\0)(bazel-out|external)(?=/)", lambda found: folders[found[1]], line)
        arguments = line.split("\0")
        source = arguments[arguments.index("-c") + 1]
        entries.append({"directory": str(ROOT), "file": source, "arguments": arguments})
    Path(path).write_text(json.dumps(entries, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
