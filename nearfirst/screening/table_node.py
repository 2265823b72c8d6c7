"""A node that holds a private table, and answers surveys with summaries of it."""

import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

import metalp
from metalp.federated.disclosure import MIN_COUNT
from nearfirst.common.formatting import format_count, quote_text
from nearfirst.screening import survey_messages
from nearfirst.tables.column_names import find_matching_columns, match_column
from nearfirst.tables.options import ColumnSelection, ReadOptions
from nearfirst.tables.scan import read_table
from protocol.console import log_message
from protocol.errors import PeerError, UsageError
from sensor_node.options import SensorOptions
from sensor_node.service import MAX_SUMMARY_BYTES, SensorService
from sensor_node.startup import create_connection_config, create_identity
from sensor_node.state_machine import SensorStateMachine


@dataclass(frozen=True)
class DisclosurePolicy:
    """The owner's arguments to `metalp.summarize`. No request can change them."""

    min_count: int = MIN_COUNT
    person_column: str | None = None
    share_labels: Sequence[str] = ()

    def match_columns(self, column_names: Sequence[str]) -> "DisclosurePolicy":
        """The same policy, with every column spelled as in `column_names`."""
        person_column = self.person_column
        if person_column is not None:
            person_column = match_column(person_column, column_names)
        share_labels = [match_column(name, column_names) for name in self.share_labels]
        if person_column is not None and person_column in share_labels:
            raise UsageError(
                f"--share-labels cannot name the --person-column {quote_text(person_column)}"
            )
        return replace(self, person_column=person_column, share_labels=share_labels)

    @property
    def id_columns(self) -> list[str]:
        return [] if self.person_column is None else [self.person_column]

    def format_rules(self) -> str:
        unit = "row" if self.person_column is None else "person"
        labels = ", ".join([*map(quote_text, self.share_labels), "columns with two values"])
        return (
            f"what describes fewer than {format_count(self.min_count, unit)} is withheld; "
            f"labels are sent only for {labels}"
        )


@dataclass(frozen=True)
class SurveyHandler:
    table: pa.Table
    policy: DisclosurePolicy = DisclosurePolicy()
    log: Callable[[str], None] = lambda line: None

    def answer_request(self, request: bytes) -> bytes:
        try:
            settings = survey_messages.unpack_request(request)
            reply = survey_messages.pack_reply(self._summarize_table(settings))
            if len(reply) > MAX_SUMMARY_BYTES:
                raise UsageError("its summary is too large to send; name fewer --features")
        except (PeerError, UsageError, metalp.InputError) as error:
            self.log(f"refused a survey: {error}")
            return survey_messages.pack_refusal(str(error))
        self.log(f"answered a survey on {quote_text(settings.target)} with {len(reply):,} bytes")
        return reply

    def _summarize_table(self, settings: metalp.Settings) -> survey_messages.SurveyResponse:
        # Columns take the request's spelling, so that all nodes agree. Other nodes may have a
        # feature that this one lacks.
        own_names = self.table.column_names
        renames = {match_column(name, own_names): name for name in settings.roles}
        for name in (*(settings.features or ()), *settings.categorical):
            if find_matching_columns(name, own_names):
                renames.setdefault(match_column(name, own_names), name)
        names = [renames.get(name, name) for name in own_names]
        settings = replace(
            settings,
            features=settings.features and tuple(n for n in settings.features if n in names),
            categorical=tuple(name for name in settings.categorical if name in names),
        )
        table, person_column = self.table.rename_columns(names), self.policy.person_column
        summary = metalp.summarize(
            table,
            settings,
            self.policy.min_count,
            person_column=person_column and renames.get(person_column, person_column),
            share_labels=[renames.get(name, name) for name in self.policy.share_labels],
        )
        if not summary["rows"]:
            return survey_messages.SurveyResponse(summary, 0)
        # The size of all rows would reveal how many of them the summary omits.
        row_count = summary["rows"] + (summary["rows_without_target"] or 0)
        used = table.select(settings.roles + settings.select_features(names)).slice(0, row_count)
        return survey_messages.SurveyResponse(summary, _measure_parquet_bytes(used))


def _measure_parquet_bytes(table: pa.Table) -> int:
    sink = pa.MockOutputStream()
    parquet.write_table(table, sink, compression="zstd", write_statistics=False, store_schema=False)
    return int(sink.size())


def serve_file(
    path: Path,
    options: SensorOptions,
    columns: Sequence[str] | None,
    policy: DisclosurePolicy,
    reading: ReadOptions,
) -> int:
    """Join a center with this table, until stopped or refused. Returns the exit status."""
    # With a stable ID a restarted node replaces its entry, and is not a second group.
    node_id = zlib.crc32(os.fsencode(f"{os.uname().nodename}:{path.resolve()}"))
    options = options._replace(id=node_id, name=options.name or path.resolve().stem)
    connection_config, identity = (
        create_connection_config(options),
        create_identity(options, 0, None),
    )
    selection = ColumnSelection((*(columns or ()), *policy.id_columns), includes_others=not columns)
    read = read_table(path, reading, selection)
    column_names = read.arrow.column_names
    policy = policy.match_columns(column_names)
    offered = [match_column(name, column_names) for name in columns or column_names]
    offered = list(dict.fromkeys(offered + policy.id_columns))
    if excluded_names := [name for name in policy.share_labels if name not in offered]:
        raise UsageError(
            f"--share-labels names {quote_text(excluded_names[0])}, which --columns omits"
        )
    read.validate_columns(offered)  # now, since its messages quote cells, which a refusal must not
    for note in read.notes:
        log_message(note)
    size = f"{format_count(read.arrow.num_rows, 'row')} of {format_count(len(offered), 'column')}"
    log_message(f"holding {size}; {policy.format_rules()}")
    node = SensorService(SensorStateMachine(identity._replace(has_table=True)), connection_config)
    node.answer_surveys(
        SurveyHandler(read.arrow.select(offered), policy, log_message).answer_request
    )
    return node.serve_forever()
