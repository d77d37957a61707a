"""The status page in headless Chromium. It leaves its screenshots in out/screenshots."""

import contextlib
import itertools
import threading
import time

import numpy as np
import pytest
from selenium import webdriver
from sklearn.datasets import load_diabetes

import tensoryard
from tensoryard import data
from tests.support.credentials import token_of, write_tokens
from tests.support.polling import wait_until
from tools.cluster import Cluster
from tools.daemon import ROOT, Daemon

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
