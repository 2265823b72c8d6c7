"""A client that meets a center of an older release says so at its first status request."""

import json
from pathlib import Path

import pytest

from fusion_center.client.client import Client
from fusion_center.client.messages import CODEC, SuccessResponse
from nearfirst.engines.waiting import wait_until_formed
from protocol.errors import NetworkError


class OlderCenterChannel:
    """Answers every request with the status keys of release 0.2.0."""

    def send_frame(self, frame):
        self.tag = CODEC.decode(frame).tag

    def receive_frame(self, timeout_s):
        keys = json.loads((Path(__file__).parent / "0.2.0" / "keys.json").read_text())
        status = dict.fromkeys(keys["center"]["query --status --json"])
        return CODEC.encode(SuccessResponse(self.tag, status))


def test_older_center_is_named_as_the_cause():
    with pytest.raises(NetworkError, match="runs an older release of nearfirst"):
        wait_until_formed(Client(OlderCenterChannel()))
