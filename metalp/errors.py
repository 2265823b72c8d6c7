"""The exceptions that metalp raises."""


class InputError(ValueError):
    """The data, the settings or a node's summary cannot be screened."""


class ClusterError(RuntimeError):
    """The Dask cluster could not be reached, or could not finish the work."""
