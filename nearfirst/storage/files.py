"""Writes that leave no partial file or partial record, and whose errors name the path."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def name_path_in_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """The OSError of a failed write, such as ENOSPC, carries no file name of its own."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = os.fspath(path)
        raise


def append_bytes(path: Path, data: bytes) -> None:
    """Append all of `data`, or none of it."""
    with name_path_in_errors(path), open(path, "ab", buffering=0) as file:
        original_size = file.tell()
        try:
            write_all(file, data)
        except BaseException:
            if original_size:
                file.truncate(original_size)
            else:
                path.unlink()
            raise


def write_all(file: IO[bytes], data: bytes) -> None:
    """An unbuffered file may accept only a part in one call."""
    remaining = memoryview(data)
    while remaining:
        remaining = remaining[file.write(remaining) :]


def replace_file(path: Path, data: bytes) -> None:
    """Write `data` to `path` atomically: a failure leaves the previous content."""
    target = path.resolve()
    temporary_path = target.with_name(f".nearfirst-{os.getpid()}.tmp")
    try:
        temporary_path.write_bytes(data)
        if target.exists():
            sync_file(temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def sync_file(path: Path) -> None:
    """Flush to the disk. Some file systems report ENOSPC only now."""
    with name_path_in_errors(path), open(path, "rb") as file:
        os.fsync(file.fileno())
