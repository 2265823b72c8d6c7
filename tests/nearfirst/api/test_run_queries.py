"""`Client.run_queries` against a simulated center, in virtual time."""

import numpy as np
import pytest

from fusion_center.client.client import SettledBatch
from fusion_center.client.records import Answer
from fusion_center.core.scheduler import QueryScheduler
from nearfirst import NetworkRegressor
from nearfirst.common.progress import ignore_progress
from nearfirst.dataset import Dataset
from nearfirst.engines.simulator import Simulator
from protocol.errors import NetworkError, UsageError
from protocol.settings import Settings

SETTINGS = Settings(k=1)


@pytest.fixture
def client():
    """A client of ten sensors, where sensor i has x = i."""
    ids = np.arange(10)
    rows = Dataset(ids, ids[:, None].astype(float), 10.0 * ids, ("x",), "y")
    with Simulator().start_network(rows, ignore_progress) as network:
        yield network.client


def make_points(count):
    return [[index % 10 + 0.25] for index in range(count)]


def run_without_settling(client):
    list(client.run_queries(make_points(5), SETTINGS, settle=False))


def abandon_iteration(client):
    next(iter(client.run_queries(make_points(500), SETTINGS)))


def abort_run(client):
    events = []
    for event in client.run_queries(make_points(500), SETTINGS, should_abort=lambda: bool(events)):
        events.append(event)


@pytest.mark.parametrize("earlier_call", [run_without_settling, abandon_iteration, abort_run])
def test_run_returns_only_its_own_records_and_ledger_totals(client, earlier_call):
    earlier_call(client)
    events = list(client.run_queries([[7.1], [3.1]], SETTINGS))
    batches = [event for event in events if isinstance(event, SettledBatch)]
    records = [record for batch in batches for record in batch.records if not record.is_warmup]
    assert [record.answer.neighbors for record in records] == [(7,), (3,)]
    tallies = [tally for batch in batches for tally in batch.tallies]
    assert sum(tally.asked * len(tally.sensors) for tally in tallies) == 2 * 10


def test_batches_arrive_while_queries_are_still_running(client):
    run = client.run_queries(make_points(2_100), SETTINGS)
    unsettled_counts = [len(run.unsettled) for _ in run]
    assert max(unsettled_counts) < 1_200
    assert unsettled_counts[-1] == 0


def test_should_stop_settles_every_answer_received(client):
    serials = []
    run = client.run_queries(make_points(900), SETTINGS, should_stop=lambda: len(serials) >= 20)
    settled_serials = set()
    for event in run:
        if isinstance(event, Answer):
            serials.append(event.serial)
        else:
            settled_serials |= {record.answer.serial for record in event.records}
    assert len(serials) == 20
    assert set(serials) <= settled_serials
    assert len(settled_serials) < 900


def test_center_failure_preserves_settled_and_unsettled_answers(client, monkeypatch):
    run = client.run_queries(make_points(2_000), SETTINGS)
    answered, settled = set(), set()

    def consume_events():
        for event in run:
            if isinstance(event, SettledBatch):
                settled.update(record.answer.serial for record in event.records)
                continue
            answered.add(event.serial)
            if len(answered) == 1_300:
                monkeypatch.setattr(client._channel, "receive_frame", lambda timeout_s: None)

    with pytest.raises(NetworkError):
        consume_events()
    assert len(settled) >= 1_000
    assert run.unsettled.keys() == answered - settled != set()


def test_refusal_after_the_first_answer_is_a_network_error(client, monkeypatch):
    run = client.run_queries(make_points(2_000), SETTINGS)

    def refuse_request(*arguments):
        raise UsageError("no live sensor holds an example")

    next(iter(run))
    monkeypatch.setattr(QueryScheduler, "enqueue_queries", refuse_request)
    with pytest.raises(NetworkError, match="no live sensor"):
        run.collect_records()
    assert run.unsettled == {}


@pytest.mark.parametrize("point_count", [201, 5_001])
def test_invalid_point_is_refused_before_any_query(point_count):
    x = np.array([[10.0 * index, 0.0] for index in range(8)])
    y = np.arange(8.0)
    options = {"metric": "great-circle", "bits": 8, "engine": "simulator"}
    model = NetworkRegressor(1, **options).fit(x, y)
    with pytest.raises(UsageError, match="latitude"):
        model.predict([[0.0, 0.0]] * (point_count - 1) + [[95.0, 0.0]])
    assert model.network_.ensure_started().client.get_status()["totals"]["queries"] == 0
    assert model.predict(x[[5, 2, 7]]) == pytest.approx([5, 2, 7], abs=0.3)
