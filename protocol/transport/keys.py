"""CURVE key files. Each is one JSON object with a format version."""

import json
import os
import re
from typing import Any, NamedTuple

from protocol.errors import UsageError

FORMAT_VERSION = 1

AnyPath = str | os.PathLike[str]

_Z85_KEY_PATTERN = r"[0-9A-Za-z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}"
_MAX_FILE_BYTES = 4096  # far above any valid file, so that a wrong path is not read whole
# The stored keys and their types, in the order of the fields of `Key`.
_KEY_SCHEMA: dict[str, type] = {
    "name": str,
    "sensors": int,
    "public": str,
    "secret": str,
    "center_public": str,
    "center": str,
}


class Key(NamedTuple):
    """The credentials of a node or a client for one center."""

    name: str
    sensors: int  # the sensor quota; 0 for a client
    public: str
    secret: str
    center_public: str
    center: str = ""  # the center's address, if known at enrolment

    def __repr__(self) -> str:
        return f"<the key of {self.name}>"

    @classmethod
    def from_file(cls, path: AnyPath) -> "Key":
        return cls(*read_key_file(path, _KEY_SCHEMA, "a node's or a client's key"))

    def save(self, path: AnyPath) -> None:
        write_key_file(path, dict(zip(_KEY_SCHEMA, self, strict=True)), replace=True)

    def get_socket_options(self) -> dict[str, bytes]:
        return {
            "curve_publickey": self.public.encode(),
            "curve_secretkey": self.secret.encode(),
            "curve_serverkey": self.center_public.encode(),
        }


def get_default_key_directory() -> str:
    config_directory = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return os.path.join(config_directory, "nearfirst")


def get_owner_key_path(directory: AnyPath | None = None) -> str:
    return os.path.join(directory or get_default_key_directory(), "client.key")


def read_key_file(path: AnyPath, schema: dict[str, type], description: str) -> list[Any]:
    try:
        with open(path, "rb") as file:
            fields = json.loads(file.read(_MAX_FILE_BYTES))
        if (version := fields["format"]) != FORMAT_VERSION:
            raise UsageError(
                f"{path} has format {version!r:.20}; this release reads {FORMAT_VERSION}"
            )
        for name, expected_type in schema.items():
            is_key = name.endswith(("public", "secret"))
            if type(fields[name]) is not expected_type or (
                is_key and not re.fullmatch(_Z85_KEY_PATTERN, fields[name])
            ):
                raise ValueError(name)
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not {description}") from error
    return [fields[name] for name in schema]


def write_key_file(path: AnyPath, fields: dict[str, Any], replace: bool) -> bool:
    """Write atomically with mode 0600. Return False if the file exists and `replace` is false."""
    temporary_path = f"{os.fspath(path)}.{os.urandom(4).hex()}.draft"
    try:
        with open(
            os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w"
        ) as file:
            file.write(json.dumps({"format": FORMAT_VERSION} | fields, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        (os.replace if replace else os.link)(temporary_path, path)
    except FileExistsError:
        return False
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if os.path.lexists(temporary_path):
            os.unlink(temporary_path)
    return True
