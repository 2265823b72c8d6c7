"""An output directory: locked before the work starts, and replaced only by complete results."""

import contextlib
import fcntl
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from nearfirst.common.interrupts import postpone_interrupts
from nearfirst.storage.files import name_path_in_errors, sync_file
from nearfirst.storage.schema import SUMMARY_FILE
from protocol.errors import UsageError

_DEFAULT_PARENT = Path("runs")


class OutputDirectory:
    """A directory that this process has locked. Files that are not results are never touched."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def stage_files(self, obsolete: Iterable[str] = ()) -> Iterator[Path]:
        """Yield a temporary directory, and commit its files unless the block raises."""
        with name_path_in_errors(self.path):
            staging_directory = Path(tempfile.mkdtemp(prefix=".staging-", dir=self.path))
            try:
                yield staging_directory
                self.commit_files(staging_directory, obsolete)
            except OSError as error:
                if isinstance(error.filename, str):
                    error.filename = error.filename.replace(f"{staging_directory.name}/", "")
                raise
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)

    @contextlib.contextmanager
    def open_work_directory(self, file_names: Iterable[str]) -> Iterator[Path]:
        """Yield the directory for results that are written incrementally.

        That is `path`, unless one of `file_names` exists there. Then it is a new subdirectory,
        which remains if the caller does not pass it to `commit_files`.
        """
        if not any(os.path.lexists(self.path / name) for name in file_names):
            yield self.path
            return
        work_directory = _create_timestamped_directory(self.path, prefix="incomplete_")
        try:
            yield work_directory
        finally:
            _remove_if_empty(work_directory)

    def commit_files(self, source: Path, obsolete: Iterable[str] = ()) -> None:
        """Move the files of the subdirectory `source` here, and delete the `obsolete` ones.

        Either all of this happens or none. The summary is the first file out and the last one in,
        so even after SIGKILL no summary stands beside another run's tables.
        """
        if source == self.path:
            return
        new_names = [path.relative_to(source) for path in source.rglob("*") if path.is_file()]
        new_names.sort(key=_get_commit_order)
        old_names = sorted({*new_names, *map(Path, obsolete)}, key=_get_commit_order, reverse=True)
        old_paths = [self.path / name for name in old_names if (self.path / name).is_file()]
        for name in new_names if old_paths else ():
            sync_file(source / name)
        with postpone_interrupts():
            backup = Path(tempfile.mkdtemp(prefix=".replaced-", dir=self.path))
            try:
                _rename_all(
                    [(path, backup / path.relative_to(self.path)) for path in old_paths]
                    + [(source / name, self.path / name) for name in new_names]
                )
            except OSError:
                _remove_if_empty(*backup.iterdir(), backup)
                raise
            shutil.rmtree(backup)
            shutil.rmtree(source)
            _remove_if_empty(*{path.parent for path in old_paths} - {self.path})


@contextlib.contextmanager
def claim_output_directory(
    path: Path | str | None, overwrite: bool = False
) -> Iterator[OutputDirectory]:
    """Create, check and lock `path`; None means a new directory in runs/.

    Raises UsageError if it is not writable, is locked, or is not empty and `overwrite` is false.
    A directory that was created here and is still empty at the end is removed.
    """
    is_new = path is None or not os.path.lexists(path)
    create_writable_directory(directory := Path(_DEFAULT_PARENT if path is None else path))
    if path is None:
        directory = _create_timestamped_directory(directory)
    with _lock_directory(directory):
        if not overwrite and any(directory.iterdir()):
            raise UsageError(
                f"{directory} is not empty; choose another directory, or pass --overwrite"
            )
        try:
            yield OutputDirectory(directory)
        finally:
            if is_new:
                _remove_if_empty(directory)


def create_writable_directory(path: Path) -> None:
    """Create `path` if it is absent. Raises UsageError unless a file can be created in it."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UsageError(f"cannot write to the directory {path}: {error.strerror}") from error


@contextlib.contextmanager
def _lock_directory(path: Path) -> Iterator[None]:
    """The kernel releases the lock however the process ends."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another command is writing to {path}") from None
        except OSError:
            pass  # NFS cannot lock a directory
        yield
    finally:
        os.close(descriptor)


def _create_timestamped_directory(parent: Path, prefix: str = "") -> Path:
    stem = prefix + time.strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        path = parent / (stem if attempt == 1 else f"{stem}_{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


def _get_commit_order(name: Path) -> tuple[bool, int]:
    return name.name == SUMMARY_FILE, -len(name.parts)


def _rename_all(renames: list[tuple[Path, Path]]) -> None:
    """Apply every (source, destination) rename, or undo those that were applied."""
    with contextlib.ExitStack() as rollback:
        for source, destination in renames:
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.rename(destination)
            rollback.callback(destination.rename, source)
        rollback.pop_all()


def _remove_if_empty(*directories: Path) -> None:
    for directory in directories:
        with contextlib.suppress(OSError):
            directory.rmdir()
