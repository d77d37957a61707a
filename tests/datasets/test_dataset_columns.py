"""Pipelines that read Parquet, Arrow and JSON Lines, beside what pyarrow reads from them."""

import datetime
import itertools
import json
import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import tensoryard
from tensoryard import data
from tests.support.compression import compressed
from tools.daemon import Daemon

RECORDS = [
    {
        "id": 2**62 + 1,
        "text": "é",
        "n": 1,
        "ok": True,
        "tokens": [1, 2],
        "meta": {"x": 0.5, "tags": ["a"]},
    },
    {"id": 2, "text": None, "n": None, "ok": False, "tokens": [], "meta": None},
    {
        "id": 3,
        "text": "2024-01-02",
        "n": 3,
        "ok": True,
        "tokens": None,
        "meta": {"x": None, "tags": ["b", "c"]},
    },
]
EXPECTED = [
    {
        "id": 2**62 + 1,
        "text": "é".encode(),
        "n": 1,
        "ok": True,
        "tokens": [1, 2],
        "meta": {"x": 0.5, "tags": [b"a"]},
    },
    {"id": 2, "text": b"", "n": "NaN", "ok": False, "tokens": [], "meta": {"x": "NaN", "tags": []}},
    {
        "id": 3,
        "text": b"2024-01-02",
        "n": 3,
        "ok": True,
        "tokens": [],
        "meta": {"x": "NaN", "tags": [b"b", b"c"]},
    },
]


def write_stream(table, path, rows):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, rows)


def write_json(table, path, _):
    text = "".join(json.dumps(record) + "\n" for record in table.to_pylist())
    path.write_bytes(compressed(text.encode(), "zstd"))


FORMATS = {
    "parquet": (data.from_parquet, pq.write_table),
    "parquet without statistics": (
        data.from_parquet,
        lambda table, path, rows: pq.write_table(table, path, rows, write_statistics=False),
    ),
    "feather": (
        data.from_arrow,
        lambda table, path, rows: pyarrow.feather.write_feather(table, path, chunksize=rows),
    ),
    "stream": (data.from_arrow, write_stream),
    "json": (data.from_json_lines, write_json),
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(
        f"--dataset-root={tmp_path_factory.getbasetemp()}", "--memory-limit=128MiB"
    ) as running:
        yield running
        assert running.process.poll() is None


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return "NaN" if isinstance(value, float) and math.isnan(value) else value


@pytest.fixture
def read(box):
    return lambda pipeline: list(map(plain, box.dataset("", pipeline)))


@pytest.mark.parametrize("name", FORMATS)
def test_rows_have_strings_nulls_lists_and_structs(read, box, tmp_path, name):
    source, write = FORMATS[name]
    write(pa.Table.from_pylist(RECORDS), tmp_path / "f", 2)
    assert read(source(tmp_path / "f")) == EXPECTED
    assert (
        repr(box.dataset("", source(tmp_path, ["tokens", "id", "n"])).element_spec)
        == "{'id': int64[], 'n': float64[], 'tokens': int64[?]}"
    )
    chosen = source(tmp_path / "*", {"n": ("int32", -1), "text": (None, "?"), "meta.x": "float32"})
    assert read(
        chosen.batch(2).skip(0).map(lambda row: {"n": row["n"] * 2, "text": row["text"]})
    ) == [
        {"n": [2, -2], "text": ["é".encode(), b"?"]},
        {"n": [6], "text": [b"2024-01-02"]},
    ]
    assert read(source(tmp_path, ["tokens"]).padded_batch(3)) == [
        {"tokens": [[1, 2], [0, 0], [0, 0]]}
    ]
    for pipeline, message in (
        (source(tmp_path, ["tokens"]).batch(2), 'column "tokens": .*padded_batch'),
        (source(tmp_path, ["idd"]), 'no column "idd" among'),
        (source(tmp_path, {"n": "int64"}), 'row 2, column "n": it is null; .*default'),
        (source(tmp_path, {"id": "float64"}), f"float64 cannot hold {2**62 + 1}"),
    ):
        with pytest.raises(tensoryard.InvalidArgumentError, match=message):
            read(pipeline)


def test_other_arrow_types(read, tmp_path):
    table = pa.table(
        {
            "category": pa.array(["a", None, "a"]).dictionary_encode(),
            "view": pa.array(["x" * 20, "y", ""], pa.string_view()),
            "coded view": pa.DictionaryArray.from_arrays(
                [0, 0, 0], pa.array(["z"], pa.string_view())
            ),
            "half": np.float16([1, 2, 3]),
            "day": [datetime.date(1970, 1, day) for day in (1, 2, 3)],
            "grid": pa.array(
                [[[1, 2]], [[3, 4]], [[5, 6]]], pa.large_list(pa.list_(pa.uint8(), 2))
            ),
            "turns": [[{"role": "user"}, {"role": "bot"}], [], None],
        }
    )
    for name in ("parquet", "feather"):
        source, write = FORMATS[name]
        write(table.drop_columns("coded view") if name == "parquet" else table, tmp_path / name, 2)
        first, second, _ = read(source(tmp_path / name))
        assert first.pop("coded view", b"z") == b"z"
        assert first == {
            "category": b"a",
            "view": b"x" * 20,
            "half": 1,
            "day": 0,
            "grid": [[1, 2]],
            "turns": {"role": [b"user", b"bot"]},
        }
        assert (second["category"], second["day"], second["turns"]) == (b"", 1, {"role": []})


def test_json_types_do_not_depend_on_where_a_block_ends(read, tmp_path):
    records = [{"x": 1, "hash": 5, "late": None, "list": []}] * 30_000
    records.append(
        {"x": 0.5, "hash": 2**64 - 1, "late": {"a": "text"}, "list": [math.nan, 1], "new": 1}
    )
    (tmp_path / "f").write_text("\n".join(map(json.dumps, records)))
    first, last = read(data.from_json_lines(tmp_path / "f").skip(29_999))
    assert first == {"x": 1, "hash": 5, "late": {"a": b""}, "list": [], "new": "NaN"}
    assert repr(last.pop("list")) == "[nan, 1.0]"
    assert last == {"x": 0.5, "hash": 2**64 - 1, "late": {"a": b"text"}, "new": 1}


def test_a_json_field_that_a_block_lacks_is_null_in_each_struct_of_a_list(read, tmp_path):
    records = [{"it": [{"a": 1.5, "b": 1.5}]}] + [{"it": [{"a": 1.5}, {"a": 2.5}]}] * 20_000
    (tmp_path / "f").write_text("\n".join(map(json.dumps, records)))
    lengths = {len(row["it"]["b"]) for row in read(data.from_json_lines(tmp_path / "f").skip(1))}
    assert lengths == {2}


def test_json_fields_that_are_not_named_may_hold_anything(read, tmp_path):
    others = [
        1,
        "x,}",
        "\ud83d",
        {"a": [math.inf, {}]},
        None,
        [{f"k{i}": 1} for i in range(20_000)],
    ]
    random = np.random.default_rng(1)
    records = []
    for number in range(60):
        fields = [
            ("a", number),
            ("é", math.nan),
            ("y", others[number % 6]),
            ("z", others[number % 5]),
        ]
        records.append(dict(fields[i] for i in random.permutation(4)))
    (tmp_path / "f").write_text("\n".join(map(json.dumps, records)))
    assert read(data.from_json_lines(tmp_path / "f", ["a", "é"])) == [
        {"a": n, "é": "NaN"} for n in range(60)
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"n" * 20_000: {f"k{i}": 1 for i in range(8000)}},
        {"l": [{f"k{i}": None} for i in range(30_000)]},
    ],
)
def test_json_that_would_swell_is_refused(read, tmp_path, record):
    (tmp_path / "f").write_text(json.dumps(record))
    with pytest.raises(tensoryard.Error, match=r"MiB of names|different keys"):
        read(data.from_json_lines(tmp_path / "f"))


def test_a_folder_has_its_partitions_and_all_its_parts_but_no_backups(read, tmp_path):
    frame = pd.DataFrame({"n": [1, 2, 3], "day": [7, 7, 8], "kind": ["a/b", "5", None]})
    frame.to_parquet(tmp_path / "hive", partition_cols=["day", "kind"], index=False)
    rows = sorted(read(data.from_parquet(tmp_path / "hive")), key=lambda row: row["n"])
    assert [tuple(row.values()) for row in rows] == [(7, b"a/b", 1), (7, b"5", 2), (8, b"", 3)]
    for number, name in enumerate(["a.jsonl", "b.ndjson.gz", "c.json", "a.jsonl.bak"]):
        (tmp_path / name).write_bytes(
            compressed(b'{"n": %d}' % number, "gzip" if "gz" in name else None)
        )
    assert read(data.from_json_lines(tmp_path).batch(9)) == [{"n": [0, 1, 2]}]


def test_a_dtype_and_a_default_reach_the_fields_of_a_struct(read, tmp_path):
    pq.write_table(pa.table({"m": [{"a": 1}, None]}), tmp_path / "f")
    assert read(data.from_parquet(tmp_path / "f", {"m": ("int32", -1)}).batch(2)) == [
        {"m": {"a": [1, -1]}}
    ]


def test_long_strings_from_a_dictionary_are_read_a_few_at_a_time(box, tmp_path):
    texts = pa.DictionaryArray.from_arrays(np.zeros(3000, np.int32), ["x" * 100_000])
    pq.write_table(pa.table({"t": texts}), tmp_path / "f", store_schema=False)
    assert (
        sum(len(row["t"]) for row in box.dataset("", data.from_parquet(tmp_path / "f")))
        == 3 * 10**8
    )


def test_parts_are_matched_by_name(read, tmp_path):
    pq.write_table(pa.table({"a": np.int32([1]), "b": [0.5]}), tmp_path / "part-2.parquet")
    pq.write_table(pa.table({"b": [1.5], "a": [2**40]}), tmp_path / "part-10.parquet")
    (tmp_path / "_SUCCESS").touch()
    both = [{"a": 1, "b": 0.5}, {"a": 2**40, "b": 1.5}]
    assert read(data.from_parquet(tmp_path)) == both
    paths = data.from_tensor_slices([str(tmp_path / f"part-{n}.parquet") for n in (2, 10)])
    assert (
        read(paths.flat_map(lambda path: data.from_parquet(path, {"a": "int64", "b": "float32"})))
        == both
    )
    pq.write_table(pa.table({"a": [3], "c": [1]}), tmp_path / "part-11.parquet")
    with pytest.raises(tensoryard.InvalidArgumentError, match=r"part-11.* its columns are"):
        read(data.from_parquet(tmp_path))
    assert read(data.from_parquet(tmp_path, ["a"]).batch(5)) == [{"a": [1, 2**40, 3]}]
    for unit in ("us", "ns"):
        pq.write_table(
            pa.table({"t": pa.array([1], pa.timestamp(unit))}), tmp_path / f"{unit}.time"
        )
    with pytest.raises(
        tensoryard.InvalidArgumentError, match=r"both timestamp\[ns\] and timestamp\[us\]"
    ):
        read(data.from_parquet(tmp_path / "*.time"))


def test_a_function_sees_its_variables_as_they_were_when_its_stage_was_added(read, tmp_path):
    pq.write_table(pa.table({"a": [1]}), tmp_path / "f")
    pipeline = data.from_parquet(tmp_path / "f").map(lambda row: row["a"])
    for factor in (2, 3):
        pipeline = pipeline.map(lambda a: a * factor)  # noqa: B023
    both = data.zip({"a": pipeline, "b": data.range(5)})
    assert read(both) == [{"a": 6, "b": 0}]


@pytest.mark.parametrize("name", ["parquet", "feather", "stream", "json"])
def test_a_job_resumes_with_just_the_elements_that_are_left(tmp_path, name):
    source, write = FORMATS[name]
    for part, numbers in enumerate(np.split(np.arange(900), [1, 350, 350, 700])):
        write(pa.table({"n": numbers}), tmp_path / f"part-{part}", 64)
    rows = source("part-*")
    noisy = rows.map(lambda row: {"n": row["n"] * 1000 + data.random_integers((), 0, 1000, seed=1)})
    pipelines = [
        rows,
        rows.batch(7),
        rows.shuffle(1, seed=1),
        noisy.shuffle(50, seed=1).batch(3),
        rows.shuffle(30, seed=1).shuffle(2000, seed=2),
        rows.skip(5).shard(3, 1).take(250),
        rows.filter(lambda row: row["n"] % 3 == 0),
    ]
    with Daemon(f"--dataset-root={tmp_path}") as daemon, tensoryard.connect(daemon.address) as yard:
        jobs = []
        for number, pipeline in enumerate(pipelines):
            dataset = yard.container().dataset(str(number), pipeline)
            whole = list(map(plain, dataset))
            for done in (2, len(whole) // 2, len(whole) - 1):
                for count, _ in enumerate(dataset.read(str(done))):
                    if count == done:
                        break
                jobs.append((dataset, str(done), whole[done:]))
        daemon.restart()
        for dataset, job, rest in jobs:
            assert list(map(plain, dataset.read(job))) == rest


def test_a_resumed_job_does_not_read_the_row_groups_that_it_has_finished(tmp_path):
    numbers = np.random.default_rng(1).integers(2**62, size=2_000_000)
    pq.write_table(pa.table({"n": numbers}), tmp_path / "f", 50_000)
    with Daemon(f"--dataset-root={tmp_path}") as daemon, tensoryard.connect(daemon.address) as yard:
        dataset = yard.container().dataset("d", data.from_parquet("f").batch(10_000))
        assert len(list(itertools.islice(dataset.read("job"), 196))) == 196
        daemon.restart()

        def bytes_read():
            return int(
                re.search(r"rchar: (\d+)", Path(f"/proc/{daemon.process.pid}/io").read_text())[1]
            )

        before = bytes_read()
        rest = np.concatenate([batch["n"] for batch in dataset.read("job")])
        assert np.array_equal(rest, numbers[-50_000:])
        assert bytes_read() - before < (tmp_path / "f").stat().st_size / 10


@pytest.mark.slow
def test_a_file_may_be_larger_than_memory_but_a_cell_may_not(box, tmp_path):
    zeros = pa.FixedSizeListArray.from_arrays(np.zeros(50_000_000, np.float32), 1000)
    pq.write_table(pa.table({"x": zeros}), tmp_path / "long")
    assert (
        sum(
            len(batch["x"])
            for batch in box.dataset("", data.from_parquet(tmp_path / "long").batch(100))
        )
        == 50_000
    )
    cell = pa.table({"x": pa.array([b"0" * 200_000_000], pa.large_binary())})
    for name in ("parquet", "feather"):
        source, write = FORMATS[name]
        write(cell, tmp_path / name, 1)
        with pytest.raises(tensoryard.ResourceExhaustedError):
            list(box.dataset("", source(tmp_path / name)))


@pytest.mark.parametrize("name", ["parquet", "feather", "stream"])
def test_a_damaged_file_gets_a_status(read, tmp_path, name):
    source, write = FORMATS[name]
    write(pa.Table.from_pylist(RECORDS), tmp_path / "f", 2)
    whole, random, refused = (tmp_path / "f").read_bytes(), np.random.default_rng(1), 0
    for place in random.integers(len(whole), size=150):
        (tmp_path / "f").write_bytes(whole[:place] + random.bytes(1) + whole[place + 1 :])
        try:
            read(source(tmp_path / "f"))
        except tensoryard.Error as error:
            assert not isinstance(error, tensoryard.UnavailableError)  # noqa: PT017
            refused += 1
    assert refused > 10


def test_the_command_line_registers_columns(cli, tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "f")
    cli("register", "box/d", tmp_path / "f", "--format=parquet", "--columns=tokens,ok")
    assert cli("read", "box/d").stdout.split() == ["[true,[1,2]]", "[false,[]]", "[true,[]]"]
