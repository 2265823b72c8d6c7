"""Access control of the API. Every server here listens on loopback alone."""

import socket
from functools import partial
from unittest.mock import Mock

import pytest

from fusion_center.client.channel import SocketChannel
from nearfirst.dashboard import listener
from nearfirst.dashboard.security import MAX_BODY_BYTES
from nearfirst.dashboard.server import serve_deployment
from protocol.errors import UsageError

TOKEN = "a-token-of-some-length"
QUERY = {"point": [0.5, 0.5]}
JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
    ],
)
def test_cross_site_request_has_no_effect(api, network, headers, status):
    before = network.client.get_status()["totals"], dict(network.sensors.pids)
    for path in ("query", "sensors/0/kill"):
        response = api.post(path, json=QUERY, headers=headers)
        assert response.status_code == status
        assert "access-control-allow-origin" not in response.headers
    assert api.get("sensors", headers=headers).status_code == (200 if status == 415 else 403)
    assert (network.client.get_status()["totals"], network.sensors.pids) == before


def test_a_body_is_limited(api):
    body = '{"point": [0, 0]}'.ljust(MAX_BODY_BYTES).encode()
    statuses = [
        api.post("query", content=content, headers=JSON).status_code
        for content in (body, body + b" ", iter([body]))
    ]
    assert statuses == [200, 413, 411]


def test_api_routes_require_the_token(network, client):
    with serve_deployment(partial(SocketChannel, network.address), port=0, token=TOKEN) as page:
        url, _, fragment = page.url.partition("#")
        assert fragment == f"token={TOKEN}"
        for wrong in ("", "Bearer", f"Bearer {TOKEN}x", TOKEN):
            headers = {"Authorization": wrong}
            for path in ("api/status", "api/sensors", "%61pi/status", f"api/status?token={TOKEN}"):
                assert client.get(url + path, headers=headers).status_code == 401
            assert client.post(url + "api/query", json=QUERY, headers=headers).status_code == 401
        right = {"Authorization": f"Bearer {TOKEN}", "Host": "lab.example"}
        assert client.post(url + "api/query", json=QUERY, headers=right).status_code == 200
        assert client.get(url + "%2e%2e/listener.py").status_code == 404


def test_non_loopback_listener_generates_a_token(monkeypatch):
    monkeypatch.setattr(
        socket, "create_server", lambda address, family: Mock(getsockname=lambda: address)
    )
    monkeypatch.delenv(listener.TOKEN_VARIABLE, raising=False)
    tokens = [
        listener.HttpListener.bind_socket(host, 80, None).token
        for host in ("0.0.0.0", "::", "192.0.2.1")
    ]
    assert len(set(tokens)) == 3
    assert all(len(token) >= 32 for token in tokens)
    assert listener.HttpListener.bind_socket("127.0.0.1", 80, None).token is None
    monkeypatch.setenv(listener.TOKEN_VARIABLE, "short")
    with pytest.raises(UsageError, match="16 to 200"):
        listener.HttpListener.bind_socket("0.0.0.0", 80, None)


def test_port_in_use_fails_if_explicit_and_falls_back_if_default(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UsageError, match="already in use"):
            listener.HttpListener.bind_socket("127.0.0.1", port, None)
        monkeypatch.setattr(listener, "DEFAULT_PORT", port)
        with listener.HttpListener.bind_socket("127.0.0.1", None, None).socket as other:
            assert other.getsockname()[1] != port
