import contextlib
import socket
import subprocess
import time
import urllib.error
import urllib.request

import numpy as np

import tensoryard
from tools.daemon import BIN, clean_environment

DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "string"),
]


def random_array(random, dtype, shape):
    """Any bits at all, so NaNs, infinities and bytes that are not UTF-8 too."""
    count = int(np.prod(shape))
    if dtype == "string":
        return strings([random.bytes(random.integers(0, 6)) for _ in range(count)]).reshape(shape)
    if dtype == "bool":
        return np.asarray(random.random(shape) < 0.5)
    return (
        np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype).reshape(shape).copy()
    )


def strings(items):
    return np.array(items, object)


def bits(array):
    """Equal only for arrays that are the same in dtype, shape and every bit."""
    array = np.asarray(array, object if isinstance(array, bytes) else None)
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes()


def contents(table):
    """A table's rows by key, bit for bit."""
    keys, values = table.export()
    rows = {repr(key): bits(values[i : i + 1]) for i, key in enumerate(keys.tolist())}
    assert len(rows) == len(keys)
    return rows


def with_slots(table):
    """A table's keys, rows and slots in order, bit for bit."""
    keys, *columns = table.export_with_slots()
    return [bits(column[np.argsort(keys)]) for column in (keys, *columns)]


def wait_until(condition):
    give_up = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.01)


def tuples(staged):
    """A map's tuples by state and key, bit for bit."""
    return {
        (state, item.key): (item.attempts, {name: bits(array) for name, array in item.items()})
        for state in ("incomplete", "ready", "leased", "failed")
        for item in staged.scan(state)
    }


def distribution(stream):
    quantiles = stream.quantiles(np.linspace(0, 1, 101))
    return list(map(bits, [quantiles, *vars(stream.stats()).values(), *stream.boundaries()]))


def everything(container):
    """Each resource's spec and contents, bit for bit."""
    found = {}
    for info in container.resources():
        name, kind = info.handle.name, info.handle.kind
        state = {key: value for key, value in info.state.items() if key not in ("shard", "slot")}
        if kind == "variable":
            found[name, kind] = info.spec, bits(container.variable(name).read())
        elif "optimizer" in info.spec:
            found[name, kind] = info.spec, with_slots(container.table(name))
        elif kind == "table":
            found[name, kind] = info.spec, info.size and contents(container.table(name))
        elif kind == "dataset":
            dataset = container.dataset(name)
            found[name, kind] = (
                info.spec,
                dataset.element_spec,
                dataset.jobs(),
                list(map(repr, dataset)),
            )
        elif kind == "quantile_stream":
            found[name, kind] = info.spec, state, distribution(container.quantile_stream(name))
        else:
            staged = container.staging_map(name, ordered=kind == "ordered_map")
            found[name, kind] = info.spec, state, tuples(staged)
    return found


def run_server(*flags, **variables):
    """For a daemon that is to exit by itself."""
    return subprocess.run(
        [BIN / "tensoryard-server", *flags],
        capture_output=True,
        text=True,
        timeout=20,
        env=clean_environment() | variables,
    )


def fetch(url, token=None, context=None, **headers):
    """Gives an HTTP status and the body."""
    if token:
        headers["Authorization"] = f"Bearer {token}"
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    try:
        with opener.open(urllib.request.Request(url, headers=headers), timeout=20) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def succeeds(action):
    try:
        action()
    except (tensoryard.Error, OSError):
        return False
    return True


def free_port_range(count):
    """The first of them, below those that the system hands out."""
    for first in range(20_000, 30_000, count):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise OSError("no ports are free")
