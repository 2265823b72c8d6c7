"""Forwards an experiment's rows, unread, to the sensors that accept them."""

import itertools

from fusion_center.client.messages import AssignRowsRequest
from fusion_center.state.outbox import Outbox
from fusion_center.state.sensor_registry import SensorEntry, SensorRegistry
from protocol.errors import UsageError
from protocol.wire.messages import Deal


class RowAssigner:
    def __init__(self, registry: SensorRegistry, outbox: Outbox) -> None:
        # By cohort, for the latest assignment. Sensors of 0.2.0 and before do not report them.
        self.feature_names: dict[int, tuple[str, ...]] = {}
        self._registry, self._outbox = registry, outbox
        self._assignment_numbers = itertools.count(1)

    def assign_rows(self, request: AssignRowsRequest, now: float) -> int:
        """Send one example to each sensor that accepts rows. Return the new cohort's number."""
        sensors = [
            sensor for sensor in self._registry.by_route.values() if sensor.hello.accepts_rows
        ]
        row_count = len(request.examples)
        if row_count > len(sensors):
            raise UsageError(
                f"{row_count} rows for {len(sensors)} sensors that accept rows; "
                "take a sample with --sensors"
            )
        if not all(type(example) is bytes for example in request.examples):
            raise UsageError("AssignRowsRequest.examples must hold serialized examples")
        if not all(type(name) is str for name in request.features):
            raise UsageError("AssignRowsRequest.features must hold strings")
        # 32 bits that differ between the center's runs. 0 means the sensors' own examples.
        number = next(self._assignment_numbers)
        cohort = (self._outbox.epoch << 16 | number & 0xFFFF) % (1 << 32) or 1
        # By name, so that a row goes to the same sensor in whatever order they started.
        sensors.sort(key=_get_assignment_key)
        examples = itertools.chain(request.examples, itertools.repeat(b""))
        for sensor, example in zip(sensors, examples, strict=False):
            message = Deal(cohort, example, request.features if example else ())
            self._outbox.send_unicast(sensor.route, message)
        self.feature_names = {cohort: request.features}
        details = {"cohort": cohort, "rows": row_count, "features": request.features}
        self._outbox.emit_event("dealt", now, details)
        return cohort

    def get_feature_names(self, cohort_number: int) -> tuple[str, ...]:
        """Return a cohort's feature names, from its sensors or from its assignment."""
        if (cohort := self._registry.cohorts.get(cohort_number)) is None:
            return ()
        return cohort.features or self.feature_names.get(cohort_number, ())


def _get_assignment_key(sensor: SensorEntry) -> tuple[int, str, str, int]:
    """A slot that the center chose depends on the order of joining, so the host precedes it."""
    return max(0, sensor.hello.slot), sensor.node, sensor.hello.host, sensor.slot
