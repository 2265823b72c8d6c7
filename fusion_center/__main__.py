"""python -m fusion_center"""

import os
import sys

from fusion_center.options import CenterOptions
from protocol.console import run_with_exit_status
from protocol.links import LinkOptions
from protocol.options import parse_arguments


def _run_command() -> None:
    options, link = parse_arguments(
        "python -m fusion_center", sys.argv[1:], CenterOptions, LinkOptions
    )
    if options.check:
        from fusion_center.server.health_check import run_health_check

        run_health_check(options)
        return
    # NumPy's idle threads would spin on the processors that the sensors need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from fusion_center.server.service import start_service

    with start_service(options, link.build_link()) as service:
        service.run()


if __name__ == "__main__":
    sys.exit(run_with_exit_status("center", _run_command))
