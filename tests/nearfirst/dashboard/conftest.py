import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from nearfirst.dashboard.server import serve_network
from nearfirst.engines.local import LocalEngine
from protocol.settings import Settings
from tests.support.datasets import make_uniform_dataset
from tests.support.loopback_deployment import TIMEOUT_S, deployment  # noqa: F401


@pytest.fixture(scope="module")
def rows():
    return make_uniform_dataset(16)


@pytest.fixture(scope="module")
def network(rows):
    with LocalEngine().start_network(rows) as local_network:
        yield local_network


@pytest.fixture(scope="module")
def page(network, rows):
    with serve_network(network, rows, Settings(k=3), port=0) as server:
        yield server


@pytest.fixture(scope="module")
def client():
    with httpx.Client(timeout=TIMEOUT_S, trust_env=False) as http_client:
        yield http_client


@pytest.fixture
def api(page, client):
    client.base_url = page.url + "api/"
    return client


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=1000 * TIMEOUT_S)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path="/usr/bin/chromium")


@pytest.fixture
def open_tab(browser):
    """Opens a tab. A script's error, or a request to any other site, fails the test."""
    errors, tabs = [], []

    def open_url(url, reduced_motion="reduce"):
        tab = browser.new_page(
            viewport={"width": 1366, "height": 768}, reduced_motion=reduced_motion
        )
        tabs.append(tab)
        base_url = url.partition("#")[0]
        tab.on("pageerror", errors.append)
        tab.on(
            "request",
            lambda request: request.url.startswith(base_url) or errors.append(request.url),
        )
        tab.on(
            "console",
            lambda message: "Security Policy" in message.text and errors.append(message.text),
        )
        tab.goto(url)
        return tab

    yield open_url
    for tab in tabs:
        tab.close()
    assert errors == []
