"""The Python API for in-memory data: pandas, Polars, Dask, Arrow and NumPy."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from metalp.arrays import Floats
from metalp.data.columns import UnusableColumnError, load_column
from metalp.data.conversion import (
    convert_dask_frame,
    convert_in_memory_table,
    convert_sparse_matrix,
    convert_to_arrow,
    is_lazy_frame,
)
from metalp.data.sources import ArrowSource, Source
from metalp.errors import InputError
from metalp.execution.local import Progress, screen_source
from metalp.screening import Screening
from metalp.settings import EXACT_ROWS, MAX_LEVELS, MAX_SCORES, Settings
from metalp.statistics.meta_analysis import Method
from metalp.statistics.score_functions import ScoreSpecification


def screen(
    X: Any,
    y: Any,
    groups: Any = None,
    paper: bool = False,
    *,
    features: Sequence[str] | None = None,
    categorical: Sequence[str] = (),
    clusters: Any = None,
    partitions: int | None = None,
    method: Method = "reml",
    m: int = 4,
    alpha: float = 0.05,
    seed: int = 0,
    figures: bool = False,
    scheduler: Any = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Screening:
    """Find the columns of X whose distribution differs with y.

    X is a pandas, Polars or Dask frame, an Arrow table, a dictionary of columns, or a dense or
    sparse matrix. The result references X, from which it computes its figures on demand.
    `y`, `groups` and `clusters` each name a column of X or give one value per row, by position.
    With `groups`, each group keeps its own scores and they are combined by `method`. With
    `clusters`, rows of one cluster may be dependent. `paper` follows the published recipe, with
    none of its corrections. `Settings` describes the rest.

    >>> rng = np.random.default_rng(1)
    >>> y = rng.integers(2, size=2000)
    >>> X = {"wide": rng.normal(0, 1 + y), "noise": rng.poisson(3, size=2000)}
    >>> result = screen(X, y)
    >>> result.selected, result["wide"].differs
    (['wide'], 'spread: wider where y is 1')
    """
    roles = {"y": y, "groups": groups, "clusters": clusters}
    source: Source
    if is_dask := hasattr(X, "to_delayed"):
        source, columns, names = convert_dask_frame(X, roles)
        scheduler = scheduler or _get_active_client()
    elif sparse.issparse(X):
        source, columns, names = convert_sparse_matrix(X, roles)
    else:
        if is_lazy_frame(X) and features is not None:
            role_names = [name for name in roles.values() if isinstance(name, str)]
            used_names = {*role_names, *_normalize_names(features), *_normalize_names(categorical)}
            X = X.select(name for name in X.collect_schema() if name in used_names)
        table, names = convert_in_memory_table(X, roles)
        source, columns = ArrowSource(table), table.column_names
    if "y" not in names:
        raise InputError("y must name a column of X, or give a value for each row")
    settings = Settings(
        target=names["y"],
        features=None if features is None else _normalize_names(features),
        categorical=_normalize_names(categorical),
        by=names.get("groups"),
        cluster=names.get("clusters"),
        partitions=partitions,
        paper=paper,
        method=method,
        m=m,
        alpha=alpha,
        seed=seed,
        exact_rows=EXACT_ROWS if is_dask else None,
        figures=figures,
    )
    run_screening = partial(
        screen_source, source, columns, columnar=not is_dask, scheduler=scheduler, workers=workers
    )

    def rescreen_columns(variable_names: tuple[str, ...]) -> Screening:
        return run_screening(replace(settings, features=variable_names, figures=True))

    result = run_screening(settings, progress=progress)
    return result if figures else replace(result, rescreen=rescreen_columns)


def lp_scores(x: Any, m: int = 4, *, unordered: bool = False) -> Floats:
    """The score functions at each row of x, shaped (rows, scores), with NaN for missing values.

    There are min(m, distinct − 1) of them, with mean 0 and variance 1 (divisor n). Text is taken
    in alphabetical order; `unordered` gives all K − 1 contrasts between the levels instead.

    >>> lp_scores([3, 1, 1, 3])[:, 0].tolist()
    [1.0, -1.0, -1.0, 1.0]
    """
    if not 1 <= m <= MAX_SCORES:
        raise InputError(f"the scores must number from 1 to {MAX_SCORES}, got {m}")
    column = pa.table({"x": convert_to_arrow(x, "x")})["x"]
    try:
        values = load_column("x", column.chunks, len(column), codes=False).values
    except UnusableColumnError as reason:
        raise InputError(f"x holds {reason}") from None
    present = ~np.isnan(values)
    _, ranks, counts = np.unique(values[present], return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return np.empty((len(values), 0))
    if unordered and len(counts) > MAX_LEVELS:
        raise InputError(f"x has {len(counts):,} levels, and the limit is {MAX_LEVELS}")
    functions = (
        ScoreSpecification(None if unordered else m)
        .build_basis(counts[None].astype(float))
        .scores[0]
    )
    scores = np.full((len(values), len(functions)), np.nan)
    scores[present] = functions.T[ranks]
    return scores


def _normalize_names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(map(str, names))


def _get_active_client() -> Any:
    try:
        from distributed import default_client

        return default_client()
    except (ImportError, ValueError):
        return None
