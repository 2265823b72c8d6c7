import psutil
import pytest

from tests.support.loopback_deployment import deployment  # noqa: F401


@pytest.fixture
def new_processes():
    """Lists this process's descendants that have started since the test began."""
    process = psutil.Process()
    initial_children = set(process.children(recursive=True))
    return lambda: [
        child for child in process.children(recursive=True) if child not in initial_children
    ]
