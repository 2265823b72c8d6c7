"""Score functions, LP statistics, hypothesis tests and meta-analysis, on arrays."""
