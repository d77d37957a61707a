"""Creates a table that has an initializer and an optimizer."""

from tensoryard import Adagrad, Uniform


def make_table(box, name="t", width=5, key_dtype="int64", value_dtype="float32", **settings):
    settings = {"initializer": Uniform(seed=1), "optimizer": Adagrad(0.1)} | settings
    return box.table(
        name, key_dtype=key_dtype, value_dtype=value_dtype, value_shape=width, **settings
    )
