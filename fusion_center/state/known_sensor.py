"""A sensor of the center's previous run, which a restarted center waits for."""

from typing import NamedTuple

from protocol.wire.messages import Hello


class KnownSensor(NamedTuple):
    """A subset of `SensorStatus`. The record stores the fields in this order."""

    name: str
    requested_slot: int
    id: int
    host: str
    cohort: int
    serves: bool
    accepts_rows: bool
    has_table: bool

    @property
    def node(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def slot(self) -> int:
        return int(self.name.rpartition("/")[2])

    def build_hello(self) -> Hello:
        """A placeholder until the sensor sends its own. The record does not keep the dimension."""
        return Hello(
            epoch=0,
            token=b"",
            node=self.node,
            slot=self.requested_slot,
            host=self.host,
            id=self.id if self.serves else None,
            cohort=self.cohort,
            dimension=0,
            has_classes=False,
            moves=False,
            accepts_rows=self.accepts_rows,
            has_table=self.has_table,
            plugins=(),
            trouble="",
            features=(),
        )
