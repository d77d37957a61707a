"""Where the Python client's large results live, and that the program's malloc is left alone."""

import ctypes
import os
import pickle

import numpy as np
import pytest

import tensoryard
from tests.support.apart import apart
from tools.daemon import Daemon, resident_bytes

KEYS = np.arange(1024)


class _MallocInfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 3), ("mapped_blocks", ctypes.c_size_t)]
    _fields_ += [("after", ctypes.c_size_t * 6)]


def malloc_maps(size):
    """Whether that size is above glibc's threshold. Freeing the block would move the threshold."""
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = _MallocInfo
    before = libc.mallinfo2().mapped_blocks
    libc.malloc(size)
    return libc.mallinfo2().mapped_blocks > before


def rows_table(yard):
    return yard.container().table("t", key_dtype="int64", value_dtype="float32", value_shape=[64])


@apart()
def test_the_client_leaves_the_programs_allocator_alone():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        rows_table(yard).find(KEYS)
        assert malloc_maps(8 << 20)


@pytest.mark.parametrize("scheme", ["", "ipv4:"])
@pytest.mark.parametrize(
    "hold",
    [
        lambda rows: rows,
        lambda rows: rows[5:][::2].T.view(np.int32),
        lambda rows: memoryview(rows[1]),
        lambda rows: np.from_dlpack(rows),
        lambda rows: pickle.PickleBuffer(rows),
    ],
    ids=["array", "view", "memoryview", "dlpack", "buffer"],
)
def test_a_result_keeps_its_rows_however_it_is_held(yard, scheme, hold):
    with tensoryard.connect(scheme + yard.address) as client:
        table = rows_table(client)
        held = hold(table.find(KEYS, default=1))
        before = np.array(held)
        for _ in range(70):
            rows = table.find(KEYS)
            assert not rows.any()
            rows += 2
        assert np.array_equal(held, before)


@apart()
def test_memory_that_was_let_go_is_used_again_and_little_is_kept():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        table = rows_table(yard)
        place = table.find(KEYS).ctypes.data
        others = [np.empty(size, np.uint8) for size in range(256 << 10, 300 << 10, 1 << 10)]
        assert table.find(KEYS).ctypes.data == place
        before = resident_bytes(os.getpid())
        others = [table.find(np.arange(16384)) for _ in range(40)]
        del others
        assert resident_bytes(os.getpid()) - before < 48 << 20
