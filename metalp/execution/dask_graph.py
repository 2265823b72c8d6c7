"""The same screening as a Dask graph: read the parts, regroup them by column, screen each column.

No data is scattered, so the results of a failed worker can be recomputed.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from operator import attrgetter, getitem
from typing import Any

from metalp.analysis.column_analysis import ColumnResult, screen_column
from metalp.analysis.design import Design, build_design
from metalp.data.sources import ArrowSource, Source, iterate_column_chunks
from metalp.execution.dask_client import connect, wait_for_any
from metalp.screening import Screening, build_screening
from metalp.settings import Settings


def screen_on_cluster(
    source: Source,
    features: list[str],
    settings: Settings,
    columnar: bool,
    scheduler: Any,
    report: Callable[[str, int, int], None],
) -> Screening:
    with connect(scheduler) as client:
        outline, *futures = client.compute(_build_graph(source, features, settings, columnar))
        for done, future in enumerate([outline, *futures]):
            report("Screening", done, len(futures) + 1)
            wait_for_any([future], client)
            future.result()  # in order, so that the first error in the table is the one raised
        report("Screening", len(futures) + 1, len(futures) + 1)
        return build_screening(client.gather(futures), outline.result(), settings)


def _build_graph(
    source: Source, features: list[str], settings: Settings, columnar: bool
) -> list[Any]:
    """The tasks: the `DesignSummary`, and then each feature's `ColumnResult`."""
    from dask import delayed

    names = settings.roles + features
    # Wrapped once, these are sent once, and Dask does not look inside them for tasks.
    shared, options = delayed(_OpaqueValue(source), traverse=False), delayed(_OpaqueValue(settings))
    pieces: dict[str, Any]
    if isinstance(source, ArrowSource):
        pieces = {
            name: [delayed(_OpaqueValue(list(iterate_column_chunks(source, name))))]
            for name in names
        }
    elif columnar:
        pieces = {name: [delayed(_open_column)(shared, name)] for name in names}
    else:
        parts = [delayed(_read_part)(shared, part, names) for part in source.parts]
        pieces = {name: [delayed(getitem)(part, name) for part in parts] for name in names}
    design = delayed(_build_design)([pieces[name] for name in settings.roles], options)
    tasks = [delayed(_screen_column)(name, pieces[name], design, options) for name in features]

    return [delayed(attrgetter("outline"))(design), *tasks]


class _OpaqueValue:
    def __init__(self, content: Any) -> None:
        self.content = content

    def __sizeof__(self) -> int:
        """Dask decides by this when to spill to disk."""
        chunks = self.content if isinstance(self.content, list) else []
        return sum(chunk.nbytes for chunk in chunks)


class _ColumnOnDisk:
    def __init__(self, source: Source, name: str) -> None:
        self._source, self._name = source, name

    @property
    def content(self) -> Iterator[Any]:
        return iterate_column_chunks(self._source, self._name)


def _open_column(source: _OpaqueValue, name: str) -> _ColumnOnDisk:
    return _ColumnOnDisk(source.content, name)


def _read_part(source: _OpaqueValue, part: Any, names: list[str]) -> dict[str, _OpaqueValue]:
    batches = list(source.content.iterate_batches(part, names))
    return {name: _OpaqueValue([b.column(i) for b in batches]) for i, name in enumerate(names)}


def _chain_chunks(pieces: list[Any]) -> Iterator[Any]:
    return chain.from_iterable(piece.content for piece in pieces)


def _build_design(pieces: list[list[Any]], settings: _OpaqueValue) -> Design:
    roles = dict(zip(settings.content.roles, map(_chain_chunks, pieces), strict=True))
    return build_design(roles, settings.content)


def _screen_column(
    name: str, pieces: list[Any], design: Design, settings: _OpaqueValue
) -> ColumnResult:
    return screen_column(name, _chain_chunks(pieces), design, settings.content)
