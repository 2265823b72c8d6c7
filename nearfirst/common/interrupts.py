"""Control over when Ctrl-C and SIGTERM take effect. Python delivers both to the main thread."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def _replace_handlers(
    is_selected: Callable[[Any], bool], handler: Callable[[int, Any], object]
) -> Iterator[None]:
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in _SIGNALS if is_main_thread}
    previous = {number: original for number, original in previous.items() if is_selected(original)}
    try:
        for number in previous:
            signal.signal(number, handler)
        yield
    finally:
        for number, original in previous.items():
            signal.signal(number, original)


def interrupt_on_termination() -> contextlib.AbstractContextManager[None]:
    """Make SIGTERM and SIGHUP raise KeyboardInterrupt, unless they are ignored or handled."""
    return _replace_handlers(lambda handler: handler == signal.SIG_DFL, signal.default_int_handler)


@contextlib.contextmanager
def catch_interrupts() -> Iterator[threading.Event]:
    """Set the event in place of raising KeyboardInterrupt. A further Ctrl-C raises it.

    A further SIGTERM does not, because timeout(1) sends two.
    """
    interrupted = threading.Event()

    def handle_signal(number: int, _frame: object) -> None:
        if interrupted.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        interrupted.set()

    with _replace_handlers(lambda handler: handler is signal.default_int_handler, handle_signal):
        yield interrupted


@contextlib.contextmanager
def postpone_interrupts() -> Iterator[None]:
    """Run signal handlers after the block, so that none raises in the middle of it."""
    received: list[int] = []
    try:
        with _replace_handlers(callable, lambda number, _frame: received.append(number)):
            yield
    finally:
        for number in received:
            signal.raise_signal(number)
