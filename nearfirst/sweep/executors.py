"""Runs tasks serially, in child processes or on Dask, and yields results as they complete."""

import base64
import contextlib
import itertools
import json
import pickle
import selectors
from collections.abc import Generator, Sequence
from typing import Any

from nearfirst.common.child_process import ChildProcess
from nearfirst.common.metalp_errors import translate_metalp_errors
from nearfirst.sweep.checkpoint import Metrics
from nearfirst.sweep.plan import Task
from nearfirst.sweep.worker import Job
from protocol.errors import NetworkError, UsageError

TaskResults = Generator[tuple[Task, Metrics], None, None]

_MAX_SUBMITTED_TASKS = 2_000  # bounds the scheduler's memory


def run_serially(job: Job, tasks: Sequence[Task]) -> TaskResults:
    for task in tasks:
        yield task, job.run_task(task)


def run_in_processes(job: Job, tasks: Sequence[Task], worker_count: int) -> TaskResults:
    """Workers are new interpreters, so the user's script needs no `__main__` guard."""
    pending, encoded_job = iter(tasks), base64.b64encode(pickle.dumps(job)).decode()
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:

        def send_next_task(child: ChildProcess) -> None:
            assert child.process.stdout is not None
            if (task := next(pending, None)) is not None:
                child.send_command({"task": task})
                selector.register(child.process.stdout, selectors.EVENT_READ, (child, task))

        children = [
            stack.enter_context(contextlib.closing(ChildProcess("nearfirst.sweep")))
            for _ in range(min(worker_count, len(tasks)))
        ]
        for child in children:
            child.send_command({"job": encoded_job})
            send_next_task(child)
        while selector.get_map():
            for key, _ in selector.select():
                child, task = selector.unregister(key.fileobj).data
                response = json.loads(child.read_response())
                if "error" in response:
                    raise (UsageError if response["is_usage"] else NetworkError)(response["error"])
                send_next_task(child)
                yield task, response["metrics"]


def run_on_dask(job: Job, tasks: Sequence[Task], address: str) -> TaskResults:
    from metalp.execution.dask_client import connect, wait_for_any

    with translate_metalp_errors(), connect(address) as client:
        # As bytes, which the scheduler does not unpickle. As a task, which Dask recomputes if the
        # worker that holds its result is lost.
        job_future = client.submit(pickle.loads, pickle.dumps(job), pure=False)
        pending = iter(tasks)
        running: dict[Any, Task] = {}
        while True:
            for task in itertools.islice(pending, _MAX_SUBMITTED_TASKS - len(running)):
                running[client.submit(_run_task, job_future, *task, pure=False)] = task
            if not running:
                return
            for future in wait_for_any(list(running), client):
                yield running.pop(future), future.result()


def _run_task(job: Job, case_index: int, repeat: int) -> Metrics:
    return job.run_task(Task(case_index, repeat))
