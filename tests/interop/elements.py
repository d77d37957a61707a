"""Turns dataset elements into plain values that tests can compare with `==`."""

import numpy as np
import tensorflow as tf


def flat(elements):
    return [
        [
            (
                np.asarray(part).dtype.kind == "S" or np.asarray(part).dtype,
                np.asarray(part).tolist(),
            )
            for part in tf.nest.flatten(element)
        ]
        for element in elements
    ]
