"""Makes the fuzzers' first inputs, mostly from what the tests send to the daemon."""

import collections
import gzip
import hashlib
import itertools
import json
import re
import struct
import subprocess
import zlib
from unittest import mock

import pyarrow as pa
import pytest
from google.protobuf import wrappers_pb2

import tensoryard
from tensoryard._protocol import _framing
from tensoryard._transport._socket_stream import _frame, opening
from tensoryard.v1 import ops_pb2
from tests.clients.test_import_formats import FILES
from tests.conformance import replay
from tests.conformance.cases import CASE_FILES
from tests.datasets.test_dataset_columns import FORMATS, RECORDS
from tests.support import sample_state, tensorflow_wire
from tests.support.tfrecords import tfrecords
from tools.daemon import BIN, ROOT, Daemon

MAX_BYTES = 32 << 10
MAX_REQUESTS = 16


def save(folder, content):
    folder.mkdir(parents=True, exist_ok=True)
    if len(content) <= MAX_BYTES:
        (folder / hashlib.sha1(content).hexdigest()).write_bytes(content)


class Recorder:
    """Keeps each test's requests, and each conformance case's."""

    def __init__(self):
        self.scripts, self.test = collections.defaultdict(list), None
        self._encode = _framing.encode_request

    def pytest_runtest_setup(self, item):
        self.test = item.nodeid

    def encode(self, *arguments):
        encoded = b"".join(self._encode(*arguments))
        if len(encoded) < MAX_BYTES:
            case = re.search(rb"run[0-9a-f]{12}-\d+x", encoded)
            self.test = case[0] if case else self.test
            self.scripts[self.test].append(ops_pb2.ExecuteRequest.FromString(encoded))
        return [encoded]


def inline(request):
    """So that one change can reach a tensor's shape and its bytes, and handles fit a new daemon."""
    for source in (source for op in request.ops for source in op.inputs.values()):
        if source.HasField("resource"):
            source.resource.incarnation = 0
        for tensor in (source.tensor, *source.tensor_list.tensors):
            if tensor.HasField("attachment"):
                tensor.data = request.attachments[tensor.attachment]
                tensor.ClearField("attachment")
    del request.attachments[:]
    return request


def write_requests_and_graphs(corpus, daemon):
    recorder = Recorder()
    with mock.patch.object(_framing, "encode_request", recorder.encode):
        replay.main(["--backend", "tensoryard", "--address", daemon.address, *map(str, CASE_FILES)])
        names = (
            "datasets/test_datasets.py",
            "datasets/test_dataset_jobs.py",
            "resources/test_quantiles.py",
            "resources/test_staging.py",
            "resources/test_tables.py",
            "resources/test_training.py",
            "resources/test_bounded_tables.py",
            "resources/test_changes.py",
        )
        pytest.main(
            [
                "-q",
                "-k",
                "not kill and not mutated and not mirror",
                *(str(ROOT / "tests" / name) for name in names),
            ],
            [recorder],
        )
    for requests in recorder.scripts.values():
        fields = [
            wrappers_pb2.BytesValue(value=inline(each).SerializeToString()) for each in requests
        ]
        save(
            corpus / "execute",
            b"".join(field.SerializeToString() for field in fields[:MAX_REQUESTS]),
        )
        for op in (
            op for request in requests for op in request.ops if op.op == "RegisterDatasetV2"
        ):
            save(corpus / "graphs", op.inputs["dataset"].tensor.data[4:])


class CallRecorder:
    """Keeps the messages that each test makes for TensorFlow's door, as fields of one message."""

    KINDS = (
        "ContextRequest",
        "Batch",
        "",
        "Function",
        "ComponentCall",
        "Graph",
        "StepRequest",
        "Transfer",
    )

    def __init__(self):
        self.scripts, self.test = collections.defaultdict(bytes), None
        self._make = tensorflow_wire.message

    def pytest_runtest_setup(self, item):
        self.test = item.nodeid

    def make(self, name, /, **fields):
        made, kind = self._make(name, **fields), name.split(".")[-1]
        defines = kind == "Batch" and any(item.HasField("define") for item in made.items)
        if kind in self.KINDS and not defines and 0 < made.ByteSize() < MAX_BYTES // 2:
            number = self.KINDS.index(kind) + 1
            number += kind == "Batch" and made.ByteSize() % 2  # Half of them are streamed.
            field = wrappers_pb2.BytesValue(value=made.SerializeToString()).SerializeToString()
            self.scripts[self.test] += bytes([number << 3 | 2]) + field[1:]
        return made


def write_tensorflow_calls(corpus):
    recorder = CallRecorder()
    with mock.patch.object(tensorflow_wire, "message", recorder.make):
        tests = str(ROOT / "tests/tf_protocol/test_parameter_server.py")
        pytest.main(["-q", "-k", "not endless", tests], [recorder])
    for script in recorder.scripts.values():
        save(corpus / "tensorflow", script)


def write_records(corpus, yard, scratch):
    for name, steps in sample_state.SAMPLES.items():
        box = yard.container(name)
        for step in steps:
            step(yard, box)
        # Each time with one resource less, the largest.
        for info in sorted(box.resources(), key=lambda info: -info.bytes):
            box.backup(scratch / "backup")
            # A small file has one frame.
            save(corpus / "records", (scratch / "backup").read_bytes().partition(b"\n")[2][8:-8])
            box.delete(info.handle.name, kind=info.handle.kind)


def write_files(corpus, yard, scratch):
    texts = [
        b'a,b,c\r\n1,"x,""y""\nz",0.5\n2,w,1e3\n',
        b"2 2\nthe 0.1 2\nof -1 3e2\n",
        b"\xef\xbb\xbfTitle\n\nkey;x\n1;2,5\n2;3,5\n",
    ]
    files = [(reader, text) for reader in range(3) for text in texts]
    for dtype, value, optimizer in (("float16", 1.5, tensoryard.Adam()), ("string", "text", None)):
        yard.container().table(
            dtype, key_dtype="string", value_dtype=dtype, optimizer=optimizer
        ).insert(["a", "b"], [value] * 2)
        formats = (0, "rows.safetensors"), (0, "rows.csv")
        for reader, name in formats[: 1 if dtype == "string" else 2]:
            subprocess.run(
                [BIN / "tensoryard", "--address", yard.address, "export", dtype, scratch / name],
                check=True,
            )
            files.append((reader, (scratch / name).read_bytes()))
    files += [(0, content) for content, _ in FILES.values()]
    table = pa.Table.from_pylist(RECORDS)
    for name, reader in (("parquet", 3), ("feather", 4), ("stream", 4), ("json", 5)):
        FORMATS[name][1](table, scratch / name, 2)
        files += [(each, (scratch / name).read_bytes()) for each in (0, reader)]
    files.append((5, "\n".join(map(json.dumps, RECORDS)).encode()))
    for group, compress in enumerate((bytes, gzip.compress, zlib.compress)):
        contents = texts[0], texts[1], tfrecords(b"first", b""), b"hh111222f"
        files += [(6 + 4 * group + i, compress(content)) for i, content in enumerate(contents)]
    for reader, content in files:
        save(corpus / "files", bytes([reader]) + content)


def write_connections(corpus):
    """A byte that sets the size of the pieces, and then what a client sends on its connection."""
    for piece, size in itertools.product((0, 3, 255), (0, 20, 3000)):
        message = _frame(0, 0, 1, struct.pack(">BI", 0, size) + bytes(size))
        start = opening("host", "/tensoryard.v1.Tensoryard/ExecuteStream", "token")
        save(corpus / "transport", bytes([piece]) + start + message * 2)


def write_areas(corpus):
    """The scripts of requests, alone and after a write to a field of the header or to the data."""
    for number, script in enumerate(sorted((corpus / "execute").iterdir())[:300]):
        place = (0, 1, 32, 48, 51, 52, 1024, 1030)[number // 2 % 8]
        scribble = struct.pack("<BII", 2 << 3 | 1, 1 + number, place) * (number % 2)
        save(corpus / "shared_memory", scribble + script.read_bytes())


def write(corpus, scratch):
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        write_files(corpus, yard, scratch)
        write_records(corpus, yard, scratch)
        write_requests_and_graphs(corpus, daemon)
    write_tensorflow_calls(corpus)
    write_connections(corpus)
    write_areas(corpus)
