"""Tables and quantile streams given Arrow tables and data frames."""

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
@pytest.mark.parametrize("features", [["a", "b"], 2])
def test_a_stream_counts_nulls_and_finds_columns_by_name(box, form, features):
    stream = box.quantile_stream("q", features)
    stream.add(FORMS[form](FRAME))
    stream.add(FORMS[form](FRAME[["b", "a"]]))
    assert stream.stats().nan_count.tolist() == [2, 2]
    assert stream.quantiles([0, 1]).tolist() == [[1, 1.5], [3, 2]]
    with pytest.raises(tensoryard.InvalidArgumentError, match="'b'"):
        stream.add(FORMS[form](FRAME.rename(columns={"b": "c"})))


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
            "an earlier frame",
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
