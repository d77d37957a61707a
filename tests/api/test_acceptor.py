"""The daemon's port, and the connections that it serves without gRPC's library."""

import contextlib
import random
import resource
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import tensoryard
from tensoryard._transport._endpoint import Endpoint
from tensoryard._transport._socket_stream import SocketStream, _frame, opening
from tensoryard.v1 import ops_pb2
from tests.support.credentials import Authority
from tests.support.polling import wait_until
from tests.support.raw_grpc import SERVICE, execute, request
from tools.daemon import Daemon

PATH = SERVICE + "ExecuteStream"
CREATE = request(
    {
        "op": "MutableHashTableV2",
        "attrs": {
            "key_dtype": {"dtype": "INT64"},
            "value_dtype": {"dtype": "INT64"},
            "shared_name": {"string_value": "t"},
        },
    }
)
TAKE = request({"op": "StagingMapTake", "inputs": {"map": {"resource": {"name": "m"}}}})


def place(daemon):
    host, port = daemon.address.split(":")
    return host, int(port)


def open_stream(daemon, path=PATH, token=""):
    stream = SocketStream(Endpoint(*place(daemon)), opening(daemon.address, path, token), 20)
    return contextlib.closing(stream)


def ask(stream, message):
    stream.send([message])
    return ops_pb2.ExecuteResponse.FromString(bytes(stream.receive(may_spin=False)))


def data(message, length=None):
    return _frame(0, 0, 1, struct.pack(">BI", 0, length or len(message)) + message)


def send_until_closed(daemon, sent, then_hang_up=False):
    with (
        socket.create_connection(place(daemon), 20) as connection,
        contextlib.suppress(ConnectionError),
    ):
        connection.sendall(sent)
        with contextlib.suppress(OSError):
            if then_hang_up:
                connection.shutdown(socket.SHUT_WR)
        while connection.recv(1 << 16):
            pass


def test_they_hold_no_threads_and_grpc_serves_those_beyond_the_limit():
    with Daemon("--memory-limit=128MiB") as daemon, contextlib.ExitStack() as stack:
        staged = tensoryard.connect(daemon.address).container().staging_map("m", ["int64"])
        idle = daemon.thread_count()
        streams = [stack.enter_context(open_stream(daemon)) for _ in range(300)]
        for tag, stream in enumerate(streams):
            assert ask(stream, request(tag=tag)) == ops_pb2.ExecuteResponse(tag=tag)
        for stream in streams:
            stream.send([TAKE])
        wait_until(lambda: staged.stats().waiting == len(streams))
        assert daemon.thread_count() < idle + 10
        # gRPC answers a method that it does not know with headers, and then stays connected.
        with socket.create_connection(place(daemon), 20) as beyond:
            beyond.sendall(opening(daemon.address, "/no/Such", "") + data(b""))
            heard = b""
            while b"grpc-status" not in heard:
                more = beyond.recv(1 << 16)
                assert more
                heard += more
        stack.close()
        wait_until(lambda: staged.stats().waiting == 0)


def test_it_needs_a_token_and_its_rights(tmp_path):
    tokens = {"admin": "a" * 32, "read": "r" * 32}
    (tmp_path / "tokens").write_text("".join(f"{r} {t} {r}:*\n" for r, t in tokens.items()))
    with Daemon(f"--tokens={tmp_path}/tokens") as daemon:
        for token in ("", "x" * 32):
            with open_stream(daemon, token=token) as stream, pytest.raises(ConnectionError):
                ask(stream, CREATE)
        with open_stream(daemon, token=tokens["read"]) as stream:
            assert not ask(stream, request(tag=1)).HasField("failure")
            assert ask(stream, CREATE).HasField("failure")
        yard = tensoryard.connect(daemon.address, token=tokens["admin"])
        assert not yard.containers()
        with open_stream(daemon, token=tokens["admin"]) as stream:
            assert not ask(stream, CREATE).HasField("failure")
        assert yard.containers()


def test_it_is_no_way_round_tls(tmp_path):
    with (
        Daemon(*Authority(tmp_path / "ca").server_flags()) as daemon,
        open_stream(daemon) as stream,
        pytest.raises(ConnectionError),
    ):
        ask(stream, CREATE)


@pytest.mark.parametrize(
    ("path", "rest"),
    [
        (SERVICE + "Execute", data(CREATE)),
        (PATH, data(CREATE, length=(1 << 20) + 1)),
        (PATH, data(b"\xff")),
        (PATH, data(request(cancel=True))),
        (PATH, _frame(0, 0, 1, b"\x01" + data(CREATE)[10:])),
        (PATH, b""),
    ],
    ids=["method", "size", "bytes", "cancel", "compressed", "silent"],
)
def test_one_that_breaks_the_rules_is_closed_and_changes_nothing(path, rest):
    with Daemon("--max-message-size=1MiB") as daemon:
        send_until_closed(daemon, opening(daemon.address, path, "") + rest)
        assert not tensoryard.connect(daemon.address).containers()


def test_a_request_out_of_turn_ends_the_one_that_waits():
    with Daemon() as daemon, open_stream(daemon) as stream:
        box = tensoryard.connect(daemon.address).container()
        staged = box.staging_map("m", ["int64"])
        stream.send([TAKE])
        wait_until(lambda: staged.stats().waiting == 1)
        with pytest.raises(ConnectionError):
            ask(stream, CREATE)
        wait_until(lambda: staged.stats().waiting == 0)
        with pytest.raises(tensoryard.NotFoundError):
            box.table("t")


def test_a_large_request_that_is_none_ends_its_call_alone():
    with Daemon("--max-message-size=32MiB") as daemon:
        with open_stream(daemon) as stream, pytest.raises(ConnectionError):
            ask(stream, b"\xff" * (20 << 20))
        with open_stream(daemon) as stream:
            large = ops_pb2.ExecuteRequest(tag=2, attachments=[bytes(20 << 20)])
            assert ask(stream, large.SerializeToString()).tag == 2


def test_damaged_bytes_leave_nothing_behind():
    chance = random.Random(1)
    with Daemon("--durability=memory") as daemon:
        steps = tensoryard.connect(daemon.address).container().variable("steps", 7)
        descriptors = daemon.descriptor_count()
        whole = opening(daemon.address, PATH, "") + _frame(6, 0, 0, bytes(8)) + data(TAKE)
        for _ in range(1000):
            damaged = bytearray(whole)
            for _ in range(chance.randint(1, 3)):
                damaged[chance.randrange(35, len(whole))] = chance.choice([0, 1, 4, 9, 128, 255])
            send_until_closed(daemon, damaged, then_hang_up=True)
        wait_until(lambda: daemon.descriptor_count() <= descriptors)
        assert steps.read() == 7


def test_requests_that_are_still_arriving_hold_limited_room_and_stop_no_other():
    with Daemon("--memory-limit=256MiB") as daemon, contextlib.ExitStack() as stack:
        for _ in range(2):  # Together they fill the buffers. A setting is acknowledged in turn.
            stream = stack.enter_context(open_stream(daemon))
            ask(stream, request())
            stream._socket.sendall(data(b"", length=16 << 20) + _frame(4, 0, 0))
            stream._read_control_frame()
        send_until_closed(daemon, opening(daemon.address, PATH, "") + data(b"", length=1 << 20))
        with open_stream(daemon) as stream:
            assert ask(stream, request(tag=1)).tag == 1
        large = tensoryard.connect(daemon.address).container().variable("v", np.ones(1 << 17))
        assert large.read().sum() == 1 << 17


def test_a_request_that_stalls_is_dropped_though_its_client_answers_pings():
    with Daemon("--client-timeout=2") as daemon, open_stream(daemon) as stream:
        stream._socket.sendall(data(b"", length=1 << 17))
        with pytest.raises(ConnectionError):
            stream.receive(may_spin=False)


@pytest.mark.slow
def test_requests_that_swell_when_parsed_do_not_add_up():
    with Daemon("--memory-limit=256MiB") as daemon, ThreadPoolExecutor(30) as pool:
        swelling = request({}) * 500_000

        def is_refused():
            # While its buffers are full the daemon drops such a stream, and clients try again.
            with contextlib.suppress(ConnectionError), open_stream(daemon) as stream:
                return "at most 4096 ops" in ask(stream, swelling).failure.message
            return False

        list(pool.map(wait_until, [is_refused] * 30))
        assert daemon.peak_resident_bytes() < 512 << 20


def test_connections_leave_descriptors_to_the_data_folder_and_wait_for_others(tmp_path):
    with Daemon(data_dir=tmp_path) as daemon, tensoryard.connect(daemon.address) as yard:
        variable = yard.container("box").variable("v", np.zeros(1 << 20, np.int8))
        most = 2 * daemon.descriptor_count() + 40
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (most, most))
        with contextlib.ExitStack() as stack:
            for _ in range(most):
                stack.enter_context(socket.create_connection(place(daemon)))
            wait_until(lambda: daemon.descriptor_count() >= most * 2 // 3)
            for _ in range(150):  # The database needs new files for this much.
                variable.assign_add(np.ones(1 << 20, np.int8))
        with grpc.insecure_channel(daemon.address) as channel:
            assert execute(channel, request(tag=3)).tag == 3


def test_a_name_is_served_on_all_its_addresses_or_on_none(tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 both\n127.0.0.2 both\n127.0.0.2 both\n")
    script = f'mount --bind {tmp_path}/hosts /etc/hosts && exec "$@"'
    launcher = "unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"
    two = {"RESOLV_MULTI": "on"}
    with Daemon(host="both", launcher=launcher, variables=two) as daemon:
        for host in ("127.0.0.1", "127.0.0.2"):
            assert not tensoryard.connect(f"{host}:{place(daemon)[1]}").containers()
    with socket.create_server(("127.0.0.2", 0)) as taken, pytest.raises(RuntimeError, match="1"):
        Daemon(host="both", port=taken.getsockname()[1], launcher=launcher, variables=two)
