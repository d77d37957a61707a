"""Building pipelines, and reading datasets."""
