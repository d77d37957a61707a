"""The client's decisions do all their I/O through a Transport, so that asyncio can share them."""

import ast
from pathlib import Path

from tensoryard import _protocol


def test_the_protocol_imports_no_io():
    for path in Path(_protocol.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                names = f"{getattr(node, 'module', '')}.".split(".")[:2] + [
                    each.name for each in node.names
                ]
                assert not {"_transport", "socket", "threading", "_threads"} & set(names), path
        assert "time.sleep" not in path.read_text(), path
