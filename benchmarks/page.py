"""Does an open page change the measured latency, and is its replay smooth?

    python benchmarks/page.py [--sensors N] [--turns N] [--picture FILE]

Real processes, and Chromium on the same machine. Queries are submitted in turns of one second,
alternately with the page open and with the whole browser suspended.
"""

import argparse
import contextlib
import shutil
import time

import numpy as np
import psutil
from playwright.sync_api import sync_playwright

from nearfirst.dashboard.server import serve_network
from nearfirst.dataset import Dataset
from nearfirst.engines.local import LocalEngine
from protocol.settings import Settings

SETTINGS = Settings(k=10)
TURN_S = 1.0  # the page's polling interval
ANSWERED = "#stage[aria-busy=false]"
FRAME_GAPS = """async () => {
  const gaps = [];
  for (let last = await new Promise(requestAnimationFrame); play.textContent === "Pause"; ) {
    const now = await new Promise(requestAnimationFrame);
    gaps.push(now - last);
    last = now;
  }
  return gaps;
}"""


def measure_frame_rate(tab):
    for action in (lambda: tab.click("#map"), lambda: tab.check("[value=poll]")):
        action()
        tab.wait_for_selector(ANSWERED)
        gaps = np.array(tab.evaluate(FRAME_GAPS))
        print(
            f"replay in which {tab.inner_text('#outcome .big')}: {1e3 / gaps.mean():.0f} frames a "
            f"second, 99% within {np.quantile(gaps, 0.99):.0f} ms"
        )


def measure_latency_change(description, client, turns, rng):
    browser = [p for p in psutil.Process().children(recursive=True) if "chrom" in p.name()]
    medians = {True: [], False: []}
    for turn in range(turns):
        for is_open in (turn % 2 == 0, turn % 2 == 1):
            with contextlib.nullcontext() if is_open else suspend_processes(browser):
                medians[is_open].append(np.median(measure_turn(client, rng)))
    ratios = np.log(medians[True]) - np.log(medians[False])
    low, high = np.quantile(rng.choice(ratios, (5000, turns)).mean(axis=1), [0.025, 0.975])
    change, low, high = np.expm1([ratios.mean(), low, high])
    print(
        f"page {description}: median latency {change:+.1%} "
        f"(95% interval {low:+.1%} to {high:+.1%}), from {1e3 * np.median(medians[False]):.1f} ms"
    )


@contextlib.contextmanager
def suspend_processes(processes):
    """Equivalent to closing the browser, without the CPU load of reloading the page."""
    with contextlib.ExitStack() as stack:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
                stack.callback(process.resume)
        yield


def measure_turn(client, rng):
    deadline_s = time.monotonic() + TURN_S
    latencies = []
    while time.monotonic() < deadline_s:
        answers = client.submit_queries(rng.random((5, 2)).tolist(), SETTINGS)
        latencies += (answer.latency_s for answer in answers)
    client.settle_queries()
    return latencies


def save_screenshot(tab, path):
    """The page after one point has been queried with three access modes."""
    tab.check("[value=poll]")
    tab.click("#map")
    for access in ("paper", "exact"):
        tab.wait_for_selector(ANSWERED)
        tab.check(f"[value={access}]")
    tab.wait_for_selector(f"{ANSWERED} #steps :last-child.now")
    tab.screenshot(path=path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sensors", type=int, default=100)
    parser.add_argument("--turns", type=int, default=24)
    parser.add_argument("--picture", help="save a screenshot here instead of measuring")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    x = rng.random((options.sensors, 2))
    temperatures = 15 + 6 * np.sin(4 * x[:, 0]) * np.cos(3 * x[:, 1])
    rows = Dataset(np.arange(len(x)), x, temperatures, ("east", "north"), "temperature")
    with (
        LocalEngine().start_network(rows) as network,
        serve_network(network, rows, SETTINGS, port=0) as page,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 1366, "height": 768})
        tab.goto(page.url)
        time.sleep(2)  # for the browser to finish starting
        for _ in range(3):  # warms up the center's estimators
            measure_turn(network.client, rng)
        if options.picture:
            save_screenshot(tab, options.picture)
            return
        measure_latency_change("open", network.client, options.turns, rng)
        measure_frame_rate(tab)
        tab.check("[value=exact]")
        tab.wait_for_selector(ANSWERED)
        tab.evaluate("setInterval(() => play.textContent === 'Replay' && play.click(), 100)")
        measure_latency_change(
            "replaying continuously", network.client, options.turns // 5 + 1, rng
        )


if __name__ == "__main__":
    main()
