"""The analysis of one column against the target, and the ranking of all columns."""
