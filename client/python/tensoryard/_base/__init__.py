"""Tensors, values, errors and threads: what every other part of the client uses."""
