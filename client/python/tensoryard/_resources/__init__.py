"""The typed objects for tables, variables, staging maps, quantile streams and change feeds."""
