"""Creates tables that have an initializer and an optimizer, and trains them."""

from tensoryard import SGD, Adagrad, Constant, Uniform


def make_table(box, name="t", width=5, key_dtype="int64", value_dtype="float32", **settings):
    settings = {"initializer": Uniform(seed=1), "optimizer": Adagrad(0.1)} | settings
    return box.table(
        name, key_dtype=key_dtype, value_dtype=value_dtype, value_shape=width, **settings
    )


def counting_table(box, name="t", **settings):
    """Its rows are scalars, to which each gradient of -1 adds 1."""
    return make_table(box, name, (), initializer=Constant(0), optimizer=SGD(1), **settings)


def train_until(table, done):
    """Adds 1 to the first 50 rows of a `counting_table` until the event. Returns how often."""
    steps = 0
    while not steps or not done.is_set():
        table.apply_gradients(range(50), [-1] * 50)
        steps += 1
    return steps


def fill_cold_and_hot(table):
    """Fills a cap of 4,000 rows. The first 2,000 are the oldest, but the most and the last read."""
    for first in range(0, 4000, 100):
        table.lookup(range(first, first + 100))
    for _ in range(5):
        table.find(range(2000))


def hot_rows_lost(table):
    """Has new keys evict about half of the cold rows of `fill_cold_and_hot`."""
    for first in range(10_000, 10_800, 100):
        table.lookup(range(first, first + 100))
    return int((~table.contains(range(2000))).sum())
