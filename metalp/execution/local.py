"""Running a screening in a thread pool, or submitting it to a Dask cluster."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from metalp.analysis.column_analysis import screen_column
from metalp.analysis.design import build_design
from metalp.data.sources import ColumnarCache, Source, iterate_column_chunks
from metalp.errors import InputError
from metalp.execution.batches import can_screen_in_batches, screen_in_batches
from metalp.screening import Screening, build_screening
from metalp.settings import Settings

Progress = Callable[[str, int, int], None]  # the stage, steps done, total steps
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_MAX_THREADS = 4  # each holds a column and its ranks
_MIN_ROWS_FOR_THREADS = 100_000  # below this, threads mostly wait for the GIL


def screen_source(
    source: Source,
    columns: Sequence[str],
    settings: Settings,
    *,
    columnar: bool = False,
    scheduler: Any = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Screening:
    """Screen a table that may be larger than memory.

    A `columnar` source, such as Parquet, is read one column at a time. Any other is read once,
    into a temporary copy. `scheduler` is a Dask scheduler's address, or a `Client`.
    """
    features = settings.select_features(list(columns))
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, got {workers}")
    report = progress or (lambda stage, done, total: None)
    if scheduler is not None:
        from metalp.execution.dask_graph import screen_on_cluster

        return screen_on_cluster(source, features, settings, columnar, scheduler, report)

    threads = workers or min(_MAX_THREADS, usable_cores())
    with ExitStack() as stack:
        stack.enter_context(single_threaded_blas())
        if not columnar:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="metalp-")))
            source = column_cache = ColumnarCache(source, settings.roles + features, directory)
            _map_in_threads(
                column_cache.copy_part, range(len(column_cache.parts)), threads, "Reading", report
            )
        design = build_design(
            {n: iterate_column_chunks(source, n) for n in settings.roles}, settings
        )
        if can_screen_in_batches(design, settings):
            evidence = screen_in_batches(
                features,
                source,
                design,
                settings,
                lambda done: report("Screening", done, len(features)),
            )
        else:
            evidence = _map_in_threads(
                lambda name: screen_column(
                    name, iterate_column_chunks(source, name), design, settings
                ),
                features,
                threads if workers or design.rows_read >= _MIN_ROWS_FOR_THREADS else 1,
                "Screening",
                report,
            )
        return build_screening(evidence, design.outline, settings)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """The matrix products are too small to parallelize: BLAS threads would only busy-wait."""
    with _get_thread_pool_controller().limit(limits=1, user_api="blas"):
        yield


@cache
def _get_thread_pool_controller() -> Any:
    from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

    return ThreadpoolController()


def _map_in_threads(
    work: Callable[[Item], Outcome],
    items: Sequence[Item],
    threads: int,
    stage: str,
    report: Progress,
) -> list[Outcome]:
    """Outcomes in order, so that the first error in the table is the one raised."""
    outcomes: list[Outcome] = []
    report(stage, 0, len(items))
    pool = ThreadPoolExecutor(threads)
    try:
        for outcome in pool.map(work, items) if threads > 1 else map(work, items):
            outcomes.append(outcome)
            report(stage, len(outcomes), len(items))
    finally:
        pool.shutdown(cancel_futures=True)
    return outcomes
