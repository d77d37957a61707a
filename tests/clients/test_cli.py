import json
import os
import pty
import subprocess

import numpy as np
import pytest

from tools.daemon import BIN


@pytest.fixture
def words(box):
    table = box.table("words", key_dtype="string", value_dtype="float32", value_shape=[2])
    table.insert(
        ["cat", "[CLS]", "-x", "ls", "a,b"], [[0.1, np.nan], [1, 2], [3, 4], [5, 6], [7, 8]]
    )
    return table


def parsed(result):
    return json.loads(result.stdout)


def test_ls_and_describe(cli, box, words):
    box.variable("w/1", np.zeros((2, 3), np.int8))
    assert [line.split()[:4] for line in cli("ls").stdout.splitlines()] == [
        ["NAME", "KIND", "SPEC", "SIZE"],
        ["box/w/1", "variable", "int8[2,3]", "6"],
        ["box/words", "table", "string", "->"],
    ]
    assert parsed(cli("ls", "other", "--json")) == []
    assert parsed(cli("--json", "ls", "--containers"))[0]["resource_count"] == 2
    assert parsed(cli("describe", "box/w/1", "--json")) == {
        "container": "box",
        "name": "w/1",
        "kind": "variable",
        "spec": {"dtype": "int8", "shape": [2, 3]},
        "size": 6,
        "bytes": 6,
    }


def test_container_and_kind_settle_a_ref(cli, yard):
    nested = yard.container("a/b")
    nested.variable("x", 1)
    nested.table("x", key_dtype="int64", value_dtype="int64")
    assert "NOT_FOUND" in cli("describe", "a/b/x", code=1).stderr
    assert "use describe" in cli("ls", "a/b/x").stderr
    assert "number of seconds" in cli("ls", "--timeout=5s", code=2).stderr
    assert "say which kind" in cli("rm", "--container", "a/b", "x", code=1).stderr
    cli("rm", "--container", "a/b", "--kind", "table", "x")
    assert [info.handle.kind for info in yard.resources()] == ["variable"]
    assert parsed(cli("rm", "-f", "a/none", "--json")) == {"deleted_count": 0}
    assert parsed(cli("rm", "--all", "a/b", "--json")) == {"deleted_count": 1}


def test_kind_is_kept_to_or_refused_and_never_ignored(cli, box):
    box.variable("v", 1)
    alone = cli("digest", "box").stdout
    box.table("t", key_dtype="int64", value_dtype="int64").insert([1], [2])
    cli("backup", "box", "file")
    for command in (
        ["rm", "--all", "box"],
        ["backup", "box", "other"],
        ["restore", "file"],
        ["durability", "box", "memory"],
        ["mirror", "box", "--to", "127.0.0.1:0"],
    ):
        assert "whole container" in cli(*command, "--kind", "variable", code=2).stderr
    assert len(box.resources()) == 2
    assert cli("digest", "box", "--kind", "variable").stdout == alone != cli("digest", "box").stdout


def test_an_unknown_durability_is_a_usage_error(cli):
    assert "journal" in cli("durability", "box", "fsync", code=2).stderr


def test_get_prints_rows_and_fails_for_an_absent_key(cli, words):
    assert cli("get", "box/words", "cat").stdout == 'cat  [0.1,"nan"]\n'
    keys = ["[CLS]", "ls", "a,b", "-x"]
    assert [row["key"] for row in parsed(cli("get", "--json", "box/words", "--", *keys))] == keys
    assert [row["key"] for row in parsed(cli("get", "box/words", *keys[:3], "--json"))] == keys[:3]
    result = cli("get", "box/words", "dog\x1b", "--json", code=1)
    assert parsed(result) == [{"key": "dog\x1b", "value": None}]
    assert r'has no key "dog\x1b"' in result.stderr


def test_get_slices_a_variable(cli, box):
    box.variable("v", np.arange(6).reshape(2, 3))
    assert cli("get", "box/v").stdout == "[0,1,2]\n[3,4,5]\n"
    assert parsed(cli("get", "box/v", "[-1, ::-2]", "--json")) == {
        "dtype": "int64",
        "shape": [2],
        "data": [5, 3],
    }
    assert "expected an index" in cli("get", "box/v", "1:x", code=1).stderr


def test_exec_runs_any_op(cli):
    cli(
        "exec",
        "OpenTable",
        "shared_name=t",
        "key_dtype=int32",
        "value_dtype=complex64",
        "value_shape=1",
    )
    cli("exec", "LookupTableInsert", "table_handle=t", "keys=[7]", "values=[[[1,0.5]]]")
    found = parsed(cli("exec", "LookupTableFind", "table_handle=default/t", "keys=7", "--json"))
    assert found == {"values": {"dtype": "complex64", "shape": [1], "data": [[1, 0.5]]}}
    for argument, text in [
        ("keys=int64:[7]", "keys must be int32"),
        ("keys=[[1],[]]", "equally long"),
        ("keys=[", "expected JSON"),
        ("keys=" + "[" * 5000 + "]" * 5000, "254 axes"),
        ("kys=1", 'no argument "kys"'),
    ]:
        assert text in cli("exec", "LookupTableFind", "table_handle=t", argument, code=1).stderr


def test_ops_and_health(cli, yard):
    assert [op["name"] for op in parsed(cli("ops", "--json"))] == [op.name for op in yard.ops()]
    assert "default_value tensor, optional" in " ".join(
        cli("ops", "LookupTableFind").stdout.split()
    )
    assert "UNIMPLEMENTED" in cli("ops", "Nope", code=1).stderr
    assert parsed(cli("health", "--json"))["status"] == "SERVING"


def test_mistakes_exit_with_2_and_failures_with_1(cli, daemon):
    for arguments in (["frobnicate"], ["rm"], ["import", "a/b", "f", "--key-dtype", "int3"]):
        assert cli(*arguments, code=2).stdout == ""
    command = [BIN / "tensoryard", "--address=127.0.0.1:0", "--timeout=0.2", "health"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "no tensoryard daemon answered" in result.stderr


def test_a_progress_bar_shows_only_on_a_terminal(cli, yard, words, tmp_path):
    assert cli("export", "box/words", "w.csv").stderr == ""
    for command in ("export", "import"):
        screen, terminal = pty.openpty()
        arguments = ["--address", yard.address, command, "box/words", tmp_path / "w.csv"]
        subprocess.run([BIN / "tensoryard", *arguments], stderr=terminal, check=True)
        assert f"{command}ing [{'#' * 30}] 100% 5 rows" in os.read(screen, 4096).decode()
        os.close(screen)
        os.close(terminal)


def test_rm_goes_on_past_a_missing_name(cli, yard):
    cli("exec", "OpenVariable", "shared_name=v", "dtype=int8", "shape=", "--container=box")
    assert "only tables" in cli("export", "box/v", "v.csv", code=1).stderr
    assert '"box/none" does not exist' in cli("rm", "box/none", "box/v", code=1).stderr
    assert yard.resources() == []
