"""The paper's Figure 1, and the studies that it leaves out."""

# As an attribute of this package, the function `monte_carlo` replaces its module.
from nearfirst.reproduce.monte_carlo import MonteCarloResult, monte_carlo
from nearfirst.reproduce.studies import SCHEMES, Reproduction, measure_figure1_points, reproduce

__all__ = [
    "SCHEMES",
    "MonteCarloResult",
    "Reproduction",
    "measure_figure1_points",
    "monte_carlo",
    "reproduce",
]
