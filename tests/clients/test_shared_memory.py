"""Shared memory and Unix sockets: when clients use them, and what a client can do to its area."""

import contextlib
import mmap
import os
import random
import re
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tensoryard
from tensoryard._protocol import _framing
from tensoryard._transport import _shared_area
from tensoryard._transport._endpoint import Endpoint
from tensoryard._transport._socket_stream import _RING, SocketStream, opening
from tests.support.credentials import token_of, write_tokens
from tests.support.daemons import IDLE_AREA_BYTES, fetch, freeze, run_server
from tests.support.polling import wait_until
from tests.support.raw_grpc import SERVICE
from tests.support.relay import Relay
from tools.daemon import BIN, Daemon, clean_environment

pytestmark = pytest.mark.skipif(not _shared_area.IS_SUPPORTED, reason="this client uses no areas")

MIB = 1 << 20
FLAGS = "--shared-memory=on", "--http=127.0.0.1:0", "--memory-limit=1GiB"


@pytest.fixture
def daemon():
    with Daemon(*FLAGS) as running:
        running.page = running.announced("status page")
        yield running


@pytest.fixture
def yard(daemon):
    with tensoryard.connect(daemon.address) as client:
        yield client


def metric(daemon, name):
    found = re.search(rf"^tensoryard_{name} (\S+)", fetch(daemon.page + "/metrics")[1], re.M)
    return float(found[1])


def area_count(daemon):
    return Path(f"/proc/{daemon.process.pid}/maps").read_text().count("memfd:tensoryard")


def filled_table(yard, rows=4096):
    table = yard.container("box").table(
        "t", key_dtype="int64", value_dtype="int64", value_shape=[32]
    )
    table.insert(np.arange(rows), expected(np.arange(rows)))
    for _ in range(2):  # Enough calls for the connection to have got its area.
        len(table)
    return table


def expected(keys):
    return keys[:, None] * 100 + np.arange(32)


def encode(op):
    return _framing.encode_request([op], b"", 1 << 30, 0)


def find_op(table, keys):
    return table._find(keys, None, None, None, None).op


def plain_stream(address, token=""):
    """Has had one reply, and so the daemon's offer."""
    start = opening("localhost", SERVICE + "ExecuteStream", token)
    stream = SocketStream(Endpoint.of(address), start, 20)
    stream.send([b""])
    stream.receive(may_spin=False)
    return stream


def shared_stream(address, grant=MIB):
    stream = plain_stream(address).take_up_offer(20)
    # An attachment that no op uses. The area then has room for as much.
    stream.send([_framing._attachment_prefix(grant), bytes(grant)])
    stream.receive(may_spin=False)
    assert stream._area._words[_shared_area._GRANTED_BYTES] > grant
    return contextlib.closing(stream)


def greet(offer):
    """Returns a socket that has asked for an area, and the area's file."""
    _, name, ticket, proof = offer.split(b" ")
    opened = Endpoint("\0" + name.decode(), 0).connect(20)
    opened.sendall(_shared_area._GREETING + ticket)
    answer, (file,), _, _ = socket.recv_fds(opened, 100, 1)
    assert answer == proof
    return opened, file


def test_messages_of_any_size_come_out_right_and_stay_the_callers_own(daemon, yard):
    table, chance = filled_table(yard), np.random.default_rng(1)
    sizes = [0, 1, 70_000, *(2 ** chance.uniform(0, 15, 150)).astype(int)]
    asked = [chance.integers(0, 4096, size) for size in sizes]
    results = [table.find(keys) for keys in asked]
    assert (area_count(daemon), metric(daemon, "shared_memory_bytes") > 0) == (1, True)
    with yard.batch() as batch:
        several = [batch.find(table, keys) for keys in asked[3:20]]
    yard.close()
    for keys, rows in zip(
        asked + asked[3:20], results + [r.result() for r in several], strict=True
    ):
        assert np.array_equal(rows, expected(keys))
        assert rows.flags.aligned
        rows += 1


def test_a_forked_child_leaves_the_parents_area_alone(yard):
    script = f"""
import os, numpy as np, tensoryard
table = tensoryard.connect({yard.address!r}).container("box").table("t")
kept = [table.find(np.arange(1000)) for _ in range(5)]
if (child := os.fork()) == 0:
    assert "memfd:tensoryard" not in open("/proc/self/maps").read()
    kept[-1][:] = 0
for step in range(300):
    keys = np.arange(1000) + (step if child else 2000)
    assert (table.find(keys)[:, 0] == keys * 100).all()
if child:
    assert os.wait()[1] == 0 and (kept[-1] == kept[0]).all()
"""
    filled_table(yard)
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_memory_counts_shrinks_when_idle_and_goes_with_its_client(daemon, yard):
    table = filled_table(yard)
    for name in ("shared_memory_bytes", "memory_used_bytes"):
        wait_until(lambda name=name: table.find(np.arange(20_000)).nbytes < metric(daemon, name))
    wait_until(lambda: metric(daemon, "shared_memory_bytes") == IDLE_AREA_BYTES)
    assert np.array_equal(table.find(np.arange(4096)), expected(np.arange(4096)))
    yard.close()
    wait_until(lambda: (area_count(daemon), metric(daemon, "shared_memory_bytes")) == (0, 0))


def test_an_idle_daemon_does_not_spin(daemon, yard):
    def seconds_used():
        fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")

    table = filled_table(yard, rows=10)
    for _ in range(1000):
        table.find(1)
    before = seconds_used()
    time.sleep(1)
    assert seconds_used() - before < 0.2


def test_a_client_keeps_to_tcp_behind_a_port_forward_or_if_the_daemon_says_so(daemon):
    with (
        contextlib.closing(Relay(daemon.address)) as relay,
        tensoryard.connect(relay.address) as yard,
    ):
        filled_table(yard)
        assert (area_count(daemon), relay.our_connections) == (0, 1)
    with Daemon("--shared-memory=off") as other, tensoryard.connect(other.address) as yard:
        filled_table(yard)
        assert area_count(other) == 0


def test_a_program_that_has_taken_the_sockets_name_gets_no_token(daemon):
    stream = plain_stream(daemon.address, token="secret")
    port, _, ticket, proof = stream.offer.split(b" ")
    name, heard = f"squatter-{os.getpid()}", []
    stream.offer = b" ".join([port, name.encode(), ticket, proof])

    def answer():
        with squatter.accept()[0] as client, open(os.memfd_create("area"), "wb") as file:
            file.truncate(MIB)
            heard.append(client.recv(1000))
            socket.send_fds(client, [b"0" * len(proof)], [file.fileno()])
            heard.append(client.recv(1000))

    with (
        contextlib.closing(stream),
        socket.create_server("\0" + name, family=socket.AF_UNIX) as squatter,
    ):
        (thread := threading.Thread(target=answer)).start()
        assert stream.take_up_offer(20) is stream
        thread.join()
    assert heard == [_shared_area._GREETING + ticket, b""]


def test_an_area_gives_no_rights_and_a_revoked_token_ends_its_use(tmp_path):
    flag = write_tokens(tmp_path / "tokens", root="admin:*", reader="read:*")
    with Daemon(*FLAGS, flag) as daemon:
        with contextlib.closing(plain_stream(daemon.address, token_of("root"))) as stream:
            stream._opening = opening("localhost", SERVICE + "ExecuteStream", "wrong")
            with contextlib.closing(stream.take_up_offer(20)) as shared:
                assert shared._area._words[_shared_area._GRANTED_BYTES] == 0
                shared.send([b""])
                with pytest.raises(ConnectionError):
                    shared.receive(may_spin=False)
        filled_table(tensoryard.connect(daemon.address, token=token_of("root")))
        table = (
            tensoryard.connect(daemon.address, token=token_of("reader")).container("box").table("t")
        )
        assert [len(table) for _ in range(4)] == [4096] * 4
        with pytest.raises(tensoryard.PermissionDeniedError):
            table.remove([1])
        write_tokens(tmp_path / "tokens", root="admin:*")

        def is_refused():
            try:
                return not len(table)
            except tensoryard.UnauthenticatedError:
                return True

        wait_until(is_refused)


def test_a_new_area_is_empty_and_cannot_be_resized(daemon, yard):
    filled_table(yard).find(np.arange(4096))
    yard.close()
    with contextlib.closing(plain_stream(daemon.address)) as stream:
        opened, file = greet(stream.offer)
    with opened, open(file, "r+b") as area:
        for size in (0, 1 << 30):
            with pytest.raises(PermissionError):
                area.truncate(size)
        assert not np.frombuffer(area.read(), np.uint8).any()


def test_a_client_that_is_dropped_keeps_no_pages(daemon, yard):
    table = filled_table(yard)
    with shared_stream(daemon.address) as stream:
        stream.send(encode(find_op(table, np.arange(1, 4096))))
        stream.receive(may_spin=False)
        data = np.frombuffer(stream._area._memory, np.uint8, offset=mmap.PAGESIZE)
        assert data.any()
        stream.interrupt()
        wait_until(lambda: not data.any())


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_client_that_dies_or_freezes_in_its_calls_holds_nobody_up(daemon, yard, fault):
    table = filled_table(yard)
    script = f"""
import itertools, numpy as np, tensoryard
table = tensoryard.connect({yard.address!r}).container("box").table("t")
for step in itertools.count():
    table.insert(np.arange(5000, 6000), np.full((1000, 32), step))
    step == 20 and print(flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        client.send_signal(fault)
        assert len(np.unique(table.find(np.arange(5000, 6000), timeout=20))) == 1
        table.remove(np.arange(5000, 6000), timeout=20)
        client.kill()
    wait_until(lambda: area_count(daemon) == 1)


def test_a_request_that_is_rewritten_during_its_call_is_journaled_as_it_was_applied(daemon, yard):
    table = filled_table(yard, rows=10)
    keys = np.arange(20_000)
    with shared_stream(daemon.address) as stream:
        # Within the values, whose attachment makes up most of each request.
        middle = np.frombuffer(stream._area._memory, np.uint8)[100_000:200_000]
        for part in np.split(keys, 20):
            freeze(daemon.process)
            stream.send(encode(table._insert(part, expected(part)).op))
            middle += 1
            daemon.process.send_signal(signal.SIGCONT)
            while stream._is_in_area and not stream._area.has_reply():
                middle |= 1
                middle += 2
            assert _framing.decode_reply(stream.receive(may_spin=False)).error is None
    applied = table.find(keys)
    assert not np.array_equal(applied, expected(keys))
    daemon.restart()
    assert np.array_equal(table.find(keys), applied)


def test_a_client_that_scribbles_on_its_area_harms_only_itself(daemon, yard):
    table, chance = filled_table(yard), random.Random(1)
    request = encode(find_op(table, np.arange(500)))
    for _ in range(150):
        with shared_stream(daemon.address, grant=20_000) as stream, contextlib.suppress(OSError):
            words = stream._area._bytes.cast("I")
            for _ in range(10):
                stream._area.post(request, sum(map(len, request)))
                stream._send_all(_RING)
                for _ in range(chance.randrange(30)):
                    place = chance.choice([0, 1, 16, 32, *range(48, 60), *range(1024, 2100, 23)])
                    words[place] = chance.getrandbits(chance.choice([1, 8, 15, 25, 32]))
    assert np.array_equal(table.find(np.arange(4096)), expected(np.arange(4096)))
    yard.close()
    wait_until(lambda: (area_count(daemon), metric(daemon, "shared_memory_bytes")) == (0, 0))


def test_calls_time_out_and_apply_once_as_they_do_over_tcp(daemon, yard):
    steps = yard.container().variable("steps", 0)
    for _ in range(3):
        for _ in range(20):
            steps.assign_add(1)
        assert area_count(daemon) == 1
        freeze(daemon.process)
        with pytest.raises(tensoryard.DeadlineExceededError):
            steps.read(timeout=0.2)
        daemon.restart()
    assert steps.read() == 60


@pytest.mark.parametrize("shares", ["on", "off"])
def test_a_unix_socket_serves_every_kind_of_call_through_a_restart(tmp_path_factory, shares):
    path = tmp_path_factory.mktemp("s") / "yard"
    with Daemon(f"--shared-memory={shares}", path=path) as daemon:
        assert (daemon.address, stat.S_IMODE(path.stat().st_mode)) == (f"unix:{path}", 0o666)
        with tensoryard.connect(f"unix://{path}") as yard:
            table = filled_table(yard)
            assert area_count(daemon) == (shares == "on")
            yard.container("box").backup(path.with_name("backup"))
            daemon.restart()
            assert np.array_equal(table.find(np.arange(4096)), expected(np.arange(4096)))
        command = [BIN / "tensoryard", "--address", daemon.address, "ls"]
        assert b"box" in subprocess.check_output(command, env=clean_environment())
        second = run_server(f"--listen=unix:{path}", f"--data-dir={path}-data")
        assert (second.returncode, "the path is in use" in second.stderr) == (1, True)
        assert daemon.stop(signal.SIGTERM) == 0
        assert not path.exists()


def test_a_file_in_the_way_of_a_unix_socket_is_kept(tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "notes"
    path.write_text("mine")
    assert run_server(f"--listen=unix:{path}", f"--data-dir={path}-data").returncode == 1
    assert path.read_text() == "mine"
    for flags in (["--listen=unix:"], ["--listen=unix:" + "x" * 108]):
        assert "1 to 107 bytes" in run_server(*flags).stderr


def test_interrupts_leak_no_area(yard):
    script = f"""
import gc, os, random, signal, tensoryard
class Interrupt(BaseException): pass
def interrupt(*_):
    global is_armed
    is_armed = False
    raise Interrupt
def area_files():
    with os.scandir("/proc/self/fd") as entries:
        return sum("memfd:tensoryard" in os.path.realpath(each) for each in entries)
signal.signal(signal.SIGALRM, interrupt)
table = tensoryard.connect({yard.address!r}).container("box").table("t")
for _ in range(600):
    try:
        is_armed = True
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 1e-3))
        while is_armed:
            table.find(1)
    except Interrupt:
        pass
gc.collect()
print(area_files())
"""
    filled_table(yard, rows=10)
    # Python cannot guard the instant between entering a `finally` and closing the file.
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 15
