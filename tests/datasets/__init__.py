"""Dataset pipelines, the files that they read, and shared jobs."""
