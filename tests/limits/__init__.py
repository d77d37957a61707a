"""Size and memory limits, and isolation between clients."""
