"""The command line's entry point. It imports nothing slow before it has taken over SIGINT."""

import os
import signal
import sys

_INTERRUPTED_STATUS = 128 + signal.SIGINT
_RESEND_DELAY_S = 0.01  # so that the signal arrives after the hook has returned


def main() -> None:
    # A KeyboardInterrupt inside an import prints a traceback, or is discarded by importlib's
    # callbacks. No state exists yet, so exit directly. An inherited SIG_IGN stays in force.
    has_default_handler = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if has_default_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED_STATUS))
    from nearfirst.cli.application import build_root_command, run_command

    root_command = build_root_command()
    try:
        if has_default_handler:
            sys.unraisablehook = _resend_discarded_interrupt
            signal.signal(signal.SIGINT, signal.default_int_handler)
        run_command(root_command)
    except KeyboardInterrupt:
        raise SystemExit(_INTERRUPTED_STATUS) from None


def _resend_discarded_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python discards a KeyboardInterrupt raised in a finalizer or a weak reference's callback."""
    if not isinstance(unraisable.exc_value, KeyboardInterrupt):
        sys.__unraisablehook__(unraisable)
        return
    from threading import Timer

    Timer(_RESEND_DELAY_S, os.kill, (os.getpid(), signal.SIGINT)).start()
