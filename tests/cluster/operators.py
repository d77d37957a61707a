"""What operators do to a cluster, wisely or not."""

import base64
import http.client
import json
import re
import shutil
import subprocess
import time

from tests.support.polling import wait_until


def etcdctl(etcd, *arguments, **options):
    command = ["etcdctl", f"--endpoints={etcd.address}", *arguments]
    return subprocess.check_output(command, **options)


def call_etcd(etcd, path, **request):
    """Through etcd's JSON gateway, which takes less time than starting etcdctl."""
    connection = http.client.HTTPConnection(etcd.address, timeout=5)
    try:
        connection.request("POST", path, json.dumps(request))
        return json.load(connection.getresponse())
    except (OSError, ValueError):
        return {}
    finally:
        connection.close()


def write_to_etcd(etcd, value=b""):
    """As another application does. Gives etcd's revision, or 0 if it has taken nothing."""
    key, value = (base64.b64encode(each).decode() for each in (b"/other", value))
    reply = call_etcd(etcd, "/v3/kv/put", key=key, value=value)
    return int(reply.get("header", {}).get("revision", 0))


def raise_revision(etcd, past):
    wait_until(lambda: write_to_etcd(etcd))
    while write_to_etcd(etcd) <= past:
        pass


def put_back(copy, folder):
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(copy, folder)


def advice(cluster, pattern, seconds=60):
    """Waits until `cluster status` says something like this, and gives the match."""
    give_up = time.monotonic() + seconds
    while True:
        status = cluster.run("--timeout=5", "cluster", "status", check=False)
        if found := re.search(pattern, status.stdout + status.stderr):
            return found
        assert time.monotonic() < give_up, status.stdout + status.stderr
        time.sleep(0.05)


def daemon_at(cluster, address):
    return next(daemon for daemon in cluster.running() if daemon.address == address)


def accept_loss(cluster, daemon):
    """Promotes a daemon though that loses writes. Gives what the operator was shown."""
    shown = cluster.run("cluster", "promote", daemon.address, check=False).stderr
    code = re.search(r"--accept-loss (\w+)", shown)[1]
    cluster.run("cluster", "promote", daemon.address, "--accept-loss", code)
    return shown
