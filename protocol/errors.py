"""One error class for each source of a failure: the caller, a peer or the network."""


class UsageError(ValueError):
    """The caller's input or settings are wrong. The command line exits with status 2."""


class PeerError(Exception):
    """Another process sent something malformed. Drivers count it and continue."""


class NetworkError(RuntimeError):
    """The network could not complete a request. The command line exits with status 1."""
