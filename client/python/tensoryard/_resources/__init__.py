"""The typed objects: tables, variables, staging maps, quantile streams and changes."""
