"""Reads what resources hold into plain values that tests can compare with `==`."""

import numpy as np

from tests.support.arrays import bits


def contents(table):
    """A table's rows by key, bit for bit."""
    keys, values = table.export()
    rows = {repr(key): bits(values[i : i + 1]) for i, key in enumerate(keys.tolist())}
    assert len(rows) == len(keys)
    return rows


def with_slots(table):
    """A table's keys, rows and slots in order, bit for bit."""
    keys, *columns = table.export_with_slots()
    return [bits(column[np.argsort(keys)]) for column in (keys, *columns)]


def tuples(staged):
    """A map's tuples by state and key, bit for bit."""
    return {
        ("filling" if state == "incomplete" and item.lease_id else state, item.key): (
            item.attempts,
            ({name: bits(array) for name, array in item.items()}, item.group, item.version),
        )
        for state in ("incomplete", "ready", "leased", "failed")
        for item in staged.scan(state)
    }


def versions(model, state):
    """A model's kept versions by number, bit for bit."""
    latest, count = state["version"], model.describe().size
    kept = map(model.get, range(latest - count + 1, latest + 1))
    return {int(each.version): [(name, bits(each[name])) for name in each] for each in kept}


def items(buffer):
    """A replay buffer's priorities and items, oldest first, without keys: a restore moves those."""
    pages = [[priorities, *values.values()] for _, priorities, values in buffer.scan()]
    return [bits(np.concatenate(column)) for column in zip(*pages, strict=True)]


def distribution(stream):
    quantiles = stream.quantiles(np.linspace(0, 1, 101))
    return list(map(bits, [quantiles, *vars(stream.stats()).values(), *stream.boundaries()]))


def everything(container):
    """Each resource's spec and contents, bit for bit."""
    found = {}
    for info in container.resources():
        name, kind = info.handle.name, info.handle.kind
        state = {key: value for key, value in info.state.items() if key not in ("shard", "slot")}
        if kind == "variable":
            found[name, kind] = info.spec, bits(container.variable(name).read())
        elif "optimizer" in info.spec:
            found[name, kind] = info.spec, with_slots(container.table(name))
        elif kind == "table":
            found[name, kind] = info.spec, info.size and contents(container.table(name))
        elif kind == "dataset":
            dataset = container.dataset(name)
            found[name, kind] = (
                info.spec,
                dataset.element_spec,
                dataset.jobs(),
                list(map(repr, dataset)),
            )
        elif kind == "model":
            found[name, kind] = info.spec, state, versions(container.model(name), state)
        elif kind == "replay_buffer":
            found[name, kind] = info.spec, state, items(container.replay_buffer(name))
        elif kind == "quantile_stream":
            found[name, kind] = info.spec, state, distribution(container.quantile_stream(name))
        else:
            staged = container.staging_map(name, ordered=kind == "ordered_map")
            found[name, kind] = info.spec, state, tuples(staged)
    return found
