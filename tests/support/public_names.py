"""Compares the public names with tests/public_api.txt."""

from tools import public_api


def check_public_names(present, of_frameworks):
    frozen = public_api.frozen().items()
    kept = {name: p for name, p in frozen if public_api.is_of_frameworks(name) == of_frameworks}
    assert public_api.breaks(kept, present) == []
    assert present == kept, "`make generate` adds new names to the list, for good"
