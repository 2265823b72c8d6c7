"""Reproduce the paper's Figure 1, then ask two questions that it does not.

python examples/extend_the_paper.py [DIRECTORY [EFFORT]]
"""

import sys
from pathlib import Path

from nearfirst.experiment import Experiment
from nearfirst.reproduce import monte_carlo, reproduce
from nearfirst.sweep import Case, sweep
from protocol.plugins import load_plugin
from protocol.settings import Settings

directory = Path(sys.argv[1] if sys.argv[1:] else "extended")
effort = float(sys.argv[2]) if sys.argv[2:] else 1.0

reproduce(effort=effort).save(directory / "paper", overwrite=True)

# Does the paper need its randomized rounding? Try rounding to the nearest level.
load_plugin(Path(__file__).with_name("plugin.py"))
schemes = {name: Settings(bits=1, quantizer=name) for name in ("paper", "dither", "nearest")}
for n in (100, 10_000):
    for name, result in monte_carlo(Experiment(sensors=n, queries=20, repeats=30), schemes).items():
        print(f"n = {n:<6} {name:8} MSE/MMSE = {result.row()['mse_over_mmse']:.2f}")


# And what does each access mode cost once messages take time? That needs the simulator.
def build_case(sensors: int, access: str) -> Case:
    experiment = Experiment(sensors=sensors, queries=20, repeats=max(2, round(10 * effort)))
    return Case(experiment, Settings(access=access, k=5))


grid = {"sensors": [20, 50], "access": ["paper", "exact", "poll"]}
for row in sweep(grid, build_case, directory / "access").table:
    if row["figure"] == "labels":
        print(f"n = {row['sensors']:<6} {row['access']:8} {row['mean']:.1f} labels per query")
