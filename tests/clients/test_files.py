"""`tensoryard import` and `export`."""

import csv
import json
import struct

import numpy as np
import pytest
import safetensors.numpy

from tests.clients.importing import rows
from tests.support.arrays import DTYPES, random_array, strings
from tests.support.resource_contents import contents

PETS = {b"cat": [0.5, -1.25], b"dog": [2, 0.125]}


@pytest.mark.parametrize(
    "text",
    [
        "cat,0.5,-1.25\ndog,2,0.125",
        "cat\t0.5\t-1.25\ndog\t2\t0.125\n",
        "cat 0.5 -1.25\ndog 2 0.125\n",
        "cat|0.5|-1.25\rdog|2|0.125\r",
        "2 2\ncat 0.5 -1.25 \ndog 2 0.125 \n",
        "cat\t0.5 -1.25\ndog\t2   0.125\n",
        "\ufeffcat,0.5,-1.25\r\n\r\n,,\r\ndog,2,0.125,\r\n\r\n",
        "\ufeffWord;X;Y\r\ncat;0,5;-1,25\r\ndog;2;0,125\r\n",
        "word x y\ncat 0,5 -1,25\ndog 2 0,125\n",
        '"word","x","y"\n"cat","0,5","-1,25"\n"dog","2","0,125"\n',
        '"x" "y"\n"cat" 0.5 -1.25\n"dog" 2 0.125\n',
        "cat, +.5, -125E-2\ndog, 2. , 0.125\n",
        "Pets of 2024,,\nExported,2024\n\nword,x,y\ncat,0.5,-1.25\ndog,2,0.125\n",
        "sep=;\ncat;0.5;-1.25\ndog;2;0.125\n",
        ",0,1\ncat,0.5,-1.25\ndog,2,0.125\n",
        "cat,9,9\ndog,2,0.125\ncat,0.5,-1.25\n",
    ],
)
def test_text_as_people_save_it_gives_the_same_table(load, box, text):
    load(text)
    assert rows(box) == PETS


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (
            ', 1 2\n" 1 2\n# 1 2\n. . . 1 2\n2024 1 2\n"x" 1 2\n',
            [",", '"', "#", ". . .", "2024", '"x"'],
        ),
        ('a\t1\t2\n"\t1\t2\n5"\t1\t2\nroute 66\t1\t2\n', ["a", '"', '5"', "route 66"]),
        (
            '"a,b",1,2\n"two\nlines",1,2\n"say ""hi""",1,2\n"",1,2\n',
            ["a,b", "two\nlines", 'say "hi"', ""],
        ),
        ("item 1,1,2\nitem 2,1,2\n", ["item 1", "item 2"]),
        ("007,1,2\nNaN,1,2\n", ["007", "NaN"]),
    ],
)
def test_keys_are_kept_as_written(load, box, text, keys):
    load(text)
    assert rows(box) == {key.encode(): [1, 2] for key in keys}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,1,2\nb,1,oops\n", 'line 2: column 3 must be a number that fits float32, got "oops"'),
        ("a,1,oops\nb,1,2\n", "line 1: column 3"),
        ("k,x,y\na,x,y\nb,1,2\n", "line 2: column 2"),
        ("a,1,2\n\nb,1\nc,1,2\n", "line 3: expected 3 columns"),
        ("a 1\nb 1 2\nc 1 2\n", "line 1: expected 3 columns"),
        ("a, 1, 2\nb, x, 2\n", "line 2: column 2"),
        ("a,1,2\nb,,2\n", "line 2: column 2"),
        ("a,1,2\n,1,2\n", "line 2: the key is missing"),
        ("a,1,2\nb,1,1e39\n", "line 2: column 3"),
        ('a,1,2\n"b,x,2\nc,1,2\n', "line 2: a quote is not closed"),
        ("a;0,5;1\nb;1.234,5;1\n", "line 2: "),
        (
            'a,"1,234",2\nb,1,2\n',
            'line 1: "1,234" could have a decimal mark or a thousands separator',
        ),
        ("3 2\na 1 2\nb 1 2\n", "line 1 announces 3 rows, but 2 follow"),
        ("a,1,2\n" * 300_000 + "b,1,2,3\n", "line 300001: "),
        ("a,1,2\n".encode("utf-16"), "UTF-16"),
        ("\n\n", "no rows"),
        ("word,x,y\n", "no rows"),
        ("a,1,oops\nb,oops,nope\nc,1,2\n", "line 1: column 3"),
        ("a,NA,NA\nb,1,2\n", "line 1: column 2"),
        ("a,0.5x,y\nb,1,2\n", "line 1: column 2"),
        ("item,0,1\na,.1,.2\n", "line 1 could be a row or a header"),
        ("a 0.1,0.2,0.3\nb 0.3,0.4,0.5\n", "mixed two separators"),
        ("a,0.5 0.25\nb,0.5\nc,1.5 2.5\n", "line 2: column 2 must have 2 numbers"),
        ('a,"[0.5 ... 1.5]"\n', "the vector was shortened"),
        ('a,"1,234.5"\nb,"2,345.5"\nc,1\n', "line 1: column 2"),
        ("word,x,y\na,1,2\nword,y,x\nb,2,1\n", "line 3: the header comes again"),
        ("w,x,y\na,1,\nb,2,\n", "line 2: the header above it has 3 columns"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_file_is_explained_and_changes_nothing(load, yard, box, text, message):
    result = load(text, code=1)
    assert message in result.stderr
    assert (result.stdout, yard.resources()) == ("", [])
    load("cat,0.5,-1.25\ndog,2,0.125")
    load(text, code=1)
    assert rows(box) == PETS


def test_flags_and_the_existing_table_set_the_layout(load, cli, box):
    load("7.0e+00,1,2.0\n", "--key-dtype=int32", "--value-dtype=uint8", "--value-shape=2x1")
    cli("import", "box/t", "-", input="-8 3 4\n")
    assert rows(box) == {-8: [[3], [4]]}
    assert "fits uint8" in load("1,256,0\n", code=1).stderr
    assert "the key must be int32" in load("cat,1,2\n", code=1).stderr
    assert "value_shape [2,1], not [3]" in load("1,1,2,3\n", "--key-column=1", code=1).stderr


def test_a_count_line_with_the_wrong_width_is_refused(load):
    assert "announces 2 numbers" in load("1 2\na 0.5 0.5 0.5\n", name="f.vec", code=1).stderr


def test_rows_of_one_number_are_told_from_headers(load, box):
    for text in ("name,1\nage,2\n", "2 1\nname 1\nage 2\n"):
        load(text)
        assert rows(box) == {b"name": [1], b"age": [2]}


def test_flags_overrule_what_would_be_assumed(load, box):
    assert "spreadsheet's sum" in load("a,5,6\nTotal,5,6\n").stderr
    assert "skipped line 1" in load("id,0,1\na,5,6\n").stderr
    load("id,0,1\n", "--no-header")
    assert rows(box) == {b"id": [0, 1]}
    load("year,2023,2024\na,5,6\n", "--header")
    assert rows(box) == {b"a": [5, 6]}
    load("junk\t1\na\t1,500\t2\n", "--skip-lines=1", "--decimal=comma", "--separator=tab")
    assert rows(box) == {b"a": [1.5, 2]}


AWKWARD_KEYS = [
    *(b"", b" ", b'"', b'"a,1,2\nb', b"a\r\nb", b"\r", b"\t", b"=1+1", b"'", b"'=", b"-1", b"@"),
    *(b"\xff\0", b"\xef\xbb\xbfkey", b"key:string", b"a;b|c", b"\x0b"),
]


@pytest.mark.parametrize("extension", ["safetensors", "parquet", "csv", "tsv"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_import_reads_back_exactly_what_export_wrote(cli, box, dtype, extension):
    random = np.random.default_rng(1)
    for number, (keys, shape) in enumerate(
        [
            (strings(AWKWARD_KEYS), (2, 3)),
            (np.array([-(2**63), 2**63 - 1, *range(2000)]), ()),
            (np.zeros(0, np.int32), (1,)),
        ]
    ):
        table = box.table(f"t{number}", key_dtype=keys.dtype, value_dtype=dtype, value_shape=shape)
        values = random_array(random, dtype, (len(keys), *shape))
        is_widened = (extension, dtype) == ("parquet", "bfloat16")  # A NaN then loses its bits.
        if is_widened:
            values[values.view(np.uint16) & 0x7F80 == 0x7F80] = 0
        table.insert(keys, values)
        lacks = {"safetensors": (), "parquet": "complex"}.get(extension, ("string", "complex"))
        if dtype.startswith(lacks):
            assert (
                "use .safetensors"
                in cli("export", f"box/t{number}", f"f.{extension}", code=1).stderr
            )
            continue
        cli("export", f"box/t{number}", f"f.{extension}")
        flags = ["--value-dtype=bfloat16"] if is_widened else []
        assert cli("import", f"box/copy{number}", f"f.{extension}", *flags).stderr == ""
        copy = box.table(f"copy{number}")
        assert copy.describe().spec == table.describe().spec
        assert contents(copy) == contents(table)


@pytest.mark.parametrize("extension", ["safetensors", "parquet", "csv", "vec"])
def test_a_table_of_many_pages_goes_through_a_file(cli, box, extension):
    table = box.table("t", key_dtype="string", value_dtype="float32", value_shape=[40])
    keys = ['"', *(f'"{i}"' for i in range(20_000))]
    table.replace(keys, np.random.default_rng(1).standard_normal((len(keys), 40), np.float32))
    cli("export", "box/t", f"f.{extension}")
    cli("import", "box/copy", f"f.{extension}")
    assert contents(box.table("copy")) == contents(table)


def test_exported_keys_stay_text_in_a_spreadsheet(load, cli, tmp_path):
    load("=cmd(),1\n+1,1\n@x,1\n")
    cli("export", "box/t", "f.csv")
    cells = [row[0] for row in csv.reader((tmp_path / "f.csv").read_text().splitlines())]
    assert cells == ["key:string", "'=cmd()", "'+1", "'@x"]


def test_an_export_keeps_a_files_permissions(load, cli, tmp_path):
    load("a,1\n")
    (tmp_path / "f.csv").touch(0o600)
    cli("export", "box/t", "f.csv")
    assert (tmp_path / "f.csv").stat().st_mode & 0o777 == 0o600


def test_a_failed_export_leaves_the_old_file(load, cli, tmp_path):
    load("two words,1\n")
    (tmp_path / "f.vec").write_text("old")
    assert "has blanks" in cli("export", "box/t", "f.vec", code=1).stderr
    assert "--format" in cli("export", "box/t", "f.npy", code=1).stderr
    assert "not stdout" in cli("export", "box/t", "-", "--format=csv", code=1).stderr
    assert "No such file" in cli("export", "box/t", "missing/f.csv", code=1).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["f.vec", "rows.txt"]
    assert (tmp_path / "f.vec").read_text() == "old"


def test_safetensors_are_exchanged_with_their_own_library(load, cli, box, tmp_path):
    tensors = {"keys": np.array([5, 6, 7]), "values": np.array([[1], [2], [3]], np.float16)}
    load(safetensors.numpy.save(tensors), name="no-extension")
    cli("export", "box/t", "f.safetensors")
    again = safetensors.numpy.load_file(tmp_path / "f.safetensors")
    assert {name: (a.dtype, a.tolist()) for name, a in again.items()} == {
        name: (a.dtype, a.tolist()) for name, a in tensors.items()
    }


def test_a_models_matrix_takes_its_keys_from_a_vocabulary(load, box, tmp_path):
    model = safetensors.numpy.save({"emb": np.float32(list(PETS.values())), "bias": np.zeros(2)})
    assert '--tensor:\n  "bias" [2]\n  "emb" [2,2]' in load(model, code=1).stderr
    for vocabulary, text in (("cat\n", "has 1 keys"), ("a\nb\nc\n", "has more keys")):
        (tmp_path / "vocab").write_text(vocabulary)
        assert text in load(model, "--tensor=emb", "--keys=vocab", code=1).stderr
    (tmp_path / "vocab").write_text("a\nb", encoding="utf-16")
    assert "UTF-16" in load(model, "--tensor=emb", "--keys=vocab", code=1).stderr
    (tmp_path / "vocab").write_bytes(b"\xef\xbb\xbfcat\r\ndog\r\n\r\n")
    load(model, "--tensor=emb", "--keys=vocab")
    assert rows(box) == PETS
    box.reset()
    assert "row numbers" in load(model, "--tensor=emb").stderr
    assert rows(box) == dict(enumerate(PETS.values()))


def stored(header):
    text = header if isinstance(header, bytes) else json.dumps({"values": header}).encode()
    return struct.pack("<Q", len(text)) + text + bytes(8)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "header does not fit"),
        (struct.pack("<Q", 2**63) + b"{}", "header does not fit"),
        (stored(b"[" * 100_000), "malformed"),
        (stored({"dtype": "F32"}), "malformed"),
        (stored({"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}), "cut short"),
        (stored({"dtype": "F32", "shape": [4], "data_offsets": [0, 8]}), "does not take 8 bytes"),
        (stored({"dtype": "F32", "shape": [2**62, 4], "data_offsets": [0, 0]}), "2^56"),
        (stored({"dtype": "F32", "shape": [2**50, 0], "data_offsets": [0, 0]}), "rows are empty"),
        (stored({"dtype": "F8_E4M3", "shape": [8], "data_offsets": [0, 8]}), "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_safetensors_are_refused(load, yard, data, message):
    assert message in load(data, name="f.safetensors", code=1).stderr
    assert yard.resources() == []


@pytest.mark.parametrize("key_dtype", ["int64", "int32", "string"])
@pytest.mark.parametrize("dtype", ["int8", "float16", "string"])
def test_each_exported_tensor_starts_at_a_multiple_of_its_element_size(
    cli, box, tmp_path, key_dtype, dtype
):
    table = box.table("t", key_dtype=key_dtype, value_dtype=dtype, value_shape=[3])
    table.insert(
        ["a"] if key_dtype == "string" else [1],
        random_array(np.random.default_rng(1), dtype, (1, 3)),
    )
    cli("export", "box/t", "f.safetensors")
    data = (tmp_path / "f.safetensors").read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    for name, array in safetensors.numpy.load(data).items():
        assert (8 + length + header[name]["data_offsets"][0]) % array.itemsize == 0
