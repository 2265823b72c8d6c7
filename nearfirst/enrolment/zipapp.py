"""The sensor as one file, which needs only Python, pyzmq and msgpack."""

import io
import zipfile
from pathlib import Path

import protocol
import sensor_node
from nearfirst.enrolment import bootstrap


def build_sensor_zipapp() -> bytes:
    """Source only, to suit any Python and processor. The same release gives the same bytes."""
    sources = {"__main__.py": Path(bootstrap.__file__)}
    for package in (protocol, sensor_node):
        root = Path(package.__path__[0])
        sources |= {path.relative_to(root.parent).as_posix(): path for path in root.rglob("*.py")}
    file = io.BytesIO()
    file.write(b"#!/usr/bin/env python3\n")
    with zipfile.ZipFile(file, "w") as archive:
        for name, path in sorted(sources.items()):
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return file.getvalue()
