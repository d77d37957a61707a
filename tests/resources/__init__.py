"""Variables, tables, staging maps and quantile streams."""
