"""Helpers for the tests of `tensoryard import`."""

import re
import shlex


def rows(box):
    keys, values = box.table("t").export()
    return dict(zip(keys.tolist(), values.tolist(), strict=True))


def hints(result):
    """The flags of each reading that an error offers."""
    return [shlex.split(flags) for flags in re.findall(r"^  .*, pass (.*)$", result.stderr, re.M)]
