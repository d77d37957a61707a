"""Pipelines that read files."""

import gzip
import io
import os
import zlib

import numpy as np
import pytest

import tensoryard
from tensoryard import data
from tests.support.compression import compressed
from tests.support.tfrecords import tfrecords
from tools.daemon import Daemon

COLUMNS = {"id": "int64", "name": "string", "score": ("float32", -1)}
CLEAN = 'id,name,score\n1,"a, ""b""",0.5\n2,é,\n'
ROWS = [{"id": 1, "name": b'a, "b"', "score": 0.5}, {"id": 2, "name": "é".encode(), "score": -1}]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def daemon(root):
    with Daemon(f"--dataset-root={root}") as running:
        yield running


@pytest.fixture
def read(box, root):
    def run(source, content, *arguments, **options):
        (root / "f").write_bytes(content.encode() if isinstance(content, str) else content)
        return list(box.dataset("", source("f", *arguments, **options)))

    return run


@pytest.mark.parametrize(
    ("compression", "pack"), [(None, bytes), ("gzip", gzip.compress), ("ZLIB", zlib.compress)]
)
def test_a_tfrecord_file_that_is_cut_or_changed_anywhere_is_data_loss(read, compression, pack):
    records = [b"first", b"", b"third"]
    whole = pack(tfrecords(*records))
    assert read(data.from_tfrecords, whole, compression=compression) == records
    damaged = [whole[:size] for size in range(1, len(whole)) if compression or size not in (21, 37)]
    damaged += [
        whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]
        for i in range(10 if compression else 0, len(whole) - (9 if compression else 0))
    ]
    for content in damaged:
        with pytest.raises(tensoryard.DataLossError, match=r'file "f", (decompressed )?offset \d+'):
            read(data.from_tfrecords, content, compression=compression)


def test_lines_and_fixed_length_records(read):
    long = b"x" * 1_000_000
    assert read(data.from_text_lines, b"a\r\n\n" + long + b"\nlast") == [b"a", b"", long, b"last"]
    assert read(data.from_fixed_length_records, "HaabbFF", 2, header_bytes=1, footer_bytes=2) == [
        b"aa",
        b"bb",
    ]
    with pytest.raises(
        tensoryard.DataLossError, match=r"RegisterDatasetV2: .* 3 bytes do not make"
    ):
        read(data.from_fixed_length_records, "aab", 2)
    with pytest.raises(tensoryard.DataLossError, match="3 bytes do not make"):
        read(
            lambda path: data.from_fixed_length_records(path, 2, compression="GZIP").take(1),
            gzip.compress(b"aab"),
        )


@pytest.mark.parametrize(
    "content",
    [
        b"one\rtwo\r",
        b"one\r\ntwo",
        b"one\r\r\ntwo\r\r\n",
        b"\xef\xbb\xbfone\ntwo\n",
        b"o\rne\ntwo\n",
    ],
)
@pytest.mark.parametrize("codec", [None, "gzip", "zstd", "bz2", "lz4"])
def test_lines_as_they_are_really_saved(read, content, codec):
    assert read(data.from_text_lines, compressed(content, codec)) == [b"one", b"two"]


def test_a_binary_file_is_not_read_as_lines(read):
    array = io.BytesIO()
    np.save(array, np.arange(3))
    for content, name in (
        (array.getvalue(), "a NumPy file"),
        (tfrecords(b"first", b"second"), "a binary file"),
        (np.random.default_rng(1).bytes(100_000), "a binary file"),
        (np.random.default_rng(1).random(1000, np.float32).tobytes(), "a binary file"),
        ("one\n".encode("utf-16"), "UTF-16"),
    ):
        with pytest.raises(tensoryard.InvalidArgumentError, match=f"is not text: it is {name}"):
            read(data.from_text_lines, content)


def test_a_missing_file_fails_the_registration(box, root):
    (root / "there").write_text("")
    for pipeline in (
        data.from_text_lines(["there", "absent"]).batch(2),
        data.zip(data.range(3), data.from_tfrecords("absent")),
        data.from_csv("absent", ["int64"]),
        data.from_parquet("absent"),
        data.from_json_lines("absent/*.jsonl"),
    ):
        with pytest.raises(tensoryard.NotFoundError, match="absent"):
            box.dataset("d", pipeline)
    assert box.resources() == []


def test_csv_columns_are_matched_to_each_files_header(box, root):
    parts = {
        "a": "price,qty\n9.5,2\nprice,qty\n",
        "b": "qty,price\n3,7.25\n",
        "wide": " Qty ,note,price,\n4,x,1.5,\n",
        "other": "qty,cost\n3,7.25\n",
        "headless": "1.5,2\n2.5,3\n",
        "shifted": "price,qty\n1,000.5,2\n",
    }
    for name, text in parts.items():
        (root / name).write_text(text)

    def rows(paths, columns):
        return list(box.dataset("", data.from_csv(paths, columns, header=True)))

    named = {"qty": "int64", "price": "float32"}
    assert rows(["a", "b", "wide"], named) == [
        {"price": p, "qty": q} for p, q in ((9.5, 2), (7.25, 3), (1.5, 4))
    ]
    assert rows(["a", "b"], ["float32"] * 2) == [(9.5, 2), (7.25, 3)]
    with pytest.raises(tensoryard.InvalidArgumentError, match='no column "x"'):
        rows("a", {"x": "float32", "y": "int32"})
    for columns in (named, ["float32"] * 2):
        with pytest.raises(
            tensoryard.InvalidArgumentError, match=r'"other", line 1: .* no column "price"'
        ):
            rows(["a", "other"], columns)
        with pytest.raises(tensoryard.InvalidArgumentError, match=r'"headless", line 1'):
            rows(["a", "headless"], columns)
    with pytest.raises(tensoryard.InvalidArgumentError, match="expected 2 fields"):
        rows("shifted", named)


def test_csv_as_pandas_and_spark_write_it(read):
    assert read(
        data.from_csv, "n,x\n1.0,0.5\n,0.25\n", [("int64", -1), "float32"], header=True
    ) == [(1, 0.5), (-1, 0.25)]
    with pytest.raises(tensoryard.InvalidArgumentError, match="read the column as float64"):
        read(data.from_csv, "n\n1.5\n", ["int64"], header=True)
    spark = '"12\\" pizza",1\n"13\\"",2\n"a\\",b",3\n"c:\\",4\n"d",5\n'
    assert [row[0] for row in read(data.from_csv, spark, ["string", "int32"])] == [
        b'12" pizza',
        b'13"',
        b'a",b',
        b"c:\\",
        b"d",
    ]


@pytest.mark.slow
def test_a_file_that_inflates_without_measure_is_refused(read):
    zeros = gzip.compress(b"0" * (1 << 24))
    with pytest.raises(tensoryard.ResourceExhaustedError, match="a record may have at most 256"):
        read(data.from_text_lines, zeros * 20, compression="GZIP")
    with pytest.raises(tensoryard.ResourceExhaustedError, match=r"decompress to at most 1\.0 GiB"):
        read(
            lambda path: data.from_fixed_length_records(path, 1 << 20, compression="GZIP").skip(
                2000
            ),
            zeros * 70,
        )


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN[:-1],
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n\n"),
    ],
)
def test_a_csv_file_as_it_is_really_saved_reads_like_a_clean_one(read, text):
    assert read(data.from_csv, text, COLUMNS, header=True) == ROWS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id;name;score\n1;a;0,5\n", 'line 1: .*the separator may be ";"'),
        ('id\tname\tscore\n1\t"a"\t1\n', r'the separator may be "\\t"'),
        ("Report\n" + CLEAN, "title"),
        ("Report,,\n" + CLEAN, "title"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (CLEAN + ",,\n", "line 4: field 1 is required, but the whole row is empty"),
        (CLEAN + '3,a,"0,5"\n', "decimal point"),
        (CLEAN + '3,"a', "line 4 is cut short"),
    ],
)
def test_any_other_csv_file_gets_a_message_that_names_the_cause(read, content, cause):
    with pytest.raises(tensoryard.Error, match=cause):
        read(data.from_csv, content, COLUMNS, header=True)


def test_rows_that_straddle_the_readers_buffer(read):
    rows = [(i, f'"\n{"x" * (i % 97)}'.encode()) for i in range(20_000)]
    text = "".join(f'{i},skipped,"""\n{"x" * (i % 97)}"\r\n' for i in range(20_000))
    assert read(data.from_csv, text, ["int32", "string"], select=[0, 2]) == rows


def test_no_path_leaves_the_root(box, root, tmp_path):
    (tmp_path / "secret").write_text("secret")
    (root / "inside").write_text("fine")
    (root / "door").symlink_to(tmp_path)
    (root / "alias").symlink_to(root / "inside")
    os.mkfifo(root / "pipe")
    outside = [
        tmp_path / "secret",
        tmp_path / "absent",
        os.path.relpath(tmp_path / "secret", root),
        "door/secret",
        "absent/../door/secret",
    ]
    for path in outside:
        with pytest.raises(
            (tensoryard.PermissionDeniedError, tensoryard.NotFoundError), match="the file"
        ):
            list(box.dataset("", data.from_text_lines(path)))
    for path in ("pipe", ".", "a\0b"):
        with pytest.raises(tensoryard.InvalidArgumentError):
            list(box.dataset("", data.from_text_lines(path)))
    assert list(box.dataset("", data.from_text_lines(["alias", root / "inside"]))) == [b"fine"] * 2


def test_a_job_does_not_resume_on_a_file_that_has_changed(tmp_path):
    (tmp_path / "f").write_text("a\nb\nc\n")
    with Daemon(f"--dataset-root={tmp_path}") as daemon, tensoryard.connect(daemon.address) as yard:
        dataset = yard.container().dataset("d", data.from_text_lines("f"))
        for line in dataset.read("job"):
            if line == b"b":
                break
        (tmp_path / "f").write_text("b\na\nc\n")
        daemon.restart()
        with pytest.raises(tensoryard.FailedPreconditionError, match='"f" has changed'):
            list(dataset.read("job"))
        (tmp_path / "f").write_text("a\nb\nc\n")
        assert list(dataset.read("job")) == [b"b", b"c"]


def test_the_command_line_registers_files(cli, box, root):
    (root / "t.tsv").write_text("x\ty\n1\t2\n3\t4\n")
    cli(
        "register",
        "box/d",
        "t.tsv",
        "--format=csv",
        "--columns=int64,float32",
        "--header",
        "--separator=tab",
        "--batch=2",
    )
    ((x, y),) = box.dataset("d")
    assert (x.tolist(), y.dtype) == ([1, 3], np.float32)


def test_the_window_of_a_zstd_file_counts_against_the_memory_limit(tmp_path):
    frame = bytes.fromhex("28b52ffd0088") + (1 | 2 << 3).to_bytes(3, "little") + b"a\n"  # 128 MiB.
    (tmp_path / "f").write_bytes(frame)
    with (
        Daemon(f"--dataset-root={tmp_path}", "--memory-limit=256MiB") as daemon,
        tensoryard.connect(daemon.address) as yard,
    ):
        assert list(yard.container().dataset("", data.from_text_lines("f"))) == [b"a"]
        four = data.range(4).interleave(lambda _: data.from_text_lines("f"), 4)
        with pytest.raises(tensoryard.ResourceExhaustedError):
            list(yard.container().dataset("", four))
