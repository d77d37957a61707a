"""Metrics, health routes and logs. The status page itself is tested in tests/interop."""

import concurrent.futures
import json
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import tensoryard
from tensoryard._protocol import _framing
from tests.support.daemons import fetch, run_server
from tests.support.polling import succeeds, wait_until
from tools.cluster import Cluster
from tools.daemon import ROOT, Daemon

INT64S = {"key_dtype": "int64", "value_dtype": "int64"}


@pytest.fixture
def daemon():
    with Daemon("--http=127.0.0.1:0", "--quota=box=8MiB", "--memory-limit=1GiB") as running:
        running.page = running.announced("status page")
        yield running


def scrape(daemon):
    """By name and labels' values, without the prefix."""
    families = text_string_to_metric_families(fetch(daemon.page + "/metrics")[1])
    return {
        " ".join([sample.name.removeprefix("tensoryard_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_tell_what_happened(daemon, yard, box):
    table = box.table("t", **INT64S)
    for key in range(3):
        table.insert(key, key)
    with pytest.raises(tensoryard.InvalidArgumentError):
        yard.raw_ops.LookupTableInsertV2(table_handle=table.handle, keys=[1, 2], values=[1])
    staged = box.staging_map("m", {"x": "int64"})
    yard.checkpoint()
    with ThreadPoolExecutor() as pool:
        pool.submit(staged.pop, timeout=20)
        wait_until(lambda: scrape(daemon)["oldest_waiter_seconds"] > 0.05)
        seen = scrape(daemon)
        staged.put(1, {"x": 1})
    assert seen["ops_total LookupTableInsertV2 OK"] == 3
    assert seen["ops_total LookupTableInsertV2 INVALID_ARGUMENT"] == 1
    assert (
        seen["op_duration_seconds_count LookupTableInsertV2 false"]
        == seen["op_duration_seconds_bucket LookupTableInsertV2 false +Inf"]
        == 4
    )
    assert seen["calls_total Checkpoint OK"] == seen["checkpoints_total"] == seen["waiters"] == 1
    assert (seen["resources"], seen["queue_depth writes"], seen["memory_limit_bytes"]) == (
        2,
        0,
        1 << 30,
    )
    assert (
        0
        < seen["quota_used_bytes box"]
        <= seen["memory_used_bytes"]
        < seen["process_resident_memory_bytes"]
    )
    assert seen["journal_written_bytes_total"] > 0
    assert scrape(daemon)["waiters"] == scrape(daemon)["oldest_waiter_seconds"] == 0


def test_no_client_can_add_a_label(daemon, yard):
    def act(name):
        yard.container(name).table(name, **INT64S).insert(1, 1)
        _, error = yard._connection.execute([_framing.Op(name, {})], None)
        assert isinstance(error, tensoryard.UnimplementedError)
        return scrape(daemon)

    before, after = act("first"), act("second")
    assert before.keys() == after.keys()
    assert after["bad_requests_total"] == 2


def test_the_docs_the_alerts_and_the_dashboard_name_the_metrics_that_there_are(daemon, box):
    box.variable("v", 1)
    with Cluster("a", "--http=127.0.0.1:0") as cluster:
        pages = daemon.page, cluster.daemons[0].announced("status page")
        text = "".join(fetch(page + "/metrics")[1] for page in pages)
    served = set(re.findall(r"^# TYPE (\w+)", text, re.M))
    assert (
        set(re.findall(r"`((?:tensoryard|process)_\w+)", (ROOT / "docs/monitoring.md").read_text()))
        == served
    )
    assert (
        set(re.findall(r"tensoryard_\w+", (ROOT / "deploy/compose/alerts.yml").read_text()))
        < served
    )
    dashboard = (ROOT / "deploy/compose/dashboard.json").read_text().replace("_bucket", "")
    assert set(re.findall(r"(?:tensoryard|process)_\w+", dashboard)) < served


def test_it_is_alive_but_not_ready_while_it_recovers():
    with Daemon("--http=127.0.0.1:0") as daemon:
        page = daemon.announced("status page")
        table = tensoryard.connect(daemon.address).container().table("t", **INT64S)
        table.insert(np.arange(3_000_000), np.arange(3_000_000))
        daemon.stop()
        daemon.start(f"--http={page.removeprefix('http://')}", wait=False)
        wait_until(lambda: succeeds(lambda: fetch(page + "/healthz")))
        assert fetch(page + "/readyz") == (503, "the daemon is still recovering its data\n")
        assert fetch(page + "/healthz")[0] == fetch(page + "/metrics")[0] == 200
        daemon.wait_until_serving()
        assert fetch(page + "/readyz")[0] == 200


def test_bad_http_gets_a_refusal(daemon):
    def status(request):
        host, port = daemon.page.removeprefix("http://").split(":")
        with socket.create_connection((host, port), timeout=20) as connection:
            connection.sendall(request)
            return int(connection.recv(100).split()[1])

    assert (
        status(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999999\r\n\r\n") == 405
    )
    assert status(b"GET / HTTP/1.1\r\nX: " + b"x" * 33_000) == 431
    assert status(b"GET /../../etc/passwd HTTP/1.0\r\n\r\n") == 404
    assert status(b"GET /page/status.json?container=%ff%0a HTTP/1.0\r\n\r\n") == 400
    assert fetch(daemon.page + "/metrics", Host="rebound.example")[0] == 403
    assert fetch(daemon.page + "/metrics", Host="localhost:1")[0] == 200


def test_a_taken_http_port_is_a_clear_failure(daemon, tmp_path):
    taken = daemon.page.removeprefix("http://")
    result = run_server("--listen=127.0.0.1:0", f"--http={taken}", f"--data-dir={tmp_path}")
    assert (result.returncode, "choose another with --http" in result.stderr) == (1, True)


def test_json_logs_keep_names_as_text_and_tell_of_slow_ops():
    name = 'a "b" \\ {} %v \u2028 é'
    flags = "--log-format=json", "--log-level=info", "--slow-op-threshold=1e-9"
    with Daemon(*flags, stderr=subprocess.PIPE) as daemon:
        variable = tensoryard.connect(daemon.address).container("box").variable(name, 1)
        for _ in range(200):
            variable.read()
        daemon.process.terminate()
        lines = [json.loads(line) for line in daemon.process.communicate()[1].splitlines()]
    assert all(line.keys() == {"time", "level", "message"} for line in lines)
    slow = [line["message"] for line in lines if line["level"] == "warning"]
    assert re.fullmatch(
        r'slow op: ReadVariableOp on variable "box/a .*b.* \{\} %v .*" took [\d.]+ s, and gave OK',
        slow[1],
    )
    assert 10 <= len(slow) < 100


def test_the_page_leads_with_the_longest_wait_and_keeps_failed_transactions_apart():
    with Daemon("--http=127.0.0.1:0") as daemon, concurrent.futures.ThreadPoolExecutor(30) as pool:
        address = daemon.announced("status page") + "/page/status.json"
        box = tensoryard.connect(daemon.address).container("box")
        first = box.variable("first", 0)
        for name in ("a", "b"):
            other = box.variable(name, [1, 2])
            transaction = box.transaction()
            transaction.assign_add(first, 1)
            transaction.assign_add(other, [1, 2, 3])
            with pytest.raises(tensoryard.InvalidArgumentError), transaction:
                pass
        maps = [box.staging_map(f"m{i:02}", ["int64"]) for i in range(30, 0, -1)]
        for count, each in enumerate(maps, 1):
            pool.submit(each.pop, timeout=30)
            wait_until(lambda count=count: json.loads(fetch(address)[1])["waiters"] == count)
        report = json.loads(fetch(address)[1])
        for each in maps:
            each.put(1, [1])
    waiting = report["waiting_ops"]
    assert (waiting["total"], len(waiting["rows"]), waiting["rows"][0]["name"]) == (30, 24, "m30")
    failures = [(each["resource"], each["count"]) for each in report["failures"]]
    assert failures == [("", 1), ("", 1)]
