"""Detects Wi-Fi power saving, which delays frames by 100 ms or more and reorders labels."""

import os
from collections.abc import Iterator


def find_power_saving_warnings(interfaces_directory: str = "/sys/class/net") -> Iterator[str]:
    for name in (
        sorted(os.listdir(interfaces_directory)) if os.path.isdir(interfaces_directory) else ()
    ):
        is_active = _is_wireless_and_up(os.path.join(interfaces_directory, name))
        if is_active and b"Power save: on" in _query_power_saving(name):
            yield (
                f"warning: Wi-Fi power saving is on for {name}, and can delay a message by "
                f"100 ms or more; turn it off with: sudo iw dev {name} set power_save off"
            )


def _is_wireless_and_up(interface_directory: str) -> bool:
    if not os.path.isdir(os.path.join(interface_directory, "wireless")):
        return False
    try:
        with open(os.path.join(interface_directory, "operstate"), "rb") as file:
            return file.read().strip() != b"down"
    except OSError:
        return False


def _query_power_saving(name: str) -> bytes:
    import subprocess

    # An ordinary user's PATH has no sbin.
    path = os.pathsep.join((os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"))
    command = ("iw", "dev", name, "get", "power_save")
    try:
        return subprocess.run(command, capture_output=True, timeout=2, env={"PATH": path}).stdout
    except (OSError, subprocess.TimeoutExpired):
        return b""
