"""Which column `tensoryard import` takes for the key, and which for the row."""

import io
import itertools

import numpy as np
import pandas as pd
import pytest

from tests.clients.importing import hints, rows

IDS = {b"101": [0.5, 0.25], b"205": [1.5, 2.5]}
WORDS = {b"cat": [0.5, 0.25], b"dog": [1.5, 2.5]}
NUMBERED = dict(enumerate(WORDS.values()))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.5\t0.25\n1.5\t2.5\n", NUMBERED),
        ("5.0e-01 2.5e-01\n1.5e+00 2.5e+00\n", NUMBERED),
        (",0,1\n0,0.5,0.25\n1,1.5,2.5\n", {b"0": [0.5, 0.25], b"1": [1.5, 2.5]}),
        ("101,0.5,0.25\n205,1.5,2.5\n", IDS),
        *((f"item_id,emb\n101,0.5{s}0.25\n205,1.5{s}2.5\n", IDS) for s in " |;"),
        *((f"101,0.5{s}0.25\n205,1.5{s}2.5\n", IDS) for s in " |;"),
        ("101\t0.5,0.25\n205\t1.5,2.5\n", IDS),
        ("emb,id\n0.5 0.25,101\n1.5 2.5,205\n", IDS),
        ("id;e\n101;0,5 0,25\n205;1,5 2,5\n", IDS),
        (",item_id,e0,e1\n0,101,0.5,0.25\n1,205,1.5,2.5\n", IDS),
        ("e0,e1,item_id\n0.5,0.25,101\n1.5,2.5,205\n", IDS),
        ("0,1,itemId\n0.5,0.25,101.0\n1.5,2.5,205.0\n", IDS),
        ("# id x y\n1.01e+02 5e-01 2.5e-01\n2.05e+02 1.5e+00 2.5e+00\n", IDS),
        (",word,e0,e1\n7,cat,0.5,0.25\n3,dog,1.5,2.5\n", WORDS),
        ("0.5, 0.25, cat\n1.5, 2.5, dog\n", WORDS),
        ('word,embedding\ncat,"[0.5, 0.25]"\ndog,"[1.5, 2.5]"\n', WORDS),
        ('word,e\ncat,"[0.5\n 0.25]"\ndog,[1.5 2.5]\n', WORDS),
        ('word,e\ncat,"[np.float32(0.5), np.float32(0.25)]"\ndog,"tensor([1.5, 2.5])"\n', WORDS),
        ('id,e\n101,"[0.5\n 0.25]"\n205,"[1.5\n 2.5]"\n', IDS),
        ("word,0,1\ncat,0.5,0.25\n\ufeffword,0,1\ndog,1.5,2.5\n", WORDS),
        (",0,1\ncat,0.5,0.25\n cat,1.5,2.5\n", {b"cat": [0.5, 0.25], b" cat": [1.5, 2.5]}),
        ('"12\\" pizza",0.25,2.0\n', {b'12" pizza': [0.25, 2]}),
        ("2 2\ncat 0.5 0.25\n  1.5 2.5\n", {b"cat": [0.5, 0.25], b" ": [1.5, 2.5]}),
        ("2 2\ncat 0.5 0.25\nRoute 66 1.5 2.5\n", {b"cat": [0.5, 0.25], b"Route 66": [1.5, 2.5]}),
    ],
)
def test_a_file_with_one_plausible_reading_gets_it(load, box, text, expected):
    load(text)
    assert rows(box) == expected


@pytest.mark.parametrize(
    ("text", "one_reading"),
    [
        ("1.01e+02 5e-01 2.5e-01\n2.05e+02 1.5e+00 2.5e+00\n", IDS),
        ("0.5,0.25,101\n1.5,2.5,205\n", IDS),
        ("0,101,0.5,0.25\n1,205,1.5,2.5\n", IDS),
        ("0,cat,0.5,0.25\n1,dog,1.5,2.5\n", WORDS),
        (",item_id,e0,e1\n7,101,0.5,0.25\n3,205,1.5,2.5\n", IDS),
        ("id,word,0,1\n101,cat,0.5,0.25\n205,dog,1.5,2.5\n", IDS),
        ("id,word,0,1\n101,cat,0.5,0.25\n205,dog,1.5,2.5\n", WORDS),
        ("word,kind,x,y\ncat,pet,0.5,0.25\ndog,pet,1.5,2.5\n", WORDS),
        ("word,n,emb\ncat,0.5,0.5 0.25\ndog,0.5,1.5 2.5\n", WORDS),
        ("3,-7,2\n5,0,1\n", {0: [3, -7, 2], 1: [5, 0, 1]}),
        ("e0,e1\n1,0.25\n2,2.5\n", {0: [1, 0.25], 1: [2, 2.5]}),
        ("1,0.5\n0,0.25\n1,1.5\n", {0: [1, 0.5], 1: [0, 0.25], 2: [1, 1.5]}),
        ("cat 0.5,0.25\ndog 1.5,2.5\n", WORDS),
        ("a|1,0.5,0.25\na|2,1.5,2.5\n", {b"a|1": [0.5, 0.25], b"a|2": [1.5, 2.5]}),
        ("cat 0,5\ndog 1,5\n", {b"cat": [0.5], b"dog": [1.5]}),
    ],
)
def test_a_file_with_several_readings_is_refused_and_each_hint_works(load, box, text, one_reading):
    readings = []
    for flags in hints(load(text, code=1)):
        assert box.resources() == []
        load(text, *flags)
        readings.append(rows(box))
        box.reset()
    assert len(readings) >= 2
    assert one_reading in readings


def test_columns_are_chosen_by_name_or_place(load, box):
    text = "x,word,e0,e1,2\n9,cat,0.5,0.25,8\n9,dog,1.5,2.5,8\n"
    for values in ("e0,e1", "3-4", "e*", "place:3,name:e1"):
        load(text, "--header", "--key-column=word", f"--value-columns={values}")
        assert rows(box) == WORDS
    load(text, "--header", "--key-column=place:2", "--value-columns=e1,name:2")
    assert rows(box) == {b"cat": [0.25, 8], b"dog": [2.5, 8]}
    assert "also the name of column 5" in load(text, "--header", "--key-column=2", code=1).stderr
    assert '"x", "word"' in load(text, "--header", "--key-column=id", code=1).stderr


def test_an_integer_is_rounded_only_when_asked(load, box):
    for text in ("u1,16777217\nu2,20000001\n", "u1,16777217.0\nu2,20000001.0\n"):
        assert "--value-dtype float64" in load(text, code=1).stderr
        for dtype, first in (("float64", 16777217), ("int64", 16777217), ("float32", 16777216)):
            load(text, f"--value-dtype={dtype}")
            assert rows(box)[b"u1"] == [first]
            box.reset()


def test_rows_without_keys_do_not_replace_a_table_of_words_unasked(load, box, tmp_path):
    load("a,1,2\n")
    assert "--row-numbers" in load("0.5,0.25\n1.5,2.5\n", code=1).stderr
    (tmp_path / "words").write_text("cat\ndog\n")
    load("0.5,0.25\n1.5,2.5\n", "--keys=words")
    assert rows(box) == WORDS


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_however_pandas_saves_a_frame_it_is_read_right_or_refused(load, box, seed):
    random = np.random.default_rng(seed)
    count = [2, 9, 200][seed]
    matrix = random.normal(size=(count, 3)).astype(np.float32)
    ids = random.choice(10**6, count, replace=False)
    read_unasked = 0
    for keys, name, place, has_index, has_header, is_numbered in itertools.product(
        (ids, [f"w{n}" for n in ids]), ("item_id", "sku"), (0, 3), *[(False, True)] * 3
    ):
        frame = pd.DataFrame(matrix, columns=None if is_numbered else list("xyz"))
        frame.insert(place, name, keys)
        text = io.StringIO()
        frame.to_csv(text, sep=random.choice(list(",;\t")), index=has_index, header=has_header)
        expected = {str(key).encode(): row for key, row in zip(keys, matrix.tolist(), strict=True)}
        result = load(text.getvalue(), code=None)
        if result.returncode == 0:
            assert rows(box) == expected, text.getvalue()[:200]
            read_unasked += 1
        else:
            assert ", pass --" in result.stderr or "pass --header" in result.stderr
        box.reset()
    assert read_unasked >= 32


def test_parts_spell_their_keys_alike(cli, box, tmp_path):
    for name, text in {
        "a": "101,9.5",
        "b": "101.0,0.5\n205.0,1.5",
        "c": "101.0,0.5\n1.5,0.5",
    }.items():
        (tmp_path / name).write_text("id,x\n" + text)
    cli("import", "box/t", "a", "b")
    assert rows(box) == {b"101": [0.5], b"205": [1.5]}
    assert "whole numbers" in cli("import", "box/t", "b", "c", code=1).stderr
