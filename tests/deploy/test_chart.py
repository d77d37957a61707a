"""The Helm chart against a real kube-apiserver. There is no kubelet, so no pod runs."""

import base64
import contextlib
import json
import subprocess
import time

import pytest

import tensoryard
from tests.deploy.commands import CONDA, check_starts_a_worker, run
from tests.support.credentials import Authority
from tools.cluster import Cluster
from tools.daemon import ROOT, Daemon, clean_environment
from tools.ports import free_port

CHART = ROOT / "deploy/helm/tensoryard"
EVERYTHING = {
    "resources": {"limits": {"memory": "1.5Gi"}},
    "memoryPercent": 60,
    "quotas": {"ads*": "100MiB", "search": 1 << 30},
    "tokens": {"rights": {"ads": ["write:ads*", "read:public"]}},
    "tls": {"secret": "certificate", "mutual": True},
    "tensorflow": {"rights": ["write:default", "read:public"], "checkpointClaim": "models"},
    "datasetClaim": "files",
    "storage": {"className": "fast"},
    "extraArgs": ["--slow-op-threshold=0.5"],
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The environment in which helm and kubectl reach it."""
    folder = tmp_path_factory.mktemp("cluster")
    authority = Authority(folder / "ca")
    cert, key = authority.issue("server")
    run("openssl", "genrsa", "-out", folder / "accounts")
    (folder / "users").write_text("test-token,tester,1,system:masters\n")
    etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port = free_port()
    commands = [
        [
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peers}",
        ],
        [
            *(
                "kube-apiserver",
                f"--etcd-servers={etcd}",
                "--bind-address=127.0.0.1",
                f"--secure-port={port}",
            ),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(
                f"--tls-cert-file={cert}",
                f"--tls-private-key-file={key}",
                f"--token-auth-file={folder}/users",
            ),
            *(
                f"--service-account-key-file={folder}/accounts",
                f"--service-account-signing-key-file={folder}/accounts",
                "--service-account-issuer=test",
            ),
            *(
                "--service-cluster-ip-range=10.0.0.0/24",
                "--disable-admission-plugins=ServiceAccount",
            ),
        ],
    ]
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [
            {
                "name": "c",
                "cluster": {
                    "server": f"https://127.0.0.1:{port}",
                    "certificate-authority": str(authority.cert),
                },
            }
        ],
        "users": [{"name": "u", "user": {"token": "test-token"}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    }
    (folder / "config").write_text(json.dumps(config))
    environment = {"KUBECONFIG": str(folder / "config"), "HOME": str(folder), "PATH": str(CONDA)}
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for command in commands:
            stack.callback(
                stack.enter_context(subprocess.Popen(command, env=environment, stderr=log)).kill
            )
        give_up = time.monotonic() + 60
        # The namespace refuses any pod that falls short of Kubernetes's strictest standard.
        label = (
            "kubectl",
            "label",
            "namespace",
            "default",
            "pod-security.kubernetes.io/enforce=restricted",
        )
        while subprocess.run(label, env=environment, capture_output=True).returncode != 0:
            assert time.monotonic() < give_up, (folder / "log").read_text()[-3000:]
            time.sleep(0.5)
        yield environment


def install(cluster, name, values, suffix=""):
    """Gives the pod's spec and the token Secret's contents, as the server holds them."""
    run(
        "helm",
        "lint",
        "--strict",
        CHART,
        "--values=/dev/stdin",
        input=json.dumps(values),
        env=cluster,
    )
    run(
        "helm",
        "upgrade",
        "--install",
        name,
        CHART,
        "--values=-",
        input=json.dumps(values),
        env=cluster,
    )
    wanted = f"statefulset/{name}-tensoryard{suffix}", f"secret/{name}-tensoryard-tokens"
    stateful, secret = json.loads(run("kubectl", "get", "-ojson", *wanted, env=cluster))["items"]
    spec = stateful["spec"]["template"]["spec"]
    claim = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": spec | {"volumes": [claim, *spec["volumes"]]},
    }
    run("kubectl", "create", "--dry-run=server", "--filename=-", input=json.dumps(pod), env=cluster)
    return spec["containers"][0], {
        key: base64.b64decode(value).decode() for key, value in secret["data"].items()
    }


def test_the_defaults_install_and_an_upgrade_keeps_the_tokens(cluster):
    container, secret = install(cluster, "plain", {})
    assert f"--memory-limit={2 << 30}" in container["args"]
    assert [
        container[f"{kind}Probe"]["grpc"]["port"] for kind in ("startup", "readiness", "liveness")
    ] == [7470] * 3
    container, later = install(
        cluster,
        "plain",
        {"resources": {"limits": {"memory": 16 << 30}}, "tokens": {"rights": {"new": ["read:*"]}}},
    )
    assert f"--memory-limit={11 << 30}" in container["args"]
    assert later["admin.token"] == secret["admin.token"] != later["new.token"]


def test_the_daemon_runs_with_the_charts_arguments_and_tokens(cluster, tmp_path):
    container, secret = install(cluster, "full", EVERYTHING)
    assert container["readinessProbe"]["httpGet"] == {
        "path": "/readyz",
        "port": 7471,
        "scheme": "HTTPS",
    }
    for mount in container["volumeMounts"]:
        (tmp_path / mount["mountPath"][1:]).mkdir(parents=True)
    (tmp_path / "secrets/tokens/tokens").write_text(secret["tokens"])
    (tmp_path / "secrets/tls").rmdir()
    authority = Authority(tmp_path / "secrets/tls")
    cert, key = authority.issue("tls")
    flags = [
        flag.replace("=/", f"={tmp_path}/").replace("0.0.0.0:7472", "127.0.0.1:0")
        for flag in container["args"]
    ]
    with Daemon(*flags) as daemon:
        yard = tensoryard.connect(
            daemon.address,
            token=secret["ads.token"],
            ca_cert=authority.cert,
            client_cert=cert,
            client_key=key,
        )
        assert yard.server_info().memory_limit_bytes == (3 << 29) * 60 // 100
        with pytest.raises(tensoryard.ResourceExhaustedError, match=r"quota of 100\.0 MiB"):
            yard.container("ads").variable("v", dtype="int8", shape=[200 << 20])


def test_workers_attach_with_the_charts_command(cluster):
    tensorflow = {"rights": ["write:default"], "workers": {"count": 2, "image": "tensorflow"}}
    values = {"tensorflow": tensorflow, "datasetClaim": "files"}
    container, _ = install(cluster, "fed", values, "-workers")
    assert container["args"] == [
        "fed-tensoryard.default.svc:7472",
        "$(POD_NAME).fed-tensoryard-workers.default.svc:7473",
    ]
    check_starts_a_worker([*container["command"], "127.0.0.1:7472", "127.0.0.1:7473"])


def test_shards_and_replicas_form_a_cluster_with_the_charts_arguments(cluster, tmp_path):
    secrets = tmp_path / "secrets"
    (secrets / "tokens").mkdir(parents=True)
    authority = Authority(secrets / "tls")
    authority.issue("tls", "DNS:many-tensoryard.default.svc,IP:127.0.0.1")
    with Cluster("") as daemons:
        values = {
            "shards": 2,
            "replicas": 2,
            "etcd": {"endpoints": [daemons.etcd.address]},
            "tls": {"secret": "certificate"},
        }
        for shard in "0011":
            container, secret = install(cluster, "many", values, f"-{shard}")
            for key in ("tokens", "peer.token"):
                (secrets / "tokens" / key).write_text(secret[key])
            flags = [flag.replace("=/", f"={tmp_path}/") for flag in container["args"]]
            # These depend on the pod.
            flags.remove("--peer-address=$(POD_NAME).many-tensoryard-pods.default.svc:7470")
            flags.remove(f"--data-dir={tmp_path}/data/tensoryard")
            daemons.add("", *flags)
        daemons.client_flags = [f"--token={secret['admin.token']}", f"--ca-cert={authority.cert}"]
        daemons.wait_until_whole()
        assert {name: len(roles) for name, roles in daemons.roles().items()} == {"0": 2, "1": 2}

    found = run(
        *("kubectl", "get", "statefulsets,poddisruptionbudgets,services", "-oname"),
        "--selector=app.kubernetes.io/instance=many",
        env=cluster,
    )
    endings = [name.partition("/many-tensoryard")[2] for name in found.split()]
    assert endings == ["-0", "-1", "-0", "-1", "", "-pods"]
    values["etcd"] |= {"tls": {"secret": "etcd", "mutual": True}, "loginSecret": "login"}
    container, _ = install(cluster, "many", values | {"shards": 3}, "-2")
    mounts = [mount["mountPath"] for mount in container["volumeMounts"]]
    files = [flag.partition("=")[2] for flag in container["args"] if flag.startswith("--etcd-")]
    assert [file.rpartition("/")[0] in mounts for file in files] == [True] * 4


@pytest.mark.parametrize(
    "setting",
    [
        "shards=2",
        "replicas=0",
        "etcd.endpoints=etcd:2379",
        "etcd.tls.mutual=true",
        "tls.mutual=true",
        "tensorflow.workers.count=2",
        "resources.limits.memory=lots",
        "tokens.rights.a=read:x",
        "tokens.rights.a={wirte:x}",
    ],
)
def test_a_bad_value_is_named(setting):
    result = subprocess.run(
        [CONDA / "helm", "template", CHART, "--set", setting],
        capture_output=True,
        text=True,
        env=clean_environment(),
    )
    assert result.returncode == 1
    assert ".".join(setting.partition("=")[0].split(".")[:2]) in result.stderr
