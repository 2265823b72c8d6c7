"""`--check`: requests the status of a center on this host. Cheap enough for a health check."""

from fusion_center.client.channel import SocketChannel, connect
from fusion_center.client.client import Client
from fusion_center.options import CenterOptions, get_local_address
from protocol.errors import NetworkError, UsageError
from protocol.transport.address import Address
from protocol.transport.keys import get_owner_key_path

_TIMEOUT_S = 3.0  # to connect, and again for the reply: within the Dockerfile's 10 s


def connect_as_owner(listen_address: Address, key_directory: str | None) -> SocketChannel:
    key_file = get_owner_key_path(key_directory) if key_directory else None
    return connect(get_local_address(listen_address), key_file, _TIMEOUT_S)


def run_health_check(options: CenterOptions) -> None:
    address = options.address
    try:
        channel = connect_as_owner(address, options.key_directory)
    except UsageError as error:  # the center has not created its keys yet
        raise NetworkError(str(error)) from error
    with Client(channel, _TIMEOUT_S) as client:
        print(f"{channel} has {client.get_status()['live']} live sensors")
