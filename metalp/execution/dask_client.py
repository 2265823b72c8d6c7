"""Connecting to a Dask cluster and waiting on it. Each failure becomes a one-line error."""

import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from metalp.errors import ClusterError, InputError

CONNECT_TIMEOUT_S = 10
WORKER_TIMEOUT_S = 60  # for a cluster to have at least one worker
# Resolving this name imports every module that the task graph references.
_REQUIRED_NAME = "metalp.execution.dask_graph:__name__"


@contextmanager
def connect(scheduler: Any) -> Iterator[Any]:
    """A `Client` for `scheduler`, which is an address or already a `Client`."""
    try:
        from distributed import CancelledError, Client, KilledWorker
        from distributed.comm import get_address_host_port
    except ImportError as error:
        raise InputError("a scheduler needs Dask: pip install 'nearfirst[dask]'") from error
    with ExitStack() as stack:
        client = scheduler
        if isinstance(scheduler, str):
            try:
                get_address_host_port(scheduler)
                client = Client(scheduler, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
            except (ValueError, NotImplementedError) as error:
                raise InputError(f"{scheduler!r} is not an address like tcp://HOST:8786") from error
            except OSError as error:
                raise ClusterError(f"no Dask scheduler answers at {scheduler}") from error
            stack.enter_context(client)
        try:
            _check_installation(client)
            with client.as_current():
                yield client
        except KilledWorker as error:
            raise ClusterError("workers kept dying on one task; they may lack memory") from error
        except CancelledError as error:
            raise ClusterError("the scheduler went away or cancelled the work") from error
        except ImportError as error:
            raise ClusterError(f"a worker lacks a package that it needs: {error}") from error


def _check_installation(client: Any) -> None:
    """The scheduler unpickles the task graph, so it needs the package just as the workers do."""
    try:
        client.run_on_scheduler(pkgutil.resolve_name, _REQUIRED_NAME)
    except ImportError as error:
        raise ClusterError(f"the Dask scheduler needs nearfirst installed: {error}") from error
    results = client.run(pkgutil.resolve_name, _REQUIRED_NAME, on_error="return")
    for address, result in results.items():
        if isinstance(result, ImportError):
            raise ClusterError(f"the Dask worker {address} needs nearfirst installed: {result}")


def wait_for_any(futures: list[Any], client: Any) -> set[Any]:
    """The completed futures. Raises ClusterError if the cluster has no worker."""
    from distributed import wait

    while True:
        try:
            return set(wait(futures, WORKER_TIMEOUT_S, "FIRST_COMPLETED").done)
        except TimeoutError:
            if not client.nthreads():
                raise ClusterError("the Dask cluster has no workers") from None
