"""What Python, HTTP and the page report when an answer does not cover every sensor."""

import os
import signal
from functools import partial

import pytest
from playwright.sync_api import expect

import nearfirst
from fusion_center.client.channel import SocketChannel
from nearfirst.dashboard.server import serve_deployment, serve_network
from nearfirst.engines.local import LocalEngine
from protocol.example import Example
from protocol.settings import Settings
from tests.support.datasets import make_uniform_dataset
from tests.support.loopback_deployment import wait_until

ROWS = make_uniform_dataset(4)
FROZEN_SENSOR = 2
POINT = ROWS.x[FROZEN_SENSOR].tolist()


@pytest.fixture
def freezable_network():
    with LocalEngine(timeout_s=1.0).start_network(ROWS) as network:
        yield network


def freeze_sensor(network):
    os.kill(network.sensors.pids[FROZEN_SENSOR], signal.SIGSTOP)


def submit_point(tab, point):
    for index, value in enumerate(point):
        tab.locator("#point input").nth(index).fill(str(value))
    tab.keyboard.press("Enter")


def test_reply_names_the_frozen_sensor(freezable_network):
    with nearfirst.connect(str(freezable_network.address), k=1) as connection:
        freeze_sensor(freezable_network)
        reply = connection.ask(POINT)
    assert (reply.status, reply.unaccounted) == ("unverified", (FROZEN_SENSOR,))


def test_http_reply_names_the_frozen_sensor(freezable_network, client):
    with serve_network(freezable_network, ROWS, Settings(k=1), 0) as page:
        freeze_sensor(freezable_network)
        reply = client.post(page.url + "api/query", json={"point": POINT}).json()
    assert (reply["status"], reply["unaccounted"]) == ("unverified", [FROZEN_SENSOR])


@pytest.mark.browser
def test_page_names_the_frozen_sensor(open_tab, freezable_network):
    with serve_network(freezable_network, ROWS, Settings(k=1), 0) as page:
        tab = open_tab(page.url)
        submit_point(tab, ROWS.x[0])
        expect(tab.locator("#steps .now b")).to_contain_text("Answer")
        expect(tab.locator("#unverified")).to_be_hidden()
        # At the last moment, or the center would mark the sensor as lost before the query.
        tab.route(
            "**/api/query", lambda route: (freeze_sensor(freezable_network), route.continue_())
        )
        submit_point(tab, POINT)
        expect(tab.locator("#unverified")).to_contain_text(f"sensor {FROZEN_SENSOR} (local/")
        expect(tab.locator("#unverified")).to_be_visible()
        expect(tab.locator("#steps .now b")).to_contain_text("Unverified")


@pytest.mark.browser
def test_excluded_sensors_are_reported(open_tab, deployment):
    deployment.start_center()
    deployment.start_sensor("--accept-rows", "--sensors", 2)
    wait_until(lambda: deployment.client.get_status()["live"] == 2)
    deployment.client.assign_rows(Example.from_values(index, [index], index) for index in range(2))
    deployment.start_sensor_at(7)
    deployment.wait_for([0, 1, 7])
    with nearfirst.connect(str(deployment.address)) as connection:
        reply = connection.ask([0])
    assert (reply.neighbors, reply.excluded) == ((7,), 2)
    with serve_deployment(partial(SocketChannel, deployment.address), port=0) as page:
        tab = open_tab(page.url)
        submit_point(tab, [0])
        expect(tab.locator("#excluded")).to_have_text("Not asked: 2 sensors of another cohort.")


@pytest.mark.browser
def test_page_names_the_awaited_sensor(open_tab, deployment):
    deployment.start_center()
    sensor = deployment.start_sensor_at(1, "--name", "shed")
    deployment.wait_for([1])
    deployment.center.kill()
    deployment.center.wait()
    sensor.send_signal(signal.SIGSTOP)
    deployment.start_center(timeout=60, join_window_s=0.1)
    with serve_deployment(partial(SocketChannel, deployment.address), port=0) as page:
        tab = open_tab(page.url)
        expect(tab.locator("#forming")).to_contain_text("until these sensors return: shed")
        sensor.send_signal(signal.SIGCONT)
        expect(tab.locator("#forming")).to_be_hidden()
