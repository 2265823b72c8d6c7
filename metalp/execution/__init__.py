"""Execution of a screening: in threads, in batches or on a Dask cluster."""
