"""The Go and Java examples, with stubs generated from protos/, and TensorFlow Java's."""

import shutil
import subprocess

import pytest

import tensoryard
from tests.deploy.commands import run
from tests.support.credentials import Authority, token_of, write_tokens
from tools.daemon import ROOT, Daemon, clean_environment

COMMANDS = {
    "go": ("./generate && /usr/bin/go run .", "[3 4 0 0]", "PermissionDenied"),
    "java": (
        "mvn --batch-mode --quiet compile exec:java",
        "[3.0, 4.0, 0.0, 0.0]",
        "PERMISSION_DENIED",
    ),
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("language", COMMANDS)
def test_it_uses_a_table_over_tls_with_a_token(language, tmp_path):
    command, printed, refusal = COMMANDS[language]
    folder = shutil.copytree(ROOT / "examples" / language, tmp_path / "examples" / language)
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    authority = Authority(tmp_path / "ca")
    tokens = write_tokens(tmp_path / "tokens", ads="write:ads", guest="read:ads")
    with Daemon(tokens, *authority.server_flags()) as daemon:
        environment = clean_environment() | {
            "TENSORYARD_ADDRESS": daemon.address,
            "TENSORYARD_CA_CERT": str(authority.cert),
        }
        assert printed in run(
            "sh", "-c", command, cwd=folder, env=environment | {"TENSORYARD_TOKEN": token_of("ads")}
        )
        yard = tensoryard.connect(daemon.address, token=token_of("guest"), ca_cert=authority.cert)
        assert yard.container("ads").table("users").find(7).tolist() == [1, 2]
        result = subprocess.run(
            command,
            shell=True,
            cwd=folder,
            env=environment | {"TENSORYARD_TOKEN": token_of("guest")},
            capture_output=True,
            text=True,
        )
        assert refusal in result.stdout + result.stderr


@pytest.mark.timeout(900)
def test_tensorflow_java_uses_a_table_and_an_ordered_map(tmp_path):
    folder = shutil.copytree(ROOT / "examples/tensorflow-java", tmp_path / "example")
    with Daemon() as daemon:
        environment = clean_environment() | {"TENSORYARD_ADDRESS": daemon.address}
        printed = run("sh", "-c", COMMANDS["java"][0], cwd=folder, env=environment)
        assert "key 8 has the bid 2.0" in printed
        ads = tensoryard.connect(daemon.address).container("ads")
        assert ads.table("bids").find(7) == 0.5
        assert [item.key for item in ads.staging_map("queue").scan("ready")] == [9]
