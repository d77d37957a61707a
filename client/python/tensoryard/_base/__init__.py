"""Tensors, values, errors and threads: the helpers that the rest of the client builds on."""
