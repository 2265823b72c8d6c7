"""A center's and its sensors' state machines, connected without delay, in virtual time."""

import math

from fusion_center.core.state_machine import CenterStateMachine
from sensor_node.state_machine import SensorStateMachine

MAX_STEPS_PER_INSTANT = 2_000  # without a response to a client; more means that a machine spins


class InMemoryNetwork:
    """Time advances only in `run`, from one deadline to the next."""

    def __init__(self, center=None):
        self.center, self.now = center or CenterStateMachine(epoch=1), 0.0
        self.sensors = {}  # by route
        self.events, self.responses = [], []

    def add_sensor(self, identity, example=None):
        self.connect_sensor(SensorStateMachine(identity, example), bytes([len(self.sensors)]))
        return self.run(0.1)

    def connect_sensor(self, sensor, route):
        self.sensors[route] = sensor
        sensor.on_connected(route, self.now)
        self.center.on_subscription(b"\x01" + route, self.now)

    def disconnect_sensor(self, route):
        self.center.on_subscription(b"\x00" + route, self.now)
        return self.sensors.pop(route)

    def run(self, duration_s):
        end_time_s, step_count = self.now + duration_s, 0
        while True:
            response_count = len(self.responses)
            has_input = self._exchange_frames()
            if len(self.responses) > response_count:
                step_count = 0
            machines = (self.center, *self.sensors.values())
            deadlines_s = [machine.get_next_deadline() for machine in machines]
            assert not any(map(math.isnan, deadlines_s))
            if has_input or min(deadlines_s) <= self.now:
                step_count += 1
                assert step_count < MAX_STEPS_PER_INSTANT, f"a machine spins at {self.now} s"
            elif min(deadlines_s) > end_time_s:
                self.now = end_time_s
                return self
            else:
                self.now, step_count = min(deadlines_s), 0

    # Hooks for subclasses

    def filter_downlink(self, route, frame):
        """Return the frames that the sensor receives instead of `frame`."""
        return [frame]

    def filter_uplink(self, route, frame):
        """Return the frames that the center receives instead of `frame`."""
        return [frame]

    def on_reconnect_request(self, route):
        """The sensor has set `reconnect_reason`. By default, it stays on its connection."""

    def _exchange_frames(self):
        """Step every machine once. Return whether the center needs another step at once."""
        center, now, has_input = self.center, self.now, False
        center.advance_time(now)
        unicasts, broadcasts, events, responses = center.take_output()
        self.events += events
        self.responses += responses
        for route, sensor in list(self.sensors.items()):
            frames = [frame for destination, frame in unicasts if destination == route]
            for frame, recipients in broadcasts:
                if recipients is None or any(entry.route == route for entry in recipients):
                    frames.append(frame)
            for frame in frames:
                for delivered_frame in self.filter_downlink(route, frame):
                    sensor.receive_frame(delivered_frame, now)
            sensor.advance_time(now)
            while sensor.outbox:
                has_input = True
                for delivered_frame in self.filter_uplink(route, sensor.outbox.pop(0)):
                    center.receive_frame(route, delivered_frame, now)
            if sensor.session.reconnect_reason:
                self.on_reconnect_request(route)
        return has_input or center.outbox.has_broadcasts
