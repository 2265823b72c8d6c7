"""A child process that runs one of this distribution's modules."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import protocol
from protocol.errors import NetworkError

_EXIT_TIMEOUT_S = 10.0  # enough for the fork server to reap the maximum number of sensors


def build_child_command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]


def build_child_environment() -> dict[str, str]:
    # The child must import this copy of the package, even if only the script's directory has it.
    root = Path(protocol.__file__).parents[1]
    paths = [str(root)] if root.name != "site-packages" else []
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OPENBLAS_NUM_THREADS": "1"}


class ChildProcess:
    """A child process that reads JSON lines, and exits when its standard input closes.

    The kernel closes that pipe however this process ends, so no child outlives it.
    """

    def __init__(self, module: str, pass_fds: tuple[int, ...] = ()) -> None:
        self._module = module
        self.process = subprocess.Popen(
            build_child_command(module),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=pass_fds,
            env=build_child_environment(),
            process_group=0,  # Ctrl-C must reach only the parent, which still needs the network
        )

    def send_command(self, command: dict[str, Any]) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `read_response` reports it
            self.process.stdin.write(json.dumps(command).encode() + b"\n")
            self.process.stdin.flush()

    def read_response(self) -> str:
        assert self.process.stdout is not None
        if line := self.process.stdout.readline():
            return line.decode()
        raise NetworkError(f"{self._module} ended with status {self.process.wait()}")

    def close(self) -> None:
        """End the process and its children, including any that a signal has stopped."""
        self._signal_process_group(signal.SIGCONT)  # a stopped process cannot read end of file
        try:
            self.process.communicate(timeout=_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._signal_process_group(signal.SIGKILL)
            self.process.wait()

    def _signal_process_group(self, signal_number: int) -> None:
        # Until the leader is reaped, no other group can have its id.
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal_number)
