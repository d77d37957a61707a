"""The client's decisions do not depend on its blocking I/O: here they run under asyncio."""

import ast
import asyncio
import signal
import time
from pathlib import Path

import grpc
import numpy as np

import tensoryard
from tensoryard import _protocol
from tensoryard._base._errors import Overdue
from tensoryard._protocol._cluster_caller import open_caller
from tensoryard._protocol._cluster_map import ClusterMap
from tensoryard._protocol._transport import CallError, Transport
from tensoryard._transport._grpcio import SERVICE
from tools.cluster import Cluster
from tools.daemon import Daemon


class AsyncioTransport(Transport):
    def __init__(self, address, is_one_daemon):
        super().__init__(address, uses_tls=False)
        self._channel = grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])

    def ask(self, method, request, seconds, wait_for_ready=False):
        async def call(stub):
            try:
                return await stub(request, timeout=seconds, wait_for_ready=wait_for_ready)
            except grpc.aio.AioRpcError as error:
                raise CallError(error.code(), error.details()) from None

        return asyncio.create_task(call(self._channel.unary_unary(SERVICE + method)))

    async def send(self, request, seconds, is_retry):
        return self.ask("Execute", b"".join(request), seconds)

    async def receive(self, sent, seconds):
        if not (await asyncio.wait([sent], timeout=seconds))[0]:
            raise Overdue
        return memoryview(sent.result())

    async def exchange(self, request, seconds, is_retry):
        return await self.receive(await self.send(request, seconds, is_retry), seconds)

    def cancel(self, sent):
        sent.cancel()

    async def sleep(self, seconds):
        await asyncio.sleep(seconds)

    def reconnect(self):
        pass

    def count_lost_connections(self):
        return 0

    def close(self):
        self.closed = True


class AsyncioMap(ClusterMap):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._lock = asyncio.Lock()

    def refresh_soon(self):
        self._refreshing = asyncio.create_task(self.refresh(5))

    async def refresh(self, seconds):
        asked = time.monotonic()
        async with self._lock:
            return await self._fetch(asked, seconds)


async def connect(address):
    return await open_caller(address, AsyncioTransport, AsyncioMap, 60, 10)


def test_concurrent_writes_apply_once_through_a_restart():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        counter = yard.container().variable("counter", 0)
        add = counter._update("AssignAddVariableOp", 1).op

        async def work(caller):
            for _ in range(40):
                assert (await caller.execute([add], None)).error is None

        async def main():
            caller = await connect(daemon.address)
            workers = asyncio.gather(*(work(caller) for _ in range(10)))
            await asyncio.sleep(0.02)
            daemon.stop()
            await asyncio.sleep(0.1)
            daemon.start()
            await workers
            assert caller._outages > 0

        asyncio.run(main())
        assert counter.read() == 400


def test_ops_are_split_among_shards_and_follow_a_failover():
    with Cluster("aab") as cluster, tensoryard.connect(cluster.address) as yard:
        table = yard.container().table("t", key_dtype="int64", value_dtype="int64", sharded=True)
        keys = np.arange(100)
        table.insert(keys, keys * 2)
        find = table._find(keys, None, None, None, None).op

        async def main():
            caller = await connect(cluster.address)
            before = await caller.execute([find], None)
            assert all(caller.cluster_map().routes.primaries)
            cluster.primary("a").stop(signal.SIGTERM)
            for reply in (before, await caller.execute([find], None)):
                np.testing.assert_array_equal(reply.outputs[0][0], keys * 2)

        asyncio.run(main())


def test_the_protocol_imports_no_io():
    for path in Path(_protocol.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                names = f"{getattr(node, 'module', '')}.".split(".")[:2] + [
                    each.name for each in node.names
                ]
                assert not {"_transport", "socket", "threading", "_threads", "asyncio"} & set(
                    names
                ), path
        assert "time.sleep" not in path.read_text(), path
