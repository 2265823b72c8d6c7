"""The nodes of `screen --network`: a process for each group, which exits at end of input.

Reads one JSON line, {"center": ADDRESS, "rows_fd": N, "spans": [[OFFSET, SIZE]], "policy": {...}}.
Each span of that file is one group's rows, which only its own process reads, after the fork.
"""

import json
import os
import sys

import pyarrow as pa

from metalp import Settings
from nearfirst.screening.survey_messages import pack_request
from nearfirst.screening.table_node import DisclosurePolicy, SurveyHandler
from protocol.transport.address import Address
from sensor_node.service import ConnectionConfig, SensorService
from sensor_node.session import SensorIdentity
from sensor_node.state_machine import SensorStateMachine
from sensor_node.supervisor import fork_sensors


def main() -> int:
    if not (line := sys.stdin.readline()):
        return 0
    setup = json.loads(line)
    # The first request imports libraries, at 50 times the cost of a later one, so it precedes fork.
    warmup_table = pa.table({"x": [0.5, 1.5, 2.5, 3.5], "kind": list("abab"), "y": [0, 0, 1, 1]})
    SurveyHandler(warmup_table, DisclosurePolicy(min_count=1)).answer_request(
        pack_request(Settings("y"))
    )

    def run_node(index: int, parent_pipe_fd: int) -> int:
        offset, size = setup["spans"][index]
        rows = pa.ipc.open_stream(os.pread(setup["rows_fd"], size, offset)).read_all()
        sensor = SensorStateMachine(SensorIdentity("group", slot=index, has_table=True))
        config = ConnectionConfig(Address.from_string(setup["center"]))
        # No log: the result names each missing node, and the terminal shows only the result.
        node = SensorService(sensor, config, log=lambda text: None)
        node.watched[parent_pipe_fd] = node.watched[sys.stdin.fileno()] = node.request_stop
        node.answer_surveys(SurveyHandler(rows, DisclosurePolicy(**setup["policy"])).answer_request)
        return node.serve_forever()

    return fork_sensors(len(setup["spans"]), run_node)


if __name__ == "__main__":
    sys.exit(main())
