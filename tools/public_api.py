"""Lists the public names, and adds new ones to the list that holds them for good.

Each line is `NAME: PART; PART; ...`. A part that ends in "!" is something that a caller must give.
A change is compatible if it loses no name and no part, and adds no "!" to a name that was there.
"""

from __future__ import annotations

import dataclasses
import dis
import inspect
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2

import tensoryard
from tensoryard._base._values import decode_attr
from tools.daemon import BIN, ROOT, Daemon, clean_environment

NAMES_FILE = ROOT / "tests/public_api.txt"
_NO_PROMISE = re.compile(
    r"__(init|new|post_init|repr|str|replace|reduce|hash|\w+(args|state|attr))_"
)

Api = dict[str, list[str]]
Entries = Iterator[tuple[str, list[str]]]


def _message_entries(scope: str, messages: Any, enums: Any) -> Entries:
    def describe(message: Any, field: Any) -> str:
        words = [
            "repeated" * (field.label == field.LABEL_REPEATED),
            field.type_name[1:] or field.Type.Name(field.type).removeprefix("TYPE_").lower(),
            f"{field.name} = {field.number}",
        ]
        if field.HasField("oneof_index"):
            words.append(f"in {message.oneof_decl[field.oneof_index].name}")
        return " ".join(words).strip()

    for enum in enums:
        yield f"enum {scope}.{enum.name}", [f"{each.name} = {each.number}" for each in enum.value]
    for message in messages:
        name = f"{scope}.{message.name}"
        yield f"message {name}", [describe(message, field) for field in message.field]
        yield from _message_entries(name, message.nested_type, message.enum_type)


def proto_entries(root: Path = ROOT / "protos") -> Entries:
    """The API, and what is stored or passes between daemons."""
    folders = "tensoryard/v1", "storage", "cluster"
    paths = sorted(path for folder in folders for path in (root / folder).glob("*.proto"))
    compiled = subprocess.check_output(["protoc", f"-I{root}", "-o/dev/stdout", *paths])
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        names = [each.name for each in file.message_type]
        names += [each.name for each in file.enum_type] + [each.name for each in file.service]
        options = [f"{field.name}={value}" for field, value in file.options.ListFields()]
        yield f"proto {file.name}", [*options, *names]
        yield from _message_entries(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for rpc in service.method:
                takes = "stream " * rpc.client_streaming + rpc.input_type[1:]
                gives = "stream " * rpc.server_streaming + rpc.output_type[1:]
                yield f"rpc {file.package}.{service.name}/{rpc.name}", [f"{takes} -> {gives}"]


def command_entries(program: str, *words: str) -> Entries:
    command = [str(BIN / program), *words, "--help"]
    text = subprocess.check_output(command, text=True, env=clean_environment())
    parts, commands = [], []
    for title, body in re.findall(r"^(\w[\w ]*):\n((?:  .*\n|\n(?=  ))*)", text, re.MULTILINE):
        for place, (names, terms) in enumerate(re.findall(r"^  (\S+)((?: \S+)*)", body, re.M)):
            if title == "Subcommands":
                commands.append(names)
                continue
            mark = "!" * ("REQUIRED" in terms)
            prefix = f"{place}:" * (title == "Positionals")
            parts += [prefix + name + mark for name in names.split(",")]
    yield " ".join(["command", program, *words]), parts
    for name in commands:
        yield from command_entries(program, *words, name)


def op_entries(ops: Sequence[Any]) -> Entries:
    for op in ops:
        parts = [f"alias {alias}" for alias in op.aliases]
        for attr in op.attrs:
            has_default = attr.HasField("default_value")
            default = (
                f"={decode_attr(attr.default_value)!r}"
                if has_default
                else "!" * (not attr.optional)
            )
            parts.append(f"attr {attr.type} {attr.name}{default}")
        parts += [
            f"input {each.type} {each.name}" + "!" * (not each.optional) for each in op.inputs
        ]
        # Callers unpack the outputs, so one more would break them.
        parts += [f"output {i}:{each.type} {each.name}!" for i, each in enumerate(op.outputs)]
        yield f"op {op.name}", parts


def parameters(function: Any) -> list[str]:
    parts = []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            parts.append(str(each.replace(annotation=each.empty)))
        elif each.name != "self":
            prefix = "" if each.kind == each.KEYWORD_ONLY else f"{place}:"
            default = "!" if each.default is each.empty else f"={each.default!r}"
            parts.append(prefix + each.name + default)
    return parts


def _class_entries(name: str, kind: Any, is_constructed: bool) -> Entries:
    own = [base for base in kind.__mro__ if base.__module__.startswith("tensoryard")]
    members = {key: value for base in reversed(own) for key, value in vars(base).items()}
    attributes = {key for base in own for key in vars(base).get("__annotations__", ())}
    attributes |= {key for key, value in members.items() if isinstance(value, property)}
    for constructor in (vars(base).get("__init__") for base in own):
        stores = dis.get_instructions(constructor) if constructor else ()
        attributes |= {each.argval for each in stores if each.opname == "STORE_ATTR"}
    parents = (parent.__name__ for base in own for parent in base.__bases__)
    bases = [f"is {name}" for name in parents if name[0] != "_" and name != "object"]
    methods = {key: value for key, value in members.items() if inspect.isfunction(value)}
    special = [key for key in methods if key.endswith("__") and not _NO_PROMISE.match(key)]
    yield f"class {name}", [*bases, *sorted(a for a in attributes if a[0] != "_"), *sorted(special)]
    if is_constructed:
        yield f"def {name}", parameters(kind)
    for key, method in methods.items():
        if key[0] != "_":
            yield f"def {name}.{key}", parameters(method)


def python_entries(module: Any, constructs_all: bool = False) -> Entries:
    """Most objects come from other objects. Only values have a public constructor."""
    for key in module.__all__:
        name, value = f"{module.__name__}.{key}", getattr(module, key)
        if inspect.isclass(value):
            is_value = dataclasses.is_dataclass(value) or issubclass(value, tuple)
            is_info = key.endswith(("Info", "Stats")) or key == "Change"
            yield from _class_entries(name, value, constructs_all or (is_value and not is_info))
        elif inspect.ismodule(value):
            yield from python_entries(value)
        else:
            yield f"def {name}", parameters(value)


def present() -> Api:
    """All but the modules that need TensorFlow and PyTorch."""
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        ops = yard.ops()
    return dict(
        [
            *proto_entries(),
            *command_entries("tensoryard-server"),
            *command_entries("tensoryard"),
            *op_entries(ops),
            *python_entries(tensoryard),
        ]
    )


def present_with_frameworks() -> Api:
    from tensoryard import tensorflow, torch

    return dict([*python_entries(tensorflow, True), *python_entries(torch, True)])


def is_of_frameworks(name: str) -> bool:
    return re.search(r" tensoryard\.(tensorflow|torch)\.", name) is not None


def frozen() -> Api:
    lines = (line.partition(":") for line in NAMES_FILE.read_text().splitlines())
    return {name: parts[1:].split("; ") if parts else [] for name, _, parts in lines}


def breaks(old: Api, new: Api) -> list[str]:
    found = [f"{name} is gone" for name in old if name not in new]
    for name in old.keys() & new.keys():
        lost, added = set(old[name]) - set(new[name]), set(new[name]) - set(old[name])
        # What had to be given may become optional.
        relaxed = {re.sub("=.*", "", part) + "!" for part in added}
        found += [f"{name} has lost {part}" for part in lost - relaxed]
        found += [f"{name} now demands {part}" for part in added if part.endswith("!")]
    return sorted(found)


def main() -> None:
    api = present() | present_with_frameworks()
    if problems := breaks(frozen(), api):
        sys.exit("\n".join(["This would break programs that work today:", *problems]))
    lines = [f"{name}: {'; '.join(parts)}".rstrip() for name, parts in sorted(api.items())]
    NAMES_FILE.write_text("\n".join([*lines, ""]))


if __name__ == "__main__":
    main()
