"""Sweep fingerprints equal those that release 0.2.0 computed for the same cases."""

import numpy as np
import pytest

from nearfirst.dataset import Dataset
from nearfirst.engines.local import LocalEngine
from nearfirst.engines.simulator import HostTiming, Simulator
from nearfirst.experiment import Experiment
from nearfirst.sweep.fingerprint import Fingerprinter
from protocol.links import Link
from protocol.settings import Settings

DATA = Dataset(np.arange(8), np.arange(16.0).reshape(8, 2), np.arange(8.0), ("a", "b"), "y")
SETTINGS = Settings(k=2, bits=2, range=(-1.0, 1.0), in_flight=3, broadcast=True)
LINK = Link("wifi", 0.0005, 0.003, 0.1, 24e6, 5)


@pytest.mark.parametrize(
    ("engine", "settings", "expected"),
    [
        (Simulator(), Settings(), "df18cdba38a790a031eb983a"),
        (Simulator(timing=HostTiming()), SETTINGS, "e4e974868a9d1b803d886ef4"),
        (LocalEngine(), SETTINGS, "65826c42e3e9e47187b8a981"),
    ],
)
def test_fingerprint_equals_that_of_the_release(engine, settings, expected):
    experiment = Experiment(DATA, queries=2, sensors=4, standardize=True, seed=7)
    assert Fingerprinter(engine).compute_fingerprint(experiment, settings, LINK) == expected
