"""The status page in headless Chromium. It leaves its screenshots in out/screenshots."""

import concurrent.futures
import contextlib
import itertools
import json
import os
import threading
import time

import grpc
import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from sklearn.datasets import load_diabetes

import tensoryard
from tensoryard import data
from tests.support.credentials import token_of, write_tokens
from tests.support.daemons import fetch
from tests.support.polling import succeeds, wait_until
from tools.cluster import Cluster
from tools.daemon import ROOT, Daemon
from tools.ports import free_port

MARKUP = (
    "<img src=x onerror=\"document.title='run'\"></td><script>document.title='run'</script>&amp;"
)


@pytest.fixture
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = "/usr/bin/chromium"
    for flag in (
        "headless",
        "no-sandbox",
        "disable-gpu",
        "disable-quic",
        "no-first-run",
        "no-proxy-server",
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
        "hide-scrollbars",
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService("/usr/bin/chromedriver")) as driver:
        driver.set_window_size(1280, 900)
        yield driver


def text(browser, place):
    return browser.execute_script("return document.querySelector(arguments[0]).textContent", place)


def count(browser, selector):
    return browser.execute_script("return document.querySelectorAll(arguments[0]).length", selector)


def rows(browser, place):
    script = (
        "return [...document.querySelectorAll(arguments[0])]"
        ".map(row => [...row.cells].map(cell => cell.textContent))"
    )
    return browser.execute_script(script, f"{place} tr[data-key]")


def wait_for(browser, place, *words):
    wait_until(lambda: all(word in text(browser, place) for word in words))


@contextlib.contextmanager
def watched(browser, *flags):
    """A daemon whose page is open, and its container "box"."""
    with Daemon("--http=127.0.0.1:0", *flags) as daemon, tensoryard.connect(daemon.address) as yard:
        daemon.page = daemon.announced("status page")
        browser.get(daemon.page)
        yield daemon, yard.container("box")
        assert [line for line in browser.get_log("browser") if line["source"] != "network"] == []


def photograph(browser, name):
    (ROOT / "out/screenshots").mkdir(exist_ok=True)
    browser.set_window_size(1280, browser.execute_script("return document.body.scrollHeight") + 150)
    browser.save_screenshot(ROOT / f"out/screenshots/{name}.png")


@contextlib.contextmanager
def traffic(yard):
    random, stop = np.random.default_rng(1), threading.Event()
    ads, agents = yard.container("ads"), yard.container("agents")
    users = ads.table("users", key_dtype="int64", value_dtype="float32", value_shape=[64])
    users.replace(np.arange(400_000), np.ones((400_000, 64), np.float32))
    patients = load_diabetes(scaled=False)
    ads.quantile_stream("patients", ["age", "bmi", "blood pressure", "progression"]).add(
        np.column_stack([patients.data[:, [0, 2, 3]], patients.target])
    )
    rollouts = agents.staging_map("rollouts", {"observations": "float32"}, capacity=500)
    episodes = iter(agents.dataset("episodes", data.range(4000)).read("learner"))

    def work():
        for turn in itertools.takewhile(lambda _: not stop.wait(0.005), itertools.count()):
            users.find(random.integers(0, 400_000, 256))
            next(episodes, None)
            if turn % 600 < 400 and len(rollouts) < 400:
                rollouts.put(turn, {"observations": np.ones(5000, np.float32)})
            if turn % 2 and len(rollouts):
                rollouts.take().ack()

    worker = threading.Thread(target=work)
    worker.start()
    try:
        yield
    finally:
        stop.set()
        worker.join()


def test_it_shows_a_busy_daemon_and_follows_it(browser):
    with Daemon("--http=127.0.0.1:0", "--memory-limit=1GiB", "--quota=ads=512MiB") as daemon:
        page = daemon.announced("status page")
        with traffic(tensoryard.connect(daemon.address)):
            browser.get(page)
            wait_until(lambda: "Acknowledged" in text(browser, "#jobs"))
            first = text(browser, "#jobs")
            time.sleep(12)
            assert "of 4,000" in first != text(browser, "#jobs")
            assert "ads/users" in text(browser, "#resources")
            assert "400,000" in text(browser, "#resources")
            assert "512 MiB" in text(browser, "#quotas")
            assert "LookupTableFindV2" in text(browser, "#ops")
            assert count(browser, "#charts path[d*=L]") == 6
            assert count(browser, "#maps path[d*=L]") == 3
            assert count(browser, "#features rect") == 80
            photograph(browser, "busy")
        loaded = browser.execute_script(
            "return performance.getEntriesByType('resource').map(each => each.name)"
        )
        assert {name.startswith(page) for name in loaded} == {True}
        assert browser.get_log("browser") == []
        browser.execute_script("document.querySelector('#containers a').click()")
        wait_until(lambda: "resources of ads" in text(browser, "#about"))
        assert "agents" not in text(browser, "#resources")
        daemon.stop()
        wait_until(lambda: "out of date" in text(browser, "#problem"))


def test_names_stay_text_and_odd_values_draw(browser, tmp_path):
    tokens = write_tokens(tmp_path / "tokens", root="admin:*", guest="read:box")
    with Daemon("--http=127.0.0.1:0", tokens) as daemon:
        yard = tensoryard.connect(daemon.address, token=token_of("root"))
        yard.container("hidden").variable("v", 1)
        box = yard.container("box")
        box.variable(MARKUP + "x" * 300, 1)
        box.staging_map(MARKUP, {MARKUP: "int64"})
        stream = box.quantile_stream(MARKUP, [MARKUP, "constant", "infinite", "empty", "vast"])
        stream.add([[1, 5, np.inf, np.nan, -1e308], [2, 5, np.inf, np.nan, 1e308]])
        list(box.dataset(MARKUP, data.range(3)).read(MARKUP))
        browser.get(daemon.announced("status page").replace("//", f"//guest:{token_of('guest')}@"))
        wait_until(lambda: text(browser, "#resources"))
        for place, times in (("#resources", 4), ("#maps", 1), ("#features", 6), ("#jobs", 2)):
            assert text(browser, place).count(MARKUP) >= times, place
        assert (browser.title, count(browser, "main img, main script")) == ("tensoryard", 0)
        assert "hidden" not in text(browser, "main")
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
        assert browser.get_log("browser") == []
        photograph(browser, "markup")


def test_it_shows_the_cluster_and_follows_a_failover(browser):
    with Cluster("aabb", "--etcd-lease=2", "--http=127.0.0.1:0") as cluster:
        primary, (standby,) = cluster.primary("a"), cluster.with_role("a", "in_sync")
        tensoryard.connect(cluster.address).container("ads").table(
            "users", key_dtype="int64", value_dtype="float32", sharded=True
        ).insert(np.arange(1000), np.ones(1000, np.float32))
        browser.get(standby.announced("status page"))
        wait_until(lambda: text(browser, "#cluster").count("512") >= 2)
        assert f"{standby.address} (this one)in sync" in text(browser, "#cluster")
        assert count(browser, "#cluster tr") == 5
        photograph(browser, "cluster")
        primary.stop()
        wait_until(lambda: "(this one)primary" in text(browser, "#cluster"))
        cluster.etcd.stop()
        wait_until(lambda: "has no lease" in text(browser, "#problem"))


def test_an_empty_daemon_gives_its_address_and_code_that_works(browser):
    with watched(browser) as (daemon, _):
        wait_for(browser, "#start", daemon.address)
        exec(text(browser, "#start pre"), {})
        wait_for(browser, "#resources", "demo/steps")
        assert (text(browser, "#start"), text(browser, "#failures")) == ("", "")


def test_thousands_of_resources_are_searched_sorted_and_paged(browser):
    with watched(browser) as (_, box):
        for i in range(3000):
            box.variable(f"v{i:04}", np.zeros(9000 if i == 2222 else 1))
        box.staging_map("zebra", ["int64"])
        wait_for(browser, "#resources", "3,001 resources, page 1 of 61")
        assert "box/zebra" in text(browser, "#maps")
        browser.find_element(By.LINK_TEXT, "Next").click()
        wait_for(browser, "#resources", "page 2 of 61", "v0050")
        Select(browser.find_element(By.NAME, "order")).select_by_value("memory")
        wait_until(lambda: rows(browser, "#resources")[0][0] == "box/v2222")
        browser.find_element(By.NAME, "search").send_keys("V123")
        wait_until(lambda: len(rows(browser, "#resources")) == 10)
        browser.find_element(By.LINK_TEXT, "box/v1234").click()
        wait_for(browser, "#details", "box/v1234", "A variable of float64[1].")


def test_failures_show_as_far_as_the_token_allows(browser, tmp_path):
    rights = {"root": "admin:*", "ads": "write:ads", "search": "write:search"}
    with Daemon("--http=127.0.0.1:0", write_tokens(tmp_path / "tokens", **rights)) as daemon:
        page = daemon.announced("status page")
        ads, search = (
            tensoryard.connect(daemon.address, token=token_of(name)).container(name)
            for name in ("ads", "search")
        )
        closed, gone = ads.staging_map("m", ["int64"]), ads.variable("gone", 1)
        closed.close()
        assert list(closed) == []
        with pytest.raises(tensoryard.InvalidArgumentError):
            ads.variable("v", [1, 2]).assign_add([1, 2, 3])
        gone.delete()
        for _ in range(300):
            with pytest.raises(tensoryard.NotFoundError):
                gone.read()
        with pytest.raises(tensoryard.NotFoundError):
            search.table("secret")
        del rights["search"]
        write_tokens(tmp_path / "tokens", **rights)
        wait_until(lambda: not succeeds(search.resources))

        browser.get(page.replace("//", f"//root:{token_of('root')}@"))
        wait_for(browser, "#failures", "UNAUTHENTICATED", "no longer does", "search/secret")
        photograph(browser, "failures")
        browser.find_element(By.NAME, "search").send_keys("ads/m")
        wait_until(lambda: len(rows(browser, "#resources")) == 1)
        browser.get(page.replace("//", f"//ads:{token_of('ads')}@"))
        wait_for(browser, "#failures", "ads/gone")
        looping, rare, *others = rows(browser, "#failures")
        assert {row[1] for row in others} <= {"ads/gone"}
        assert (looping[:3], looping[5]) == (["ReadVariableOp", "ads/gone", "NOT_FOUND"], "300")
        assert 'variable "ads/gone"' in looping[3]
        assert f"process {os.getpid()}" in looping[4]
        assert rare[:3] == ["AssignAddVariableOp", "ads/v", "INVALID_ARGUMENT"]
        failed = {row[0]: row[5] for row in rows(browser, "#ops") if row[5] != "0"}
        assert failed == {"ReadVariableOp": "300", "AssignAddVariableOp": "1"}


def test_it_says_who_waits_for_what(browser):
    with watched(browser) as (_, box), concurrent.futures.ThreadPoolExecutor() as pool:
        unscored = box.staging_map("unscored", {"tokens": "int64", "reward": "float32"})
        unscored.put(1, {"tokens": 5})
        full = box.staging_map("full", ["int64"], capacity=1)
        full.put(1, [1])
        old = box.staging_map("old", {"a": "int64", "b": "int64"}, expire_after=0.05)
        old.put(1, {"a": 1})
        bad = box.staging_map("bad", ["int64"], max_attempts=1)
        bad.put(1, [1])
        bad.take(lease=0.05)
        bad.close()
        waits = pool.submit(unscored.pop, timeout=60), pool.submit(full.put, 2, [2], timeout=60)
        try:
            wait_until(lambda: len(rows(browser, "#waiting")) == 2)
            producer, consumer = sorted(rows(browser, "#waiting"))
            assert (producer[0], "room" in producer[2]) == ("box/full", True)
            assert (consumer[0], "reward" in consumer[2]) == ("box/unscored", True)
            assert consumer[3] == f"process {os.getpid()}" or "127.0.0.1" in consumer[3]
            wait_until(lambda: max(rows(browser, "#waiting"))[4] != consumer[4])
            wait_for(browser, "#maps", "closed, 1 failed", "open, 1 expired")
            photograph(browser, "waiting")
        finally:
            unscored.put(1, {"reward": 1})
            full.pop()
        for wait in waits:
            wait.result()
        wait_until(lambda: rows(browser, "#waiting") == [])


def test_the_unfinished_job_comes_first(browser):
    with watched(browser) as (_, box):
        dataset = box.dataset("d", data.range(1000))
        for i in range(11):
            list(dataset.read(f"job {i}"))
        reader = iter(dataset.read("unfinished"))
        next(reader)
        wait_for(browser, "#jobs", "8 of 12 jobs")
        first, *others = rows(browser, "#jobs")
        assert (first[1], [row[-1] for row in others]) == ("unfinished", ["finished"] * 7)


def test_the_banner_stays_in_view(browser):
    with watched(browser, "--quota=box=4MiB") as (daemon, box):
        with pytest.raises(tensoryard.ResourceExhaustedError):
            [box.variable(f"v{i}", np.zeros(8000)) for i in range(100)]
        wait_for(browser, "#problem", "The quota of box is nearly full", "was refused")
        browser.execute_script("scrollTo(0, document.body.scrollHeight)")
        daemon.stop()
        wait_for(browser, "#problem", "out of date")
        script = "return [scrollY, document.querySelector('#problem').getBoundingClientRect().top]"
        scrolled, top = browser.execute_script(script)
        assert (scrolled > 1000, 0 <= top < 50) == (True, True)


def test_a_narrow_window_keeps_its_scroll_position_its_selection_and_live_figures(browser):
    with watched(browser) as (_, box):
        browser.set_window_size(500, 700)
        table = box.table("t" * 300, key_dtype="int64", value_dtype="int64")
        with pytest.raises(tensoryard.NotFoundError):
            box.table("u" * 300)
        wait_for(browser, "#resources", "int64")
        script = """
            const scroller = document.querySelector("#resources .table");
            scroller.scrollLeft = 120;
            getSelection().selectAllChildren(scroller.querySelectorAll("td")[1]);
        """
        browser.execute_script(script)
        box.variable("first", 0)
        table.insert(range(777), range(777))
        wait_for(browser, "#resources", "777", "box/first")
        script = """return [
            document.querySelector("#resources .table").scrollLeft,
            getSelection().toString(),
            document.documentElement.scrollWidth <= innerWidth,
        ]"""
        assert browser.execute_script(script) == [120, "table", True]


def test_large_seeds_restarts_and_flushed_streams_show_truly(browser):
    with watched(browser) as (daemon, box):
        layout = {"key_dtype": "int64", "value_dtype": "float32"}
        table = box.table("t", **layout, initializer=tensoryard.Normal(seed=2**62 + 1))
        stream = box.quantile_stream("s", ["age"])
        stream.add(np.arange(1000.0)[:, None])
        stream.flush(4)
        wait_for(browser, "#resources", f"seed {2**62 + 1}")
        wait_for(browser, "#features", "flushed into 4 buckets", "999")
        for _ in range(500):
            table.find(1)
        wait_for(browser, "#ops", "500")
        # The page polls only while it is shown, so it sees a longer uptime after the restart.
        hide = (
            "Object.defineProperty(document, 'hidden', {value: arguments[0], configurable: true})"
        )
        browser.execute_script(hide, True)
        uptime = json.loads(fetch(daemon.page + "/page/status.json")[1])["uptime"]
        daemon.restart(f"--http={daemon.page.removeprefix('http://')}")
        table.find(1)
        time.sleep(uptime + 1)
        browser.execute_script(hide, False)
        wait_until(lambda: "500" not in [row[4] for row in rows(browser, "#ops")])
        assert "-" not in text(browser, "#charts") + text(browser, "#ops")


def test_it_shows_snapshots_models_replay_buffers_workers_and_the_disk_tier(browser):
    with watched(browser) as (daemon, box):
        worker = f"127.0.0.1:{free_port()}"
        with grpc.insecure_channel(daemon.address) as channel:
            heartbeat = channel.unary_unary("/tensorflow.data.DispatcherService/WorkerHeartbeat")
            heartbeat(b"\x0a" + bytes([len(worker)]) + worker.encode())  # Field 1 is the address.
        wait_for(browser, "#workers", worker)
        layout = {"key_dtype": "int64", "value_dtype": "float32", "value_shape": 64}
        table = box.table("t", **layout, memory_bytes=1 << 20)
        table.insert(range(20_000), np.ones((20_000, 64), np.float32))
        table.find([1, 2, 3, -1])
        for _ in range(7):
            box.model("policy").publish({"w": np.zeros(256, np.float32)})
        box.replay_buffer("steps", {"reward": "float32"}, capacity=100).add({"reward": [1, 2]})
        box.snapshot("noon")
        wait_for(browser, "#snapshots", "noon")
        assert rows(browser, "#models")[0][:4] == ["box/policy", "7", "1", "1 KiB"]
        assert rows(browser, "#replay")[0][:2] == ["box/steps", "2 of 100"]
        wait_until(lambda: rows(browser, "#tables")[0][5].endswith("MiB"))
        assert rows(browser, "#tables")[0][1:4:2] == ["20,000", "75%"]
        assert "undefined" not in text(browser, "main")
        photograph(browser, "kinds")
