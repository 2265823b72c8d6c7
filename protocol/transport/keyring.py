"""A center's own key pair, and the public keys that it authorizes.

The key directory holds:

    center.key            its own pair, mode 0600
    client.key            the owner's `Key`, mode 0600
    admitted/NAME.json    one public key and its sensor quota; deleting the file revokes the key
"""

import errno
import os
import re
from typing import NamedTuple

import zmq

from protocol.errors import UsageError
from protocol.transport.keys import AnyPath, Key, get_owner_key_path, read_key_file, write_key_file

OWNER = "owner"  # the name of the client key that is created with the center's
MAX_SENSOR_QUOTA = 100_000

_NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}"
_CENTER_KEY_SCHEMA: dict[str, type] = {"public": str, "secret": str}
_AUTHORIZED_KEY_SCHEMA: dict[str, type] = {"public": str, "sensors": int}


class AuthorizedKey(NamedTuple):
    name: str
    sensors: int  # the sensor quota; 0 for a client, which can query but cannot join


class Keyring:
    def __init__(self, directory: AnyPath) -> None:
        self.directory = os.fspath(directory)
        self._authorized_directory = os.path.join(directory, "admitted")
        pair = read_key_file(_get_center_key_path(directory), _CENTER_KEY_SCHEMA, "a center's key")
        self.public: str = pair[0]
        self.secret: str = pair[1]
        # By file name: the file's version when it was read, its public key and its authorization.
        self._cached_entries: dict[str, tuple[tuple[int, int], str, AuthorizedKey]] = {}

    @classmethod
    def create_keys(cls, directory: AnyPath) -> "Keyring":
        """Open the keyring in `directory`, creating it if there is none."""
        if os.path.exists(_get_center_key_path(directory)):
            return cls(directory)
        try:
            os.makedirs(directory, 0o700, exist_ok=True)
            os.makedirs(os.path.join(directory, "admitted"), exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot create keys in {directory}: {error.strerror}") from error
        public, secret = _generate_key_pair()
        pair = {"public": public, "secret": secret}
        is_first = write_key_file(_get_center_key_path(directory), pair, replace=False)
        keyring = cls(directory)
        if is_first:
            owner_key = keyring.authorize_key(OWNER, sensors=0, replace=True)
            owner_key.save(get_owner_key_path(directory))
        return keyring

    def authorize_key(
        self, name: str, *, sensors: int, center: str = "", replace: bool = False
    ) -> Key:
        """Create a key for a node with a quota of `sensors`, or for a client if that is 0.

        Only the public key is stored here. Replacing a name's key revokes the previous one.
        """
        if not 0 <= sensors <= MAX_SENSOR_QUOTA:
            raise UsageError(
                f"a key may authorize at most {MAX_SENSOR_QUOTA:,} sensors, got {sensors}"
            )
        public, secret = _generate_key_pair()
        entry = {"public": public, "sensors": sensors}
        if not write_key_file(self._get_entry_path(name), entry, replace):
            raise UsageError(f"{name} has a key already; revoke it, or choose another name")
        return Key(name, sensors, public, secret, self.public, center)

    def revoke_key(self, name: str) -> None:
        try:
            os.unlink(self._get_entry_path(name))
        except FileNotFoundError:
            names = ", ".join(sorted(key.name for key in self.list_authorized_keys().values()))
            raise UsageError(
                f"no key is named {name}; {self.directory} admits {names or 'no key'}"
            ) from None

    def list_authorized_keys(self, warnings: list[str] | None = None) -> dict[str, AuthorizedKey]:
        """Index by public key. An unreadable entry is omitted, and adds to `warnings`."""
        previous_entries, self._cached_entries = self._cached_entries, {}
        try:
            file_names = os.listdir(self._authorized_directory)
        except OSError as error:
            # A connection flood can exhaust the file descriptors. That must neither revoke every
            # key nor delay a revocation, and `stat` needs no descriptor.
            is_exhausted = error.errno in (errno.EMFILE, errno.ENFILE)
            file_names = list(previous_entries) if is_exhausted else []
        for file in sorted(name for name in file_names if name.endswith(".json")):
            path = os.path.join(self._authorized_directory, file)
            try:
                file_version = _get_file_version(path)
                if (entry := previous_entries.get(file)) is None or entry[0] != file_version:
                    public, sensors = read_key_file(path, _AUTHORIZED_KEY_SCHEMA, "an admitted key")
                    entry = file_version, public, AuthorizedKey(file.removesuffix(".json"), sensors)
                self._cached_entries[file] = entry
            except OSError:  # it has been revoked since it was listed
                continue
            except UsageError as error:
                if warnings is not None:
                    warnings.append(str(error))
        return {public: key for _, public, key in self._cached_entries.values()}

    def _get_entry_path(self, name: str) -> str:
        if not re.fullmatch(_NAME_PATTERN, name):
            raise UsageError(
                f"a name is up to 63 letters, digits, '.', '_' and '-', got {name!r:.80}"
            )
        return os.path.join(self._authorized_directory, f"{name}.json")


def _get_center_key_path(directory: AnyPath) -> str:
    return os.path.join(directory, "center.key")


def _get_file_version(path: str) -> tuple[int, int]:
    stat_result = os.stat(path)
    return stat_result.st_ino, stat_result.st_ctime_ns


def _generate_key_pair() -> tuple[str, str]:
    public, secret = zmq.curve_keypair()
    return public.decode(), secret.decode()
