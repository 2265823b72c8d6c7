"""A grid of settings over independent training sets, with confidence intervals."""

from nearfirst.sweep.plan import Case
from nearfirst.sweep.runner import SweepResult, sweep

__all__ = ["Case", "SweepResult", "sweep"]
