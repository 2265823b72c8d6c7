"""Screening a file or a directory of files, locally or on a Dask cluster."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import metalp
from metalp.data.sources import ArrowSource, Source
from metalp.execution.local import Progress
from nearfirst.common.metalp_errors import translate_metalp_errors
from nearfirst.tables.column_names import match_column
from nearfirst.tables.options import DETECT, ColumnSelection, ReadOptions
from nearfirst.tables.scan import Table, TableScan, read_table, scan_table

# A file up to this size has its columns' types chosen from all rows, not from the first ones.
_READ_WHOLE_BYTES = 16 << 20
_COMPRESSION_RATIO = 10  # assumed for gzip and zip; high for CSV, so that memory stays bounded


def screen_file(
    path: Path,
    settings: metalp.Settings,
    options: ReadOptions = DETECT,
    *,
    scheduler: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> metalp.Screening:
    """Screen `path` in bounded memory. Names in `settings` may differ in case and spacing."""
    columnar = _is_parquet(path)
    table: Table | TableScan
    source: Source
    if not columnar and path.is_file() and _is_small(path):
        table = read_table(path, options, select_columns(settings))
        source, columns, columnar = ArrowSource(table.arrow), table.arrow.column_names, True
    else:
        source = table = scan_table(path, options, select_columns(settings))
        columns = table.schema.names
    with translate_metalp_errors():
        settings = match_names(settings, columns)
        table.validate_columns(settings.roles + settings.select_features(columns))
        result = metalp.screen_source(
            source,
            columns,
            settings,
            columnar=columnar,
            scheduler=scheduler,
            workers=workers,
            progress=progress,
        )
    return replace(result, notes=result.notes + table.notes)


def select_columns(settings: metalp.Settings) -> ColumnSelection:
    names = (*settings.roles, *(settings.features or ()), *settings.categorical)
    return ColumnSelection(names, includes_others=settings.features is None)


def match_names(settings: metalp.Settings, columns: Sequence[str]) -> metalp.Settings:
    """The same settings, with every column spelled as the table spells it."""

    def match_all(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(match_column(name, columns) for name in names)

    return replace(
        settings,
        target=match_column(settings.target, columns),
        features=None if settings.features is None else match_all(settings.features),
        categorical=match_all(settings.categorical),
        by=None if settings.by is None else match_column(settings.by, columns),
        cluster=None if settings.cluster is None else match_column(settings.cluster, columns),
    )


def _is_parquet(path: Path) -> bool:
    """Judged by suffix: the result only selects the faster of two valid readers."""
    files = path.rglob("*") if path.is_dir() else [path]
    suffixes = {file.suffix.lower() for file in files}
    return bool(suffixes & {".parquet", ".pq"}) and not suffixes & {".csv", ".tsv", ".gz"}


def _is_small(path: Path) -> bool:
    is_compressed = path.suffix.lower() in (".gz", ".zip")
    return path.stat().st_size * (_COMPRESSION_RATIO if is_compressed else 1) <= _READ_WHOLE_BYTES
