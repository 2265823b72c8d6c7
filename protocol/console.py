"""A role's output on standard error: log lines and the final error message."""

import os
import sys
import time
from collections.abc import Callable

from protocol.errors import NetworkError, UsageError


def log_message(text: str) -> None:
    """Write a timestamped line. A write error is ignored, so that it cannot stop the role."""
    _write_line(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}")


def run_with_exit_status(role: str, main_function: Callable[[], int | None]) -> int:
    """Call `main_function`, and convert an expected error to one line and an exit status."""
    try:
        return main_function() or 0
    except (UsageError, NetworkError, OSError) as error:
        _write_line(f"{role}: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130


def escape_control_characters(text: str) -> str:
    """Escape text from a peer, which must not forge log lines or control the terminal."""
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in text
    )


def _write_line(text: str) -> None:
    try:
        os.write(sys.stderr.fileno(), escape_control_characters(text).encode() + b"\n")
    except OSError:
        return
