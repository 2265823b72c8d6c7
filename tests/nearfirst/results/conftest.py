import contextlib

import pytest

from nearfirst.common.progress import ignore_progress
from nearfirst.engines.simulator import Simulator
from tests.support.loopback_deployment import deployment

__all__ = ["deployment"]


class FaultyEngine(Simulator):
    """A simulator whose `inject_faults`, as the progress callback, calls `faults[answer count]`."""

    def __init__(self, faults):
        super().__init__(is_eager=True)
        self.faults, self.answer_count = faults, 0

    @contextlib.contextmanager
    def start_network(self, training, progress=ignore_progress):
        with super().start_network(training, progress) as self.network:
            yield self.network

    def inject_faults(self, description, *_):
        if description.startswith("Asking"):
            self.answer_count += 1
            if fault := self.faults.get(self.answer_count):
                fault(self.network)


@pytest.fixture
def create_engine():
    return FaultyEngine
