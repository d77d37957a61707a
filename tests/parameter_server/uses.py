"""Programs that must give the same values wherever their state lives.

Each takes TensorFlow and a function that enters the device scope, and yields values.
"""

import contextlib
import functools
import tempfile

import numpy as np

USES = {}


def use(function):
    USES[function.__name__] = function
    return function


def sorted_rows(tf, table):
    keys, values = (part.numpy() for part in table.export())
    return np.sort(keys), values[np.argsort(keys)]


@use
def mutable_tables(tf, scope):
    for anonymous in (False, True):
        for default in (-1.0, [0.5, 2.0]):
            with scope():
                table = tf.lookup.experimental.MutableHashTable(
                    tf.string, tf.float32, default, experimental_is_anonymous=anonymous
                )
            rows = np.arange(3 * np.size(default), dtype="float32").reshape(3, *np.shape(default))
            table.insert(tf.constant(["a", "", "é"]), rows)
            table.remove(tf.constant([""]))
            yield table.lookup(tf.constant([["é", "x"], ["", "a"]])), table.size()
            yield sorted_rows(tf, table)


@use
def dense_tables(tf, scope):
    for anonymous in (False, True):
        with scope():
            table = tf.lookup.experimental.DenseHashTable(
                tf.int64, tf.int64, [0, 0], -1, -2, 8, experimental_is_anonymous=anonymous
            )
        table.insert(np.arange(20), np.arange(40).reshape(20, 2))
        table.erase(np.array([3]))
        yield table.lookup(np.array([19, 3, 99])), table.size()


@use
def static_tables(tf, scope):
    for anonymous in (False, True):
        with scope():
            words = tf.lookup.KeyValueTensorInitializer(["a", "b"], np.array([0, 1]))
            table = tf.lookup.StaticHashTable(words, -1, experimental_is_anonymous=anonymous)
            words = tf.lookup.KeyValueTensorInitializer(["a", "b"], np.array([0, 1]))
            vocabulary = tf.lookup.StaticVocabularyTable(words, 5)
        asked = tf.constant(["b", "zebra"])
        yield table.lookup(asked), vocabulary.lookup(asked), table.size(), vocabulary.size()


@use
def variables_of_every_dtype(tf, scope):
    for dtype in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    ):
        value = tf.cast(tf.reshape(tf.range(6), [2, 3]), dtype)
        with scope():
            variable = tf.Variable(value)
        yield variable.numpy()
    with scope():
        texts, empty = tf.Variable([b"", b"\xff" * 200]), tf.Variable(np.zeros((0, 3)))
    yield texts.numpy(), empty.numpy()


@use
def initial_values(tf, scope):
    tf.random.set_seed(7)
    with scope():
        yield tf.Variable(tf.zeros([40, 30])), tf.Variable(tf.ones([40, 30], tf.int64))
        for dtype in (tf.float32, tf.float64):
            for draw in (tf.random.normal, tf.random.uniform, tf.random.truncated_normal):
                yield tf.Variable(draw([7, 3], 1, 3, dtype))
                yield [draw([5], dtype=dtype, seed=3) for _ in range(3)]
        for dtype in (tf.float16, tf.bfloat16):
            yield tf.random.uniform([9], dtype=dtype), tf.random.normal([9], dtype=dtype)
        for dtype in (tf.int32, tf.int64):
            yield tf.random.uniform([9], -5, 1000, dtype)
            yield tf.random.stateless_uniform([9], [-1, 2], -5, 1000, dtype)
        kinds = "GlorotUniform", "GlorotNormal", "HeNormal", "RandomNormal", "RandomUniform"
        for name in (*kinds, "TruncatedNormal", "Zeros", "Ones"):
            initializer = getattr(tf.keras.initializers, name)
            seeds = {} if name in ("Zeros", "Ones") else {"seed": 11}
            yield tf.Variable(initializer(**seeds)((6, 5)))


@use
def reads_and_assignments(tf, scope):
    with scope():
        v = tf.Variable(np.arange(12, dtype="float32").reshape(4, 3))
    before = v.read_value()
    yield v.numpy(), v[1:3], v * 2, repr(v), v.is_initialized()
    v.assign(v + 1)
    v.assign_add(tf.ones([4, 3]))
    yield v.assign_sub(tf.fill([4, 3], 0.5))
    v[1:3, ::2].assign(-tf.ones([2, 2]))
    yield before, v, v.sparse_read([3, 0]), tf.gather(v, [[1]]), tf.nn.embedding_lookup(v, [2])
    with scope():
        yield v.numpy(), v[1:3], v * 2, tf.nn.embedding_lookup(v, [2])
        v[0].assign(v[1])
    yield v


@use
def scatters(tf, scope):
    with scope():
        v = tf.Variable(np.arange(12, dtype="float32").reshape(4, 3))
    rows = tf.IndexedSlices(tf.constant([[2.0, 9, 4], [8, 1, 3]]), tf.constant([3, 1]))
    for verb in ("update", "add", "sub", "mul", "div", "min", "max"):
        yield getattr(v, f"scatter_{verb}")(rows).numpy()
    for verb in ("update", "add", "sub"):
        yield getattr(v, f"scatter_nd_{verb}")([[0, 1], [2, 2]], [7.0, 5.0]).numpy()


def train(tf, scope, make_optimizer, in_scope, wrap=lambda step: step):
    with scope():
        table = tf.Variable(np.linspace(-1, 1, 20, dtype="float32").reshape(10, 2))
        bias = tf.Variable([0.5, -0.5])
        optimizer = make_optimizer()
        if hasattr(optimizer, "build"):
            optimizer.build([table, bias])

    @wrap
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(tf.nn.embedding_lookup(table, ids) + bias - 1))
        pairs = list(zip(tape.gradient(loss, [table, bias]), [table, bias], strict=True))
        with scope() if in_scope else contextlib.nullcontext():
            optimizer.apply_gradients(pairs)

    for ids in ([1, 4, 1], [0, 4, 9], [2, 2, 2]):
        step(tf.constant(ids))
    return table, bias


@use
def keras_optimizers(tf, scope):
    for name in ("SGD", "Adam", "Adagrad"):
        make = functools.partial(getattr(tf.keras.optimizers, name), 0.1)
        yield train(tf, scope, make, False)
        yield train(tf, scope, make, False, tf.function)
        yield train(tf, scope, make, True)


@use
def keras_optimizers_beside_their_variables(tf, scope):
    """That is where ParameterServerStrategy puts them."""
    plain = "Adadelta", "Adafactor", "Adagrad", "Adamax", "AdamW", "Ftrl", "Lamb", "Lion", "Nadam"
    options = {name: {} for name in plain} | {
        "Adam": {"amsgrad": True},
        "RMSprop": {"centered": True, "momentum": 0.5},
        "SGD": {"momentum": 0.9, "nesterov": True, "use_ema": True, "ema_overwrite_frequency": 2},
    }
    for name, keywords in options.items():
        make = functools.partial(getattr(tf.keras.optimizers, name), 0.1, **keywords)
        yield train(tf, scope, make, True, tf.function)


@use
def v1_optimizers(tf, scope):
    for name, *options in (
        *(["GradientDescent"], ["Adagrad"], ["Adam"], ["Ftrl"], ["RMSProp", 0.9, 0.5]),
        *(["Momentum", 0.9], ["Momentum", 0.9, False, "nesterov", True]),
    ):
        make = functools.partial(getattr(tf.compat.v1.train, f"{name}Optimizer"), 0.1, *options)
        yield train(tf, scope, make, False), train(tf, scope, make, True)


@use
def the_math_of_optimizers(tf, scope):
    random = np.random.default_rng(5)
    for shape in ((), (0, 3), (7,), (3, 1, 5), (2, 3, 4, 5)):
        for dtype in ("float32", "float64", "int32"):
            x = np.asarray(random.integers(-3, 4, shape), dtype)
            axes = [axis - len(shape) for axis in range(len(shape)) if random.random() < 0.6]
            keeps = bool(random.random() < 0.5)
            with scope():
                yield tf.reduce_sum(x, axes, keeps), tf.reduce_prod(x, axes, keeps)
                yield tf.reduce_any(x > 2, axes, keeps), tf.reduce_all(x > -3, axes, keeps)
                yield tf.sign(x), tf.add_n([x, x, x]), tf.raw_ops.OnesLike(x=x)
                yield tf.broadcast_to(x, (2, *shape)), tf.raw_ops.Rank(input=x)
                if x.size:
                    yield tf.reduce_mean(x, axes, keeps)
                if x.ndim:
                    yield tf.where(x)
    ids, rows = [3, 0, 3, -1], random.random((4, 2)) + 1
    with scope():
        yield tf.unique(ids), tf.math.unsorted_segment_sum(rows, ids, 5)
        yield tf.scatter_nd([[3], [0], [3], [1]], rows, [5, 2])
        yield tf.math.rsqrt(rows), tf.math.reciprocal(rows), tf.math.squared_difference(rows, 1)


@use
def matrices(tf, scope):
    random = np.random.default_rng(6)
    for shape in ((3, 5), (2, 4, 3), (1, 1), (0, 2, 2)):
        x = random.random(shape)
        with scope():
            yield tf.linalg.qr(x), tf.linalg.qr(x, full_matrices=True), tf.linalg.diag_part(x)
            yield tf.linalg.diag(x), tf.tile(x, [2, 1, 3][: x.ndim])
            yield tf.compat.v1.where(np.arange(len(x)) % 2 == 0, x, -x)
    with scope():
        yield tf.keras.initializers.Orthogonal(seed=1)((3, 4))
        yield tf.keras.initializers.Identity()((3, 3)), tf.eye(2, 3)
        yield tf.constant(["a", ""]) + tf.constant([["b"], ["cd"]]), tf.constant(["a", "b"]) + "c"
        rows = tf.Variable([[3.0, 4.0], [0.1, 0.2]])
    yield tf.nn.embedding_lookup(rows, [1, 0], max_norm=1.0)


@use
def wrapped_optimizers(tf, scope):
    kinds = tf.keras.optimizers
    for make in (
        lambda: kinds.Adam(kinds.schedules.CosineDecay(0.1, 5), clipnorm=1.0),
        lambda: kinds.LossScaleOptimizer(kinds.SGD(0.1), initial_scale=2.0),
    ):
        with scope():
            weights, optimizer = tf.Variable([1.0, 2.0]), make()
            for _ in range(2):
                optimizer.apply_gradients([(tf.constant([3.0, -1.0]), weights)])
        yield weights


@use
def saved_models(tf, scope):
    model = tf.Module()
    model.fixed = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), -1)
    model.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, -1)
    model.table.insert(["a"], [10])
    model.bias = tf.Variable(100)
    model.score = tf.function(
        lambda word: model.fixed[word] + model.table.lookup(word) + model.bias,
        input_signature=[tf.TensorSpec([None], tf.string)],
    )
    options = tf.saved_model.LoadOptions(experimental_io_device="/job:localhost")
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(model, folder)
        with scope():
            loaded = tf.saved_model.load(folder, options=options)
    yield loaded.score(["a", "b"])


@use
def keras_model(tf, scope):
    tf.keras.utils.set_random_seed(1)
    layers = tf.keras.layers
    with scope():
        model = tf.keras.Sequential(
            [layers.Input([3]), layers.Embedding(9, 4), layers.Flatten(), layers.Dense(1)]
        )
        model.compile("adam", "mse")
    ids = np.arange(48).reshape(16, 3) % 9
    yield model.fit(ids, ids.sum(1), 8, 2, verbose=0, shuffle=False).history["loss"]
    yield model.get_weights()


@use
def hashes_gathers_and_ranges(tf, scope):
    params, chance = np.arange(120).reshape(2, 3, 4, 5), np.random.default_rng(1)
    with scope():
        texts = tf.constant([chance.bytes(length) for length in range(0, 300, 3)])
        yield tf.strings.to_hash_bucket_fast(texts, 1_000_003)
        for batch_dims, axis in ((1, 1), (1, 2), (2, 2), (2, -1), (-2, 3)):
            indices = chance.integers(0, 3, (2, 3, 6))
            yield tf.raw_ops.GatherV2(
                params=params, indices=indices, axis=axis, batch_dims=batch_dims
            )
        for dtype in (tf.float32, tf.float64):
            for ends in ((0, 1, 0.1), (5, -3, -0.37), (2, 2, 1), (0, 700, 0.007)):
                yield tf.range(*(tf.constant(each, dtype) for each in ends))


@use
def random_bits_and_generators(tf, scope):
    with scope():
        for dtype in (tf.int32, tf.int64, tf.uint32, tf.uint64):
            yield tf.random.stateless_uniform([3, 3], [1, 2], None, None, dtype, alg="philox")
        # Its counter is about to carry into the high half.
        generator = tf.random.Generator.from_state([-1000, 5, 7], "philox")
    for shape in ([3], [2, 5], [1]):
        yield generator.normal(shape), generator.make_seeds(2), generator.state


@use
def keras_momentum(tf, scope):
    for use_nesterov in (False, True):
        with scope():
            var, accum = (tf.Variable(np.float32([[1, 2], [3, 4]]) * scale) for scale in (1, 0.1))
        same = {"var": var.handle, "accum": accum.handle, "lr": 0.3, "momentum": 0.9}
        same |= {"grad": np.float32([[5, -1], [2, 7]]), "use_nesterov": use_nesterov}
        tf.raw_ops.ResourceApplyKerasMomentum(**same)
        tf.raw_ops.ResourceSparseApplyKerasMomentum(**same, indices=[1, 1])
        yield var, accum


@use
def checkpoints(tf, scope):
    with scope():
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.string, "")
        dense = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, 0, -1, -2, 8)
        v = tf.Variable([1.0, 2.0])
    table.insert(np.array([4]), ["four"])
    dense.insert(np.array([4, 5]), np.array([1, 2]))
    checkpoint = tf.train.Checkpoint(table=table, dense=dense, v=v)
    options = tf.train.CheckpointOptions(experimental_io_device="/job:localhost")
    with tempfile.TemporaryDirectory() as folder:
        path = checkpoint.save(f"{folder}/model", options)
        v.assign([0, 0])
        table.insert(np.array([5]), ["five"])
        dense.erase(np.array([4]))
        checkpoint.restore(path, options).assert_consumed()
        yield v, sorted_rows(tf, table), dense.lookup(np.array([4, 5, 6]))


@use
def default_checkpoints(tf, scope):
    with scope():
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        v = tf.Variable([1.0, 2.0])
    checkpoint = tf.train.Checkpoint(table=table, v=v, step=tf.Variable(0))
    with tempfile.TemporaryDirectory() as folder:
        manager = tf.train.CheckpointManager(checkpoint, folder, max_to_keep=2)
        for step in range(3):
            table.insert([f"key {step}"], np.array([step]))
            v.assign_add([1, 1])
            manager.save()
        yield [len(manager.checkpoints), len(tf.io.gfile.glob(f"{folder}/*.index"))]
        yield [name.endswith("_temp") for name in tf.io.gfile.listdir(folder)].count(True)
        checkpoint.restore(manager.checkpoints[0]).assert_consumed()
        yield v, table.lookup(tf.constant(["key 1", "key 2"]))
        with scope():
            wide = tf.Variable(np.arange(600.0).reshape(6, 100))
            yield tf.slice(wide, [1, 98], [2, -1]), tf.slice(wide, [6, 0], [0, 3])
        policy = tf.train.experimental.MaxShardSizePolicy(500)
        options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
        path = tf.train.Checkpoint(wide=wide).write(f"{folder}/wide", options)
        wide.assign(np.zeros((6, 100)))
        tf.train.Checkpoint(wide=wide).read(path).assert_consumed()
        yield wide


@use
def vocabulary_files(tf, scope):
    with tempfile.TemporaryDirectory() as folder:
        tf.io.write_file(f"{folder}/words", "the\r\n cat\nnaïve\nlast")
        tf.io.write_file(f"{folder}/fields", "7,0.5,x\n-3,1e3,\n")
        tf.io.write_file(f"{folder}/odd", "\ufeffa\na\rb\nab\n\r\r\nz\r")
        for name, keys, default, *arguments in (
            ("odd", [0, 1, 2, 3, 4, 5], "?", tf.int64, -1, tf.string, -2),
            ("words", [" cat", "cat", "naïve", "last"], -1, tf.string, -2, tf.int64, -1),
            ("words", ["the", "naïve"], -1, tf.string, -2, tf.int64, -1, 2, "\t", None, 5),
            ("words", [0, 3, 4], "?", tf.int64, -1, tf.string, -2),
            ("fields", [-3, 7, 0], 0.0, tf.int32, 0, tf.float32, 1, None, ","),
            ("fields", [-3, 7, 0], "?", tf.int64, 0, tf.string, 2, None, ","),
        ):
            with scope():
                file = tf.lookup.TextFileInitializer(f"{folder}/{name}", *arguments)
                table = tf.lookup.StaticHashTable(file, default)
                yield table.size(), table.lookup(tf.constant(keys, arguments[0]))


@use
def names_of_files(tf, scope):
    with scope():
        yield tf.strings.join([["a", ""], "-", ["b", "c"]], "/"), tf.strings.join(["x", "y"])
        yield tf.strings.regex_full_match(["s3://b", "/s3://b"], "^s3://.*")


@use
def staging_queues(tf, scope):
    from tensorflow.python.ops.data_flow_ops import StagingArea

    @tf.function
    def run():
        with scope():
            area = StagingArea([tf.int32, tf.string], capacity=4)
            for number in (5, 3, 9):
                area.put([tf.constant(number), tf.constant(str(number))])
            results = [area.size(), area.peek(1), area.get(), area.get()]
            area.put([tf.constant(1), tf.constant("1")])
            results += [area.peek(0), area.peek(1)]
            area.clear()
            return results, area.size()

    yield run()


@use
def staging_maps(tf, scope):
    from tensorflow.python.ops.data_flow_ops import MapStagingArea

    # TensorFlow's class cannot give a tuple back outside of a graph.
    @tf.function
    def run(ordered):
        with scope():
            area = MapStagingArea([tf.float32, tf.string], names=["x", "text"], ordered=ordered)
            seven = tf.constant(7, tf.int64)
            area.put(seven, {"x": tf.ones(2), "text": tf.constant("7")})
            area.put(seven - 4, {"x": tf.constant(3.0)})
            seen = [area.size(), area.incomplete_size(), area.peek(seven), area.get(), area.size()]
            area.clear()
            return seen, area.incomplete_size()

    yield run(True), run(False)


def branching(tf, v, table):
    @tf.function
    def run(n):
        total = 0.0
        for i in tf.range(n):
            if i % 2 == 0:
                v.assign_add(1.0)
                j = 0
                while j < i:
                    table.insert([tf.cast(j, tf.int64)], [v.read_value()])
                    j += 1
            else:
                total += v * tf.reshape(table.lookup(tf.constant(1, tf.int64)), [])
        branches = [lambda: v.assign(0.5) + 0, lambda: v + 1, lambda: v.assign_sub(2.0) + 0]
        return total, tf.switch_case(n, branches), table.size()

    return run


@use
def functions(tf, scope):
    with scope():
        v = tf.Variable(1.0)
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, -1.0)
    run = branching(tf, v, table)
    for n in (0, 1, 2, 7):
        yield run(tf.constant(n)), v.numpy()
        with scope():
            yield run(tf.constant(n)), v.numpy()


@use
def map_functions_of_local_datasets(tf, scope):
    with scope():
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
        v = tf.Variable(np.int64(100))
    table.insert(np.array([1, 3]), np.array([10, 30]))
    yield table.size()
    yield list(tf.data.Dataset.range(5).map(lambda key: table.lookup(key) + v))


@use
def a_large_tensor(tf, scope):
    value = np.random.default_rng(0).random((3000, 1024), "float32")
    with scope():
        v = tf.Variable(value)
    yield v.numpy(), tf.function(lambda x: v.assign_add(x) * 1)(value)
