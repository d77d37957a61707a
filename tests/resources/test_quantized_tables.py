"""Tables of 8-bit rows, and the commands that make serving copies."""

import numpy as np
import pytest

import tensoryard
from tests.support.arrays import bits
from tests.support.resource_contents import contents
from tests.support.trainable_tables import make_table

LAYOUT = {"key_dtype": "int64", "value_dtype": "float32", "value_shape": 64}


def assert_within_the_stated_error(got, rows):
    rows = rows.astype(np.float64)
    bound = np.ptp(rows, axis=1) / 510 * 1.0001 + 2**-22 * abs(rows).max(1)
    assert (abs(got - rows).max(1) <= bound).all()


def varied_rows(count):
    random = np.random.default_rng(1)
    spread, centre = 10 ** random.uniform(-8, 8, (2, count, 1))
    rows = spread * random.normal(size=(count, 64)) + centre * random.integers(-1, 2, (count, 1))
    return np.float32(rows)


@pytest.mark.usefixtures("each_store")
def test_every_read_gives_the_same_floats_within_the_stated_error(box):
    table, rows, keys = box.table("t", **LAYOUT, quantization="uint8"), varied_rows(900), range(900)
    feed = box.changes()
    with box.transaction() as t:
        t.insert(table, keys, rows)
        pending = t.find(table, keys)
    found = table.find(keys)
    assert_within_the_stated_error(found, rows)
    assert bits(pending.result()) == bits(found)
    exported_keys, exported = table.export()
    assert bits(exported[np.argsort(exported_keys)]) == bits(found)
    assert bits(next(iter(feed)).values[0]) == bits(found[0])
    assert bits(table.find([[3, -1, 4]], combiner="sum")[0]) == bits(found[3] + found[4])
    assert table.find([-1, 0], 7)[0].tolist() == [7] * 64


def test_a_row_that_is_read_and_stored_again_does_not_change(box):
    table = box.table("t", **LAYOUT, quantization="uint8")
    table.replace(range(30_000), varied_rows(30_000))
    before = table.export()
    table.replace(*before)
    assert (table.find(before[0][:3000]) == before[1][:3000]).all()
    assert np.array_equal(table.export()[1], before[1])


def test_equal_elements_are_exact(box):
    table = box.table("t", **LAYOUT, quantization="uint8")
    rows = np.float32([0, 0.1, -3e37])[:, None].repeat(64, 1)
    table.insert([1, 2, 3], rows)
    assert np.array_equal(table.find([1, 2, 3]), rows)


def test_takes_about_a_third_of_the_memory(box):
    tables = box.table("wide", **LAYOUT), box.table("narrow", **LAYOUT, quantization="uint8")
    for table in tables:
        table.replace(range(100_000), np.ones((100_000, 64), np.float32))
    wide, narrow = (table.describe().bytes for table in tables)
    assert narrow < 0.4 * wide


def test_refusals_name_the_cause(box):
    table = box.table("t", **LAYOUT, quantization="uint8")
    with pytest.raises(tensoryard.InvalidArgumentError, match=r"box/t.*key 8 has nan"):
        table.insert([7, 8], [[1] * 64, [np.nan] * 64])
    assert len(table) == 0
    with pytest.raises(tensoryard.InvalidArgumentError, match="too coarse to train"):
        make_table(box, "trained", quantization="uint8")
    with pytest.raises(tensoryard.InvalidArgumentError, match="float32"):
        box.table("ints", key_dtype="int64", value_dtype="int32", quantization="uint8")
    box.table("plain", **LAYOUT)
    with pytest.raises(tensoryard.InvalidArgumentError, match="quantization"):
        box.table("plain", quantization="uint8")


def trained(box, **settings):
    table = make_table(box, width=64, **settings)
    table.apply_gradients(range(500), np.random.default_rng(1).normal(size=(500, 64)))
    return table


@pytest.mark.parametrize("value_dtype", ["float32", "bfloat16"])
def test_import_makes_a_serving_copy_of_a_trained_table(box, cli, value_dtype):
    table = trained(box, value_dtype=value_dtype)
    cli("export", "box/t", "t.safetensors")
    cli("import", "box/copy", "t.safetensors", "--quantization=uint8", "--memory-bytes=1MiB")
    copy = box.table("copy", quantization="uint8", memory_bytes=1 << 20)
    assert copy.optimizer is None
    assert_within_the_stated_error(copy.find(range(500)), table.find(range(500)))
    cli("import", "box/copy", "t.safetensors")
    cli("export", "box/copy", "copy.safetensors")
    cli("import", "box/again", "copy.safetensors")
    assert contents(box.table("again", quantization="uint8")) == contents(copy)
    cli("import", "box/half", "t.safetensors", "--value-dtype=float16")
    assert bits(box.table("half").find(range(500))) == bits(table.find(range(500)).astype("f2"))


def test_a_mirror_converts_float_tables_and_follows_them(yard, box, cli):
    table, serving = trained(box, memory_bytes=50_000), yard.container("serving")
    box.table("ids", key_dtype="int64", value_dtype="int64", value_shape=64).insert([1], [[9] * 64])
    box.table("scalars", key_dtype="int64", value_dtype="float32").insert([1], [0.1])

    def mirror(*flags, source="box", to="serving"):
        cli("mirror", source, "--to", yard.address, "--to-container", to, "--once", *flags)
        return yard.container(to).table("t").find(range(600))

    mirror("--quantization=uint8")
    table.apply_gradients(range(400, 600), np.ones((200, 64)))
    assert_within_the_stated_error(mirror("--quantization=uint8"), table.find(range(600)))
    assert (
        serving.table("t").describe().spec.items()
        >= {
            "quantization": "uint8",
            "memory_bytes": 50_000,
        }.items()
    )
    for name in "ids", "scalars":
        assert contents(serving.table(name)) == contents(box.table(name))
    mirror(source="serving", to="further")
    assert cli("digest", "further").stdout == cli("digest", "serving").stdout
    assert bits(mirror("--value-dtype=float16")) == bits(table.find(range(600)).astype("f2"))
    assert bits(mirror()) == bits(table.find(range(600)))


@pytest.mark.parametrize("flag", ["--value-dtype=float16", "--quantization=uint8"])
def test_a_conversion_that_fails_leaves_the_serving_copy(yard, box, cli, flag):
    box.table("t", **LAYOUT).insert([1], [[2e38] * 64])
    mirror = "mirror", "box", "--to", yard.address, "--to-container", "serving", "--once"
    cli(*mirror)
    assert "2e+38" in cli(*mirror, flag, code=1).stderr
    assert yard.container("serving").table("t").find(1).tolist() == [np.float32(2e38)] * 64


def test_rows_of_subnormal_numbers_keep_their_steps(box):
    table = box.table("t", **LAYOUT, quantization="uint8")
    rows = np.float32(np.random.default_rng(1).normal(size=(100, 64)) * 1e-40)
    table.insert(range(100), rows)
    assert (abs(table.find(range(100)) - rows).max(1) < np.ptp(rows, axis=1) / 300).all()
