"""The Compose file is validated. Its daemon and Prometheus run too, but not in containers."""

import json
import shutil
import subprocess
import urllib.parse

from tests.deploy.commands import CONDA, check_starts_a_worker, run
from tests.support.daemons import fetch
from tests.support.polling import succeeds, wait_until
from tools.daemon import ROOT, Daemon
from tools.ports import free_port


def test_prometheus_scrapes_the_daemon_with_its_token(tmp_path):
    folder = shutil.copytree(
        ROOT / "deploy/compose", tmp_path / "compose", ignore=shutil.ignore_patterns("secrets")
    )
    run(folder / "make-secrets")
    compose = CONDA / "docker-compose"
    services = json.loads(run(compose, "config", "--format=json", cwd=folder))["services"]
    mounts = [
        each
        for service in services.values()
        for each in service["volumes"]
        if each["type"] == "bind"
    ]
    assert [(folder / mount["source"]).exists() for mount in mounts] == [True] * 4
    run("promtool", "check", "config", "prometheus.yml", cwd=folder)

    variables = {
        name: value.replace("/secrets", f"{folder}/secrets/daemon")
        for name, value in services["tensoryard"]["environment"].items()
    }
    with Daemon("--http=127.0.0.1:0", variables=variables) as daemon:
        page, web = daemon.announced("status page"), f"127.0.0.1:{free_port()}"
        run(
            "promtool",
            "check",
            "metrics",
            input=fetch(
                page + "/metrics", (folder / "secrets/prometheus/token").read_text().strip()
            )[1],
        )
        config = folder / "prometheus.yml"
        config.write_text(
            config.read_text()
            .replace("tensoryard:7471", page.removeprefix("http://"))
            .replace("10s", "1s")
        )
        api = f"http://{web}/api/v1/query?query="
        query = api + urllib.parse.quote("tensoryard_serving == 1")
        command = [
            "prometheus",
            f"--config.file={config}",
            f"--web.listen-address={web}",
            f"--storage.tsdb.path={tmp_path}/metrics",
        ]
        with subprocess.Popen(command) as prometheus:
            try:
                wait_until(
                    lambda: (
                        succeeds(lambda: fetch(query)) and '"job":"tensoryard"' in fetch(query)[1]
                    )
                )
                for panel in json.loads((folder / "dashboard.json").read_text())["panels"]:
                    for target in panel["targets"]:
                        text = (
                            target["expr"]
                            .replace("$instance", ".+")
                            .replace("$__rate_interval", "1m")
                        )
                        assert fetch(api + urllib.parse.quote(text))[0] == 200, text
            finally:
                prometheus.terminate()


def test_workers_attach_with_the_compose_files_command():
    files = "--file=compose.yaml", "--file=compose.workers.yaml"
    config = run(
        *(CONDA / "docker-compose", *files, "config", "--format=json"),
        cwd=ROOT / "deploy/compose",
        env={"TENSORFLOW_VERSION": "2"},
    )
    services = json.loads(config)["services"]
    *command, address = services["worker"]["command"]
    assert address == services["tensoryard"]["environment"]["TENSORYARD_ADVERTISE"]
    # The test's network has only loopback.
    command[-1] = command[-1].replace("socket.gethostname()", "'localhost'")
    check_starts_a_worker([*command, "127.0.0.1:7472"])
