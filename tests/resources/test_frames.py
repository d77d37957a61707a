"""Tables and quantile streams given Arrow tables and data frames."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tensoryard

FRAME = pd.DataFrame({"a": [1, None, 3], "b": [1.5, None, 2]})
FORMS = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow-backed": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "arrow": lambda frame: pa.Table.from_pandas(frame.convert_dtypes()),
    "batch": lambda frame: pa.RecordBatch.from_pandas(frame.convert_dtypes()),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_stream_counts_nulls_and_finds_columns_by_name(box, form):
    stream = box.quantile_stream("q", ["a", "b"])
    stream.add(FORMS[form](FRAME))
    stream.add(FORMS[form](FRAME[["b", "a"]]))
    assert stream.stats().nan_count.tolist() == [2, 2]
    assert stream.quantiles([0, 1]).tolist() == [[1, 1.5], [3, 2]]
    with pytest.raises(tensoryard.InvalidArgumentError, match="'b'"):
        stream.add(FORMS[form](FRAME.rename(columns={"b": "c"})))


def test_a_stream_without_names_takes_no_named_columns(box):
    stream = box.quantile_stream("q", 2)
    with pytest.raises(tensoryard.InvalidArgumentError, match="no names to match"):
        stream.add(FRAME)
    stream.add(pd.DataFrame(FRAME.to_numpy()))
    assert stream.stats().count.tolist() == [2, 2]


def test_every_client_and_file_gets_the_order_of_the_first_frame(yard, cli, tmp_path):
    def opened(name="t"):
        box = yard.container("box")
        return box.table(name, key_dtype="string", value_dtype="float32", value_shape=[2])

    opened().insert(pd.DataFrame({"key": ["p"], "y": [1.5], "x": [2.5]}))
    opened().insert(pd.DataFrame({"key": ["q"], "x": [2.5], "y": [1.5]}))
    (tmp_path / "same.csv").write_text("word,x,y\nr,2.5,1.5\n")
    (tmp_path / "other.csv").write_text("word,u,v\ns,1.5,2.5\n")
    cli("import", "--upsert", "box/t", "same.csv")
    assert "--value-columns" in cli("import", "--upsert", "box/t", "other.csv", code=1).stderr
    cli("import", "--upsert", "box/t", "other.csv", "--value-columns", "u,v")
    assert opened().find(list("pqrs")).tolist() == [[1.5, 2.5]] * 4
    with pytest.raises(tensoryard.InvalidArgumentError, match="its rows have the columns"):
        opened().insert(pd.DataFrame({"key": ["q"], "x": [0], "y": [0]}), value_columns=["x", "y"])

    cli("export", "box/t", "t.safetensors")
    cli("import", "box/copy", "t.safetensors")
    yard.container("box").backup(tmp_path / "backup")
    yard.container("box").restore(tmp_path / "backup")
    for name in ("t", "copy"):
        cli("import", f"box/{name}", "same.csv")
        assert opened(name).find("r").tolist() == [1.5, 2.5]
    cli("import", "box/t", "other.csv")
    assert list(opened().describe().spec["columns"]) == ["u", "v"]


def test_a_stream_takes_nullable_bools_and_categories(box):
    stream = box.quantile_stream("q", ["a"])
    stream.add(pd.DataFrame({"a": pd.array([True, None, False], "boolean")}))
    stream.add(pa.table({"a": [True, None]}))
    stream.add(pa.table({"a": pa.array([1, None]).dictionary_encode()}))
    assert (stream.stats().nan_count, stream.stats().count) == (3, 4)


@pytest.mark.parametrize("form", FORMS)
def test_a_table_takes_a_frame_and_finds_its_columns_by_name(box, form):
    table = box.table("t", key_dtype="string", value_dtype="float64", value_shape=[2])
    frame = FRAME.assign(word=["x", "y", "z"])
    make = FORMS[form]

    def check():
        assert str(table.find(["x", "y", "z"]).tolist()) == "[[1.0, 1.5], [nan, nan], [3.0, 2.0]]"
        table.replace([], [])

    table.insert(make(frame), key_column="word")
    check()
    table.insert(make(frame)["word"], make(frame[["b", "a"]]))
    check()
    table.replace(
        make(frame[["b", "word", "a"]].assign(c=1)), key_column="word", value_columns=["a", "b"]
    )
    check()
    for call, message in (
        (lambda: table.insert(make(frame)), "needs a key_column"),
        (
            lambda: table.insert(make(frame.rename(columns={"a": "c"})), key_column="word"),
            "its rows have the columns",
        ),
        (
            lambda: table.insert(make(frame.assign(word=["x", None, "z"])), key_column="word"),
            "keys has 1 nulls",
        ),
    ):
        with pytest.raises(tensoryard.InvalidArgumentError, match=message):
            call()
    assert len(table) == 0


def test_lists_are_rows_and_a_null_integer_is_refused(box):
    table = box.table("t", key_dtype="int64", value_dtype="int64", value_shape=[2])
    table.insert(pa.table({"key": [2**62 + 1], "e": [[2**62 + 1, 2]]}))
    assert table.find(2**62 + 1).tolist() == [2**62 + 1, 2]
    for columns in (
        {"e": [[1, 2], None]},
        {"e": [[1, 2], [3, None]]},
        {"a": [1, None], "b": [1, 2]},
    ):
        with pytest.raises(tensoryard.InvalidArgumentError):
            table.insert([1, 2], pa.table(columns))
    assert len(table) == 1


def test_a_frame_as_pandas_makes_it_fills_a_float32_table(box):
    table = box.table("t", key_dtype="int64", value_dtype="float32", value_shape=[2])
    frame = pd.DataFrame({"a": [0.1, 0.2, 0.3], "id": [5, 6, 7], "b": [1, 2, 3]}, [9, 2, 4])
    table.insert(pa.Table.from_pandas(frame), key_column="id")
    table.insert(frame.assign(id=[1, 2, 3]).set_index("id"), key_column="id")
    table.insert(8, pd.Series({"b": 3.0, "a": 0.3}))
    assert table.find([7, 3, 8]).tolist() == [pytest.approx([0.3, 3])] * 3
    for bad in ({"a": 1e300}, {"b": 2**24 + 1}):
        with pytest.raises(tensoryard.InvalidArgumentError):
            table.insert(frame.assign(**bad), key_column="id")


def test_whatever_takes_rows_takes_them_by_name(box):
    rows = {"key_dtype": "int64", "value_dtype": "float32", "value_shape": [2]}
    table = box.table("t", **rows, optimizer=tensoryard.SGD(1))
    frame = pd.DataFrame(np.float32([[1, 2]]), columns=["a", "b"])
    swapped = frame[["b", "a"]]
    with pytest.raises(tensoryard.InvalidArgumentError, match="has 1 rows"):
        table.insert([1, 2, 3], swapped)
    assert table.find([9], default=swapped).tolist() == [[2, 1]]
    assert "columns" not in table.describe().spec

    table.replace_pages(iter([([1], frame), ([2], swapped)]))
    table.insert([3, 4], [swapped.iloc[0], frame.iloc[0]])
    for default in (swapped.iloc[0], swapped.loc[[0] * 5]):
        assert table.find([1, 2, 3, 4, 9], default=default).tolist() == [[1, 2]] * 5
    table.apply_gradients([1], swapped)
    assert table.find(1).tolist() == [0, 0]
