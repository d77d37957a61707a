"""Writes the op reference from the daemon's own declarations."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import tensoryard
from tensoryard._base._values import decode_attr
from tensoryard.v1 import ops_pb2
from tools.daemon import Daemon

INTRODUCTION = """\
# Op reference

`make generate` writes this page from the daemon's registry. `ListOps` and `tensoryard ops` give
the same. Ops that TensorFlow also has keep its names, arguments and results; the rules are in
[Tables](tables.md), [Variables](variables.md), [Staging maps](staging.md),
[Quantile streams](quantiles.md) and [Datasets](datasets.md), whose functions can use the
stateless ones.
"""


def _argument(role: str, arg: ops_pb2.ArgDef) -> str:
    kind = (arg.kind or "any resource") if arg.type == "resource" else arg.type
    return f"| {role} | `{arg.name}` | {kind} | {'optional' if arg.optional else ''} |"


def _attribute(attr: ops_pb2.AttrDef) -> str:
    default = "optional" if attr.optional else ""
    if attr.HasField("default_value"):
        default = f"`{json.dumps(decode_attr(attr.default_value), default=bytes.decode)}`"
    return f"| attribute | `{attr.name}` | {attr.type} | {default} |"


def _section(op: ops_pb2.OpDef) -> str:
    notes = [op.doc]
    notes += [f"Also called `{alias}`." for alias in op.aliases]
    notes += ["Writes."] * op.writes + ["Can wait."] * op.waits + ["Stateless."] * op.stateless
    lines = [
        f"## {op.name}",
        "",
        " ".join(notes),
        "",
        "| | Name | Type | Default |",
        "|---" * 4 + "|",
    ]
    lines += [_argument("input", arg) for arg in op.inputs]
    lines += [_attribute(attr) for attr in op.attrs]
    lines += [_argument("output", arg) for arg in op.outputs]
    return "\n".join(lines) + "\n"


def render(yard: tensoryard.Client) -> str:
    return "\n".join([INTRODUCTION, *map(_section, yard.ops())])


if __name__ == "__main__":
    with Daemon() as daemon, tensoryard.connect(daemon.address) as client:
        Path(sys.argv[1]).write_text(render(client))
