"""The callback through which a long operation reports its progress."""

from collections.abc import Callable

# The arguments are a description of the current stage, its completed count and its total count.
Progress = Callable[[str, int, int], None]


def ignore_progress(description: str, completed_count: int, total_count: int) -> None:
    pass
