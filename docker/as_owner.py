#!/usr/bin/env python
"""`nearfirst`, run as the checkout's owner, so that it can read and write their files.

Compose does not know its user's id, so the container starts as root and drops privileges at once.
This file is first on its path as `nearfirst`, to do the same for `docker compose exec`.
"""

import os
import sys
from pathlib import Path
from typing import NoReturn

IMAGE_USER = (10001, 10001)
KEYS = Path("/keys")


def drop_privileges(uid: int, gid: int) -> None:
    if os.getuid() == 0:
        os.setgroups([])
        os.setgid(gid)
        os.setuid(uid)


def switch_to_owner() -> None:
    keys_stat = KEYS.stat()  # prepare.py has assigned them to the checkout's owner
    drop_privileges(keys_stat.st_uid, keys_stat.st_gid)


def run_nearfirst(*arguments: object) -> NoReturn:
    os.execv(sys.executable, [sys.executable, "-P", "-m", "nearfirst", *map(str, arguments)])


if __name__ == "__main__":
    switch_to_owner()
    run_nearfirst(*sys.argv[1:])
