"""Calls into a TensorFlow session."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def callable_of(session: Any, *fetches_and_feeds: Any) -> Callable[..., Any]:
    """Like `make_callable`, but sends a call again that the server mistakes for a repeat.

    TensorFlow's server refuses a request whose random id it has seen lately, without running it.
    """
    import tensorflow as tf

    run = session.make_callable(*fetches_and_feeds)

    def call(*arguments: Any) -> Any:
        try:
            return run(*arguments)
        except tf.errors.AbortedError as error:
            if "received twice" not in error.message:
                raise
            return run(*arguments)

    return call
