"""python -m sensor_node"""

import sys
from typing import NoReturn

from protocol.console import run_with_exit_status
from protocol.options import parse_arguments
from sensor_node.options import SensorOptions
from sensor_node.startup import start_sensors


def main() -> NoReturn:
    def run_command() -> int:
        return start_sensors(*parse_arguments("python -m sensor_node", sys.argv[1:], SensorOptions))

    sys.exit(run_with_exit_status("sensor", run_command))


if __name__ == "__main__":
    main()
