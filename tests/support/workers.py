"""Functions for worker processes, which must be able to import them by name."""


def add_fifty(variable):
    for _ in range(50):
        variable.assign_add(1)
