"""The repository itself: the manual's examples, generated files and the frozen public API."""
