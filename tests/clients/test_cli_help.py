"""`help`, and completion in real shells."""

import os
import pty
import select
import subprocess

import pytest

from tools.daemon import BIN, clean_environment


def test_help_shows_what_the_flag_shows(cli):
    for words in ([], ["import"], ["cluster", "promote"]):
        assert cli("help", *words).stdout == cli(*words, "--help").stdout
    assert "--upsert" in cli("help", "import").stdout
    assert 'no command "inport"' in cli("help", "inport", code=2).stderr


def test_a_misspelt_kind_is_a_usage_error(box, cli):
    box.variable("v", 1)
    assert "replay_buffer" in cli("rm", "-f", "--kind=varaible", "box/v", code=2).stderr
    variables = clean_environment() | {"TENSORYARD_KIND": "varaible"}
    assert subprocess.run([BIN / "tensoryard", "ls"], env=variables).returncode == 2


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["sn"], "snapshot snapshots"),
        (["--json", "cluster", "r"], "rebalance"),
        (["help", "cluster", "d"], "drain"),
        (["alter", "--max"], "--max-bytes --max-rows"),
        (["ls", "--js"], "--json"),
        (["nearest", "--metric", ""], "cosine dot l2"),
        (["--kind", "r"], "replay_buffer"),
        (["get", "box/"], "box/v"),
        (["rm", "box/v", "b"], "box/v"),
        (["backup", "b"], "box"),
        (["backup", "box", ""], ""),
    ],
)
def test_what_fits_each_place(yard, box, words, expected):
    box.variable("v", 1)
    command = [BIN / "tensoryard", "__complete", "--address", yard.address, *words]
    assert subprocess.check_output(command, text=True).split() == expected.split()


SHELLS = {
    "bash": (["bash", "--norc"], 'eval "$(tensoryard completion bash)"'),
    "zsh": (["zsh", "-f"], 'autoload compinit; compinit -u; eval "$(tensoryard completion zsh)"'),
    "fish": (["fish", "--no-config"], "tensoryard completion fish | source"),
}


@pytest.mark.parametrize("shell", SHELLS)
def test_a_shell_completes_commands_files_and_names_that_stay_text(yard, box, tmp_path, shell):
    box.variable("a b;$(touch run)", 123456)
    box.table("t", key_dtype="string", value_dtype="float32", value_shape=[1])
    (tmp_path / "rows.csv").write_text("cat,1\n")
    command, setup = SHELLS[shell]
    variables = {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "TERM": "dumb",
        "TENSORYARD_ADDRESS": yard.address,
    }
    terminal, its_end = pty.openpty()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), its_end)
    with subprocess.Popen(
        ["setsid", "--ctty", *command], cwd=tmp_path, env=variables, **pipes
    ) as process:

        def type_in(line, expected):
            os.write(terminal, line.encode() + b"\n")
            shown = b""
            while expected not in shown:
                assert select.select([terminal], [], [], 20)[0], shown
                shown += os.read(terminal, 4096)

        try:
            type_in(f"{setup}; expr 1000 + 1", b"1001")
            type_in("tensoryard ge\tbox/a\t", b"123456")
            type_in("tensoryard imp\tbox/t ro\t", b"1 row")
        finally:
            process.kill()
            os.close(terminal)
            os.close(its_end)
    assert not (tmp_path / "run").exists()
