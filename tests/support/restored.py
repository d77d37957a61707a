"""What a restore makes of a container. It imports nothing of the project, for released_job.py."""

import dataclasses


def as_restored(found):
    """What `everything` has found, as a restore brings it back: with every lease void."""
    restored = dict(found)
    for (name, kind), parts in found.items():
        if kind == "dataset":
            spec, element_spec, jobs, elements = parts
            jobs = {job: dataclasses.replace(info, leased=0) for job, info in jobs.items()}
            restored[name, kind] = spec, element_spec, jobs, elements
        elif kind.endswith("_map"):
            spec, state, held = parts
            state = state | {"ready": state["ready"] + state["leased"], "leased": 0}
            held = dict(held)
            ends = {"leased": "ready", "filling": "incomplete"}
            for leased, key in [place for place in held if place[0] in ends]:
                attempts, components = held.pop((leased, key))
                held[ends[leased], key] = attempts - 1, components
            restored[name, kind] = spec, state, held
        elif kind == "model":
            restored[name, kind] = parts[0], parts[1] | {"uploads": 0}, parts[2]
    return restored
