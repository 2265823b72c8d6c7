"""Translates MetaLP's exceptions into those that the command line and the Python API document."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import metalp
from protocol.errors import NetworkError, UsageError


@contextmanager
def translate_metalp_errors() -> Iterator[None]:
    try:
        yield
    except metalp.InputError as error:
        raise UsageError(str(error)) from error
    except metalp.ClusterError as error:
        raise NetworkError(str(error)) from error
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise UsageError(
            f"{tempfile.gettempdir()} has no space left for the table's columns; "
            "set TMPDIR to a directory with more free space"
        ) from error
