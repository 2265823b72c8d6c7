"""Runs the center's and the sensors' state machines, through the wire codec, in virtual time."""

from nearfirst.engines.simulator.engine import SimulatedNetwork, Simulator
from nearfirst.engines.simulator.host_timing import HostTiming

__all__ = ["HostTiming", "SimulatedNetwork", "Simulator"]
