"""Runs as root before each start of the Compose network, to create missing keys.

Each service's keys have a volume of their own, which no other service mounts.
"""

import os
import sys
from pathlib import Path

from as_owner import IMAGE_USER
from tables import NODE_LIST_FILE, list_tables

from protocol.console import log_message, run_with_exit_status
from protocol.errors import UsageError
from protocol.transport.keyring import OWNER, Keyring
from protocol.transport.keys import Key

VOLUMES, CHECKOUT = Path("/volumes"), Path("/work")
MAX_REPLICAS = 1_000


def provision_keys(
    keyring: Keyring, volume: str, quotas: dict[str, int], user: tuple[int, int]
) -> None:
    """Ensure a key for each name in `quotas`, and revoke the volume's other keys."""
    directory = VOLUMES / volume
    for path in directory.glob("*.key"):
        key = Key.from_file(path)
        if key.name not in quotas or key.center_public != keyring.public:
            if key.public in keyring.list_authorized_keys():
                keyring.revoke_key(key.name)
            path.unlink()
    if missing := [name for name in quotas if not (directory / f"{name}.key").exists()]:
        for name in missing:
            key = keyring.authorize_key(name, sensors=quotas[name], center="center", replace=True)
            key.save(directory / f"{name}.key")
        log_message(f"made keys for {', '.join(missing)}")
    change_owner(directory, user)


def change_owner(directory: Path, user: tuple[int, int]) -> None:
    for path in (directory, *directory.rglob("*")):
        os.lchown(path, *user)


def prepare_volumes() -> None:
    names = list(list_tables())
    for reserved_name in {OWNER, "sensor", "client"}.intersection(names):
        raise UsageError(f"{reserved_name} is the name of another key; rename that table's file")
    keyring, checkout = Keyring.create_keys(VOLUMES / "center"), CHECKOUT.stat()
    owner = checkout.st_uid, checkout.st_gid
    (VOLUMES / "client" / NODE_LIST_FILE).write_text("\n".join(names), encoding="utf-8")
    provision_keys(keyring, "sensor", {"sensor": MAX_REPLICAS}, IMAGE_USER)
    provision_keys(keyring, "client", {"client": 0}, owner)
    provision_keys(keyring, "table", dict.fromkeys(names, 1), owner)
    change_owner(VOLUMES / "center", IMAGE_USER)

    # Docker creates a missing bind-mount source as root.
    if (runs := CHECKOUT / "runs").stat().st_uid == 0:
        os.chown(runs, *owner)


if __name__ == "__main__":
    sys.exit(run_with_exit_status("nearfirst", prepare_volumes))
