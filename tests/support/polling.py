"""Waits for a condition to come true."""

import time

import tensoryard


def wait_until(condition):
    give_up = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.01)


def succeeds(action):
    try:
        action()
    except (tensoryard.Error, OSError):
        return False
    return True
