"""Forwards a client's survey to the nodes with tables, and their summaries back, unread."""

import itertools
import math
from dataclasses import dataclass, field

from fusion_center.client.messages import SuccessResponse, SurveyRequest
from fusion_center.state.outbox import Outbox
from fusion_center.state.sensor_registry import SensorEntry, SensorRegistry
from protocol.errors import UsageError
from protocol.limits import MAX_DEADLINE_S
from protocol.wire.messages import Summary, Survey, encode

_MAX_SURVEYS = 4  # at once; each holds its summaries in memory


@dataclass
class _PendingSurvey:
    client: bytes
    tag: int
    deadline_s: float
    awaited: dict[int, str] = field(default_factory=dict)  # names by sensor index
    summaries: dict[str, bytes] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    wire_bytes: int = 0  # in both directions


class SurveyRelay:
    def __init__(self, registry: SensorRegistry, outbox: Outbox) -> None:
        self._registry, self._outbox = registry, outbox
        self._survey_numbers = itertools.count(1)
        self._surveys: dict[int, _PendingSurvey] = {}

    def start_survey(self, client: bytes, request: SurveyRequest, now: float) -> None:
        if len(self._surveys) >= _MAX_SURVEYS:
            raise UsageError(f"{_MAX_SURVEYS} surveys are already running; try again")
        if not 0 < request.timeout_s <= MAX_DEADLINE_S:
            raise UsageError(
                f"a survey's timeout must be within {MAX_DEADLINE_S:g} s, got {request.timeout_s:g}"
            )
        message = Survey(next(self._survey_numbers), request.body)
        survey = _PendingSurvey(client, request.tag, now + request.timeout_s)
        self._surveys[message.survey] = survey
        _, wire_bytes = self._outbox.get_sizes(encode(message))
        for sensor in self._registry.sensors.values():
            if sensor.hello.has_table and sensor.state == "lost":
                survey.missing.append(sensor.name)
            elif sensor.hello.has_table:
                survey.awaited[sensor.index] = sensor.name
                self._outbox.send_unicast(sensor.route, message)
                survey.wire_bytes += wire_bytes

    def on_summary(self, sensor: SensorEntry, summary: Summary, wire_bytes: int) -> None:
        survey = self._surveys.get(summary.survey)
        if survey is not None and sensor.index in survey.awaited:
            survey.summaries[survey.awaited.pop(sensor.index)] = summary.body
            survey.wire_bytes += wire_bytes

    def remove_sensor(self, sensor_index: int) -> None:
        for survey in self._surveys.values():
            if sensor_index in survey.awaited:
                survey.missing.append(survey.awaited.pop(sensor_index))

    def advance_time(self, now: float) -> None:
        for number, survey in list(self._surveys.items()):
            if not survey.awaited or now >= survey.deadline_s:
                del self._surveys[number]
                body = {
                    "summaries": survey.summaries,
                    "missing": sorted([*survey.missing, *survey.awaited.values()]),
                    "wire_bytes": survey.wire_bytes,
                }
                self._outbox.send_response(survey.client, SuccessResponse(survey.tag, body))

    def get_next_deadline(self) -> float:
        return min((survey.deadline_s for survey in self._surveys.values()), default=math.inf)
