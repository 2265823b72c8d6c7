"""Screening the tables that a center's nodes hold. Only summaries are transmitted."""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, fields
from typing import Any

import metalp
from fusion_center.client.client import Client
from metalp.analysis.result import join_names
from metalp.execution.local import Progress
from nearfirst.common.formatting import format_count
from nearfirst.common.metalp_errors import translate_metalp_errors
from nearfirst.engines.deployment import DeploymentEngine
from nearfirst.engines.waiting import Status, wait_until
from nearfirst.screening import survey_messages
from protocol.errors import NetworkError, PeerError

_JOIN_WINDOW_S = 1.0  # without a new node, after which all are assumed to have joined


@dataclass(frozen=True)
class SurveyStatistics:
    answered: tuple[str, ...]  # the nodes whose summaries are in the result
    missing: tuple[str, ...]
    left_out: tuple[str, ...]  # the nodes that sent a refusal or an unusable summary
    wire_bytes: int  # every request and reply, between the center and the nodes
    row_bytes: int  # the rows behind the answer, as compressed Parquet

    def __str__(self) -> str:
        ratio = self.row_bytes / self.wire_bytes
        comparison = f"{ratio:,.{int(ratio < 10)}f} times as much" if ratio >= 1.05 else "no more"
        node_count = len(self.answered) + len(self.missing) + len(self.left_out)
        return (
            f"{len(self.answered):,} of {format_count(node_count, 'node')} took part, in "
            f"{self.wire_bytes:,} bytes. Shipping their rows as compressed Parquet would take "
            f"{comparison}: {self.row_bytes:,}."
        )


@dataclass(frozen=True, repr=False)
class NetworkScreening(metalp.Screening):
    traffic: SurveyStatistics

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"network": asdict(self.traffic)}


def screen_deployment(
    deployment: DeploymentEngine,
    settings: metalp.Settings,
    expected: Collection[str],
    deadline_s: float,
    progress: Progress,
) -> NetworkScreening:
    """Each node is a group. The result names each `expected` node that does not join."""
    with deployment.connect() as client:
        return screen_nodes(
            client,
            settings,
            lambda sensor_name: sensor_name.removesuffix("/0"),
            expected,
            deployment.wait_s,
            deadline_s,
            progress,
        )


def screen_nodes(
    client: Client,
    settings: metalp.Settings,
    get_node_name: Callable[[str], str],
    expected: Collection[str],
    wait_s: float,
    deadline_s: float,
    progress: Progress,
) -> NetworkScreening:
    """`get_node_name` maps a sensor's name, NODE/SLOT, to its group's label."""
    _wait_for_tables(client, get_node_name, set(expected), wait_s, progress)
    progress("Waiting for summaries", 0, 1)
    outcome = client.run_survey(survey_messages.pack_request(settings), deadline_s)
    bodies = {
        get_node_name(sensor_name): body for sensor_name, body in outcome["summaries"].items()
    }
    missing = sorted({*map(get_node_name, outcome["missing"]), *expected} - bodies.keys())
    if not bodies:
        raise NetworkError(
            f"no node answered; missing: {join_names(missing)}"
            if missing
            else "no node of this center holds a table; start one with `nearfirst table`"
        )
    replies, refusals = {}, {}
    for name, body in bodies.items():
        try:
            replies[name] = survey_messages.unpack_reply(body)
        except PeerError as error:
            refusals[name] = str(error)
    with translate_metalp_errors():
        summaries = {name: reply.summary for name, reply in replies.items()}
        result = metalp.combine_summaries(summaries, settings, missing, refusals)
    traffic = SurveyStatistics(
        result.groups,
        tuple(missing),
        tuple(sorted(bodies.keys() - set(result.groups))),
        outcome["wire_bytes"],
        sum(replies[name].row_bytes for name in result.groups),
    )
    values = {field.name: getattr(result, field.name) for field in fields(result)}
    values["notes"] = (str(traffic), *result.notes)
    return NetworkScreening(**values, traffic=traffic)


def _wait_for_tables(
    client: Client,
    get_node_name: Callable[[str], str],
    expected: set[str],
    wait_s: float,
    progress: Progress,
) -> None:
    """Wait for the `expected` nodes, or else until some are live and none has joined recently.

    A restarted center's earlier nodes are waited for as well, up to `wait_s`.
    """

    def list_live_tables(status: Status) -> list[Any]:
        return [s for s in status["sensors"] if s["has_table"] and s["state"] == "live"]

    def is_ready(status: Status) -> bool:
        live = list_live_tables(status)
        if expected:
            return expected <= {get_node_name(sensor["name"]) for sensor in live}
        ages_s = [status["now"] - sensor["connected_at"] for sensor in live]
        return not status["awaited"] and min(ages_s, default=0) > _JOIN_WINDOW_S

    def report_progress(status: Status, _stalled_s: float) -> None:
        live_count = len(list_live_tables(status))
        progress("Waiting for nodes", live_count, max(len(expected), live_count + 1))

    wait_until(
        client,
        is_ready,
        wait_s,
        count_ready=lambda status: len(list_live_tables(status)),
        on_pending=report_progress,
        sensors=True,
    )
