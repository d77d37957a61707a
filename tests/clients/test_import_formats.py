"""`tensoryard import` of the files that pandas, NumPy and Arrow write, and of several at once."""

import decimal
import io
import json
import pickle
import re
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from tests.clients.importing import hints, rows
from tests.support.compression import compressed
from tools.daemon import BIN

MATRIX = np.float32([[0.5, 0.25], [1.5, 2.5]])
WORDS = dict(zip([b"cat", b"dog"], MATRIX.tolist(), strict=True))
IDS = dict(zip([101, 205], MATRIX.tolist(), strict=True))
NUMBERED = dict(enumerate(MATRIX.tolist()))
LISTS = pa.table({"word": ["cat", "dog"], "embedding": list(MATRIX)})
WIDE = pd.DataFrame({"x": MATRIX[:, 0], "y": MATRIX[:, 1], "item_id": [101, 205]})


def saved(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def parquet(**columns):
    return saved(lambda file: pq.write_table(pa.table(columns), file))


def ipc_stream(file):
    with pa.ipc.new_stream(file, LISTS.schema) as writer:
        writer.write_table(LISTS, max_chunksize=1)


def word2vec(end):
    return b"2 2\n" + b"".join(
        k + b" " + struct.pack("<2f", *row) + end for k, row in WORDS.items()
    )


FILES = {
    "parquet lists": (saved(lambda f: pq.write_table(LISTS, f, row_group_size=1)), WORDS),
    "parquet columns": (saved(WIDE.to_parquet), IDS),
    "parquet index": (saved(WIDE.set_index("item_id").to_parquet), IDS),
    "parquet unnamed index": (
        saved(pd.DataFrame(MATRIX, ["cat", "dog"], ["a", "b"]).to_parquet),
        WORDS,
    ),
    "parquet categories": (
        parquet(
            w=LISTS["word"].dictionary_encode(), e=pa.array(list(MATRIX), pa.list_(pa.float32(), 2))
        ),
        WORDS,
    ),
    "parquet decimals": (
        parquet(id=[decimal.Decimal(101), decimal.Decimal(205)], e=list(MATRIX)),
        IDS,
    ),
    "parquet hashes": (
        parquet(id=np.uint64([101, 2**64 - 1]), e=list(MATRIX)),
        {101: IDS[101], -1: IDS[205]},
    ),
    "feather": (saved(lambda f: pyarrow.feather.write_feather(LISTS, f)), WORDS),
    "parquet range index": (
        saved(pd.DataFrame(MATRIX, range(101, 206, 104), ["a", "b"]).to_parquet),
        IDS,
    ),
    "parquet row numbers": (saved(pd.DataFrame(MATRIX, columns=["a", "b"]).to_parquet), NUMBERED),
    "feather index": (
        saved(lambda f: pyarrow.feather.write_feather(WIDE.set_index("item_id"), f)),
        IDS,
    ),
    "arrow stream": (saved(ipc_stream), WORDS),
    "json lines": (LISTS.to_pandas().to_json(orient="records", lines=True).encode(), WORDS),
    "json as typed": (
        b'\xef\xbb\xbf{"id": 101, "e": [0.5, 0.25]}\r\n\r\n{"e": [1.5, 25e-1], "id": 205}',
        IDS,
    ),
    "json dates": (b'{"day": "2024-01-02", "e": [1, 2]}\n', {b"2024-01-02": [1, 2]}),
    "npy": (saved(lambda f: np.save(f, MATRIX)), NUMBERED),
    "npy transposed": (
        saved(lambda f: np.save(f, np.asfortranarray(MATRIX).astype(">f8"))),
        NUMBERED,
    ),
    "npz": (saved(lambda f: np.savez(f, ids=[101, 205], vectors=MATRIX)), IDS),
    "npz words": (
        saved(lambda f: np.savez_compressed(f, ["cat", "dög"], MATRIX)),
        {b"cat": IDS[101], "dög".encode(): IDS[205]},
    ),
    "safetensors": (safetensors.numpy.save({"ids": np.int64([101, 205]), "weights": MATRIX}), IDS),
    "word2vec": (word2vec(b"\n"), WORDS),
    "gensim": (word2vec(b""), WORDS),
    "csv": (b"cat,0.5,0.25\ndog,1.5,2.5\n", WORDS),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_plain_compressed_or_from_a_pipe(load, yard, box, name):
    content, expected = FILES[name]
    for codec in (None, "gzip", "zstd"):
        load(compressed(content, codec))
        assert rows(box) == expected
        box.reset()
    command = [BIN / "tensoryard", "--address", yard.address, "import", "box/t", "-"]
    subprocess.run(command, input=compressed(content, "gzip"), check=True, capture_output=True)
    assert rows(box) == expected


@pytest.mark.parametrize("name", [name for name in FILES if name not in ("csv", "arrow stream")])
def test_a_file_that_is_cut_short_changes_nothing(load, box, name):
    content, _ = FILES[name]
    for cut in (content[:-3], compressed(content, "gzip")[:-3], compressed(content, "zstd")[:-3]):
        load(cut, code=1)
    assert box.resources() == []


def test_arrays_of_many_pages_and_axes_match_numpy(load, box):
    array = np.random.default_rng(1).normal(size=(30_000, 3, 5))
    for content in (
        saved(lambda f: np.save(f, np.asfortranarray(array))),
        saved(lambda f: np.savez_compressed(f, array)),
        parquet(rows=array.tolist()),
    ):
        load(content)
        assert np.array_equal(box.table("t").find(np.arange(len(array))[:2000]), array[:2000])
        keys, values = box.table("t").export()
        assert np.array_equal(values[np.argsort(keys)], array)


@pytest.mark.parametrize(
    "name", ["parquet lists", "json lines", "npy", "npz", "safetensors", "gensim"]
)
def test_keys_may_come_from_a_file_for_every_format(load, box, tmp_path, name):
    flags = ["--value-columns=embedding"] if " li" in name else []
    (tmp_path / "keys").write_text("a\n b\n")
    load(FILES[name][0], "--keys=keys", *flags)
    assert rows(box) == {b"a": IDS[101], b" b": IDS[205]}
    box.reset()
    np.save(tmp_path / "keys.npy", [101, 205])
    load(FILES[name][0], "--keys=keys.npy", *flags)
    assert rows(box) == IDS


@pytest.mark.parametrize(
    "content",
    [
        safetensors.numpy.save({"items": np.int64([101, 205]), "weights": MATRIX}),
        parquet(user_id=[1, 2], item_id=[101, 205], e=list(MATRIX)),
        parquet(id=[101, 205], title=["a", "b"], e=list(MATRIX)),
        parquet(id=[101, 205], e=list(MATRIX), other=[[1], [2]]),
        parquet(id=[101, 205], v=[{"indices": None, "values": row} for row in MATRIX.tolist()]),
    ],
    ids=range(5),
)
def test_a_file_with_several_readings_is_refused_and_each_hint_works(load, box, content):
    readings = []
    for flags in hints(load(content, code=1)):
        load(content, *flags)
        readings.append(rows(box))
        box.reset()
    assert IDS in readings


def test_keys_as_savetxt_and_pandas_write_them(load, box, tmp_path):
    np.savetxt(tmp_path / "keys", [101, 205])
    load(FILES["npy"][0], "--keys=keys")
    assert set(rows(box)) == {b"101", b"205"}
    pd.Series(["cat", "dog"]).to_csv(tmp_path / "keys", header=False)
    assert "several columns" in load(FILES["npy"][0], "--keys=keys", code=1).stderr


def test_a_category_is_not_taken_for_the_key(load):
    frame = pd.DataFrame({"x": np.arange(20) / 3, "genre": list("ab") * 10}, np.arange(20) ** 2)
    for content in (saved(frame.to_parquet), frame.to_csv()):
        assert len(hints(load(content, code=1))) == 3


def test_slices_of_a_frame_keep_their_index_and_a_folder_keeps_all_its_parts(cli, box, tmp_path):
    frame = pd.DataFrame({"x": np.arange(9) + 0.5}, range(1, 10))
    frame[:4].to_parquet(tmp_path / "a.parquet")
    frame.loc[[5, 6, 9]].to_parquet(tmp_path / "b.parquet")
    frame.loc[7:8].to_parquet(tmp_path / "c.pq")
    (frame * 2).to_parquet(tmp_path / "c.pq.bak")
    assert (
        'left out 1 of the folder\'s files, such as "./c.pq.bak"'
        in cli("import", "box/t", ".").stderr
    )
    assert rows(box) == frame["x"].to_dict()


def test_a_matrix_may_hold_its_ids(load, box):
    load(saved(lambda f: np.save(f, np.column_stack([MATRIX, [101, 205]]))), "--key-column=3")
    assert rows(box) == IDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (parquet(id=[1, None], e=list(MATRIX)), 'row 2, column "id": it is null'),
        (parquet(id=[1, 2], e=[[1.0], None]), 'row 2, column "e": .* null or empty'),
        (parquet(id=[1, 2], e=[[1.0], [1.0, 2.0]]), r"row 2, .* got \[2\]"),
        (parquet(id=[1, 2], e=[[1], [None]]), 'row 2, column "e": it is null'),
        (b'{"w": "a", "n": 16777217}\n', "--value-dtype float64"),
        (
            b'{"w": "a", "n": 1}\n\n{"w": "b", "n": "x"}\n',
            "line 3: .*changed from number to string",
        ),
        (b'{"w": "a", "n": ' + b"[" * 100_000 + b"]" * 100_000 + b"}\n", "nested at most 32"),
        (saved(lambda f: (np.save(f, MATRIX), np.save(f, MATRIX))), "more than one array"),
        (word2vec(b"\n").replace(b"2 2", b"1 2"), "more bytes follow"),
        (b"\x80\x02\x8a\x0a\x6c\xfc\x9c", "torch.save"),
        (b"\xfd7zXZ\0", "xz -dk"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_explained(load, box, content, message):
    assert re.search(message, load(content, code=1).stderr)
    assert box.resources() == []


def test_a_torch_archive_is_named(load):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("rows/data.pkl", b"")

    assert "torch.load(" in load(saved(write), code=1).stderr


@pytest.mark.parametrize(
    "content",
    [
        pickle.dumps(WIDE),
        pickle.dumps(IDS),
        WIDE.to_json().encode(),
        saved(lambda f: np.save(f, np.array(IDS))),
        WIDE.to_json(orient="records").encode(),
        WIDE.to_json(orient="records", indent=2).encode(),
        saved(lambda f: np.save(f, WIDE.to_records(index=False))),
    ],
    ids=["pickle", "pickled dict", "one object", "dict in npy", "json", "indented json", "records"],
)
def test_the_line_that_converts_a_format_works(load, cli, box, tmp_path, content):
    line = load(content, code=1).stderr.partition("in Python with: ")[2]
    subprocess.run(
        [sys.executable, "-c", f"import numpy, pandas; {line}"], cwd=tmp_path, check=True
    )
    (converted,) = (path.name for path in tmp_path.glob("rows.*") if path.suffix != ".txt")
    result = cli("import", "box/t", converted, code=None)
    if result.returncode != 0:  # The object's own keys could be the rows' keys too.
        cli("import", "box/t", converted, *hints(result)[-1])
    assert rows(box) == IDS


def test_parts_are_matched_by_name_and_read_in_order(cli, box, tmp_path):
    (parts := tmp_path / "parts").mkdir()
    for name in ("_SUCCESS", ".part-2.crc", "README.md"):
        (parts / name).write_text("x")
    WIDE.assign(x=9.0).to_parquet(parts / "part-2.parquet")
    WIDE[:0].to_parquet(parts / "part-1.parquet")
    WIDE[["y", "item_id", "x"]].to_parquet(parts / "part-10.parquet")
    for patterns in (
        ["parts"],
        ["parts/*.parquet"],
        ["**/part-?.parquet", "parts/part-10.parquet"],
    ):
        cli("import", "box/t", *patterns)
        assert rows(box) == IDS
        box.reset()
    WIDE.rename(columns={"x": "z"}).to_parquet(parts / "part-11.parquet")
    assert (
        'part-11.parquet: it must have one column "x"'
        in cli("import", "box/t", "parts", code=1).stderr
    )
    assert "no file matches" in cli("import", "box/t", "parts/*.csv", code=1).stderr

    (tmp_path / "a.csv").write_text("x,y,item_id\n0.5,0.25,101\n")
    (tmp_path / "b.csv").write_text("item_id;y;x\n205;2,5;1,5\n")
    (tmp_path / "c.csv").write_text("")
    cli("import", "box/t", "*.csv", "--key-dtype=int64")
    assert rows(box) == IDS


def test_a_models_shards_are_one_file(cli, box, tmp_path):
    (model := tmp_path / "model").mkdir()
    shards = {"model-1.safetensors": {"head": MATRIX * 2}, "model-2.safetensors": {"embed": MATRIX}}
    for name, tensors in shards.items():
        safetensors.numpy.save_file(tensors, model / name)
    index = {"weight_map": {key: name for name, tensors in shards.items() for key in tensors}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    (model / "config.json").write_text("{}")
    for pattern in ("model", "model/model.safetensors.index.json", "model/*.safetensors"):
        cli("import", "box/t", pattern, "--tensor=embed")
        assert rows(box) == NUMBERED
        box.reset()
    for row in range(2):
        np.save(tmp_path / f"part-{row}.npy", MATRIX[row:][:1])
    cli("import", "box/t", "part-*.npy")
    assert rows(box) == NUMBERED


def test_upsert_keeps_the_other_rows_and_a_bad_file_changes_nothing(load, cli, box):
    load("cat,9,9\nowl,1,2\n", "--upsert")
    load(FILES["parquet lists"][0], "--upsert")
    cli("import", "box/t", "-", "--upsert", input="elk,3,4\n")
    expected = WORDS | {b"owl": [1, 2], b"elk": [3, 4]}
    assert rows(box) == expected
    load("".join(f"w{i},1,2\n" for i in range(200_000)) + "x,1\n", "--upsert", code=1)
    load("a,1,2,3\n", "--upsert", code=1)
    assert rows(box) == expected
    load("".join(f"w{i},1,2\n" for i in range(200_000)), "--upsert")
    assert len(box.table("t")) == 200_004


def test_pandas_reads_an_exported_parquet_file(load, cli, tmp_path):
    load(FILES["csv"][0])
    cli("export", "box/t", "f.parquet")
    frame = pd.read_parquet(tmp_path / "f.parquet").sort_values("key")
    assert frame["key"].tolist() == ["cat", "dog"]
    assert np.stack(frame["value"]).tobytes() == MATRIX.tobytes()
