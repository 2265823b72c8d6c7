"""Reads back the parts of a run directory that a report shows."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from nearfirst.storage.schema import (
    FALLBACK_COLUMNS,
    FORMAT_VERSION,
    SUMMARY_FILE,
    Summary,
    upgrade_summary,
    validate_summary,
)
from protocol.errors import UsageError

Floats = NDArray[np.float64]
Columns = dict[str, NDArray[Any]]  # an empty or absent cell is NaN, or "" in a text column

_QUERY_NUMBERS = ("repeat", "query", "latency_ms", "uplink_messages", "labels_suppressed", "exact")
_SENSOR_NUMBERS = ("sensor", "labels_sent", "airtime_ms", "energy_mj")
_MESSAGE_NUMBERS = ("repeat", "query", "time_ms", "sensor", "distance", "late")
_MAX_SEARCHED_MESSAGES = 50_000  # for the typical round, so that a huge log is not read to its end
_BROADCASTS_PER_ROUND = 2  # a query and a STOP, typically
_MIN_BLOCK_BYTES = 256 << 10  # Arrow reads dozens of blocks ahead, and holds them all


@dataclass(frozen=True)
class SavedRun:
    name: str
    summary: Summary
    queries: Columns
    sensors: Columns
    typical_row: int  # the row of `queries` whose round the timeline shows
    messages: Columns  # of that round

    @classmethod
    def read(cls, directory: Path, name: str) -> "SavedRun":
        summary = read_summary(directory)
        numbers, texts = [*_QUERY_NUMBERS], list[str]()
        (texts if "accuracy" in summary["per_query"] else numbers).extend(["estimate", "truth"])
        queries = read_columns(directory / "queries.csv", numbers, texts)
        if not np.isfinite(queries.get("latency_ms", np.empty(0))).any():
            raise UsageError(f"{directory / 'queries.csv'} holds no query with a latency_ms")
        sensors = read_columns(directory / "sensors.csv", _SENSOR_NUMBERS, [])
        row = _find_typical_row(queries)
        messages = _read_round_messages(directory, queries["repeat"][row], queries["query"][row])
        return cls(name, summary, queries, sensors, row, messages)


def read_summary(directory: Path) -> Summary:
    """The validated summary of a run or a comparison, with the keys of the current release."""
    path = directory / SUMMARY_FILE
    if not path.is_file():
        if tables := sorted(directory.glob("queries.csv")) or sorted(
            directory.glob("*/queries.csv")
        ):
            raise UsageError(
                f"{directory} has no {SUMMARY_FILE}, so it holds no finished run; "
                f"{tables[0]} has the rows that were written"
            )
        raise UsageError(f"{directory} is not the directory of a run: it has no {SUMMARY_FILE}")
    with _attribute_errors_to(path):
        summary: Summary = json.loads(path.read_bytes())
        version, kind = summary["format_version"], summary["kind"]
    if version != FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version!r:.20}, and this nearfirst reads {FORMAT_VERSION}"
        )
    if kind not in ("run", "comparison"):
        raise UsageError(f"{directory} holds a {kind!s:.20}, not a run or a comparison")
    with _attribute_errors_to(path):
        summary = upgrade_summary(summary)
        validate_summary(summary)
    return summary


def read_columns(path: Path, numbers: Sequence[str], texts: Sequence[str]) -> Columns:
    """The named columns of a table. The first of `numbers` must have a value in every row."""
    return _concatenate_batches(list(_read_batches(path, numbers, texts)))


@contextlib.contextmanager
def _attribute_errors_to(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise UsageError(f"{path} is missing") from error
    except KeyError as error:
        raise UsageError(f"{path} is not as nearfirst wrote it: it lacks {error}") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is not as nearfirst wrote it: {error!s:.120}") from error


def _read_batches(path: Path, numbers: Sequence[str], texts: Sequence[str]) -> Iterator[Columns]:
    fallbacks = {name: FALLBACK_COLUMNS[name] for name in numbers if name in FALLBACK_COLUMNS}
    types = dict.fromkeys([*numbers, *fallbacks.values()], pa.float64())
    types |= dict.fromkeys(texts, pa.string())
    convert_options = csv.ConvertOptions(
        column_types=types, include_columns=list(types), include_missing_columns=True
    )
    parse_options = csv.ParseOptions(newlines_in_values=True)
    with _attribute_errors_to(path):
        read_options = csv.ReadOptions(block_size=_choose_block_size(path), use_threads=False)
        with csv.open_csv(path, read_options, parse_options, convert_options) as reader:
            for batch in reader:
                if batch[numbers[0]].null_count:
                    raise ValueError(f"it lacks {numbers[0]!r}, or has another separator")
                # Through lists, since Arrow's own conversion imports pandas, which is slower.
                columns: Columns = {}
                for name in numbers:
                    is_absent = name in fallbacks and batch[name].null_count == len(batch)
                    values = batch[fallbacks[name] if is_absent else name].to_pylist()
                    columns[name] = np.array(values, float)
                for name in texts:
                    values = [sys.intern(text or "") for text in batch[name].to_pylist()]
                    columns[name] = np.array(values, object)
                yield columns


def _choose_block_size(path: Path) -> int:
    """A block must hold the longest row, and a row of queries.csv lists up to 200,000 sensors."""
    if path.name != "queries.csv":
        return _MIN_BLOCK_BYTES
    with path.open("rb") as file:
        return _MIN_BLOCK_BYTES + 2 * max(map(len, file), default=0)


def _concatenate_batches(batches: list[Columns]) -> Columns:
    """Empties each batch, so that only one column is ever held twice."""
    names = list(batches[0]) if batches else ()
    return {name: np.concatenate([batch.pop(name) for batch in batches]) for name in names}


def _find_typical_row(queries: Columns) -> int:
    """Of the early rounds, the one whose latency is nearest to the whole run's median."""
    label_counts = queries["uplink_messages"][:_MAX_SEARCHED_MESSAGES]
    message_counts = np.nancumsum(label_counts[1:] + _BROADCASTS_PER_ROUND)
    early_count = 1 + np.searchsorted(message_counts, _MAX_SEARCHED_MESSAGES)
    deviations = np.abs(queries["latency_ms"][:early_count] - np.nanmedian(queries["latency_ms"]))
    deviations[np.isnan(label_counts[:early_count])] = np.nan  # an unsettled round has no messages
    return int(np.argmin(np.nan_to_num(deviations, nan=np.inf)))


def _read_round_messages(directory: Path, repeat: float, query: float) -> Columns:
    matches: list[Columns] = []
    for batch in _read_batches(directory / "messages.csv", _MESSAGE_NUMBERS, ["kind", "outcome"]):
        is_in_round = (batch["repeat"] == repeat) & (batch["query"] == query)
        if is_in_round.any():
            matches.append({name: column[is_in_round] for name, column in batch.items()})
        if matches and not is_in_round[-1:].any():
            break
    return _concatenate_batches(matches)
