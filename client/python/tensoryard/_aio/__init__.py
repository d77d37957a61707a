"""The classes of `tensoryard.aio`. Each wraps the blocking class of its name."""
