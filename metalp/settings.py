"""The settings of a screening, and its limits."""

from dataclasses import dataclass

from metalp.errors import InputError
from metalp.statistics.meta_analysis import METHODS, Method

MAX_SCORES = 12
MAX_LEVELS = 256  # that get a contrast; the contrast matrix is quadratic in this
MAX_LEVELS_WITH_CLUSTERS = 32  # each level costs a pass over the rows, and clusters to test it
MAX_CLASSES = 32
RARE_LEVEL_ROWS = 5  # a level with fewer rows is pooled
EXACT_ROWS = 5_000_000  # the default `exact_rows` for files and Dask frames


@dataclass(frozen=True)
class Settings:
    target: str
    features: tuple[str, ...] | None = None  # None: every column that has no other role
    categorical: tuple[str, ...] = ()  # columns of numbers that are only codes
    by: str | None = None
    cluster: str | None = None
    partitions: int | None = None
    paper: bool = False
    method: Method = "reml"
    m: int = 4  # scores per ordered variable, and of a numeric target with many values
    alpha: float = 0.05  # the false discovery rate; with `paper`, one minus the intervals' level
    seed: int = 0
    exact_rows: int | None = None  # past this many rows, neighboring values may share a rank
    figures: bool = False  # also keep score functions and a random split, to draw them

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(f"method must be one of {', '.join(METHODS)}, got {self.method!r}")
        if not 1 <= self.m <= MAX_SCORES:
            raise InputError(f"the scores must number from 1 to {MAX_SCORES}, got {self.m}")
        if not 0 < self.alpha < 1:
            raise InputError(f"alpha must be between 0 and 1, got {self.alpha}")
        if self.partitions is not None and self.partitions < 1:
            raise InputError(f"partitions must be at least 1, got {self.partitions}")
        if self.exact_rows is not None and self.exact_rows < 1:
            raise InputError(f"exact rows must be at least 1, got {self.exact_rows}")
        if self.seed < 0:
            raise InputError(f"seed must not be negative, got {self.seed}")
        if self.by is not None and self.by == self.cluster:
            raise InputError(f"{self.by!r} cannot name both the groups and the clusters")
        if self.target in (self.by, self.cluster):
            raise InputError(f"the target {self.target!r} cannot also split the rows")
        if conflicts := [name for name in self.features or () if name in self.roles]:
            raise InputError(
                f"{conflicts[0]!r} is the target, groups or clusters, so not a feature"
            )

    @property
    def roles(self) -> list[str]:
        """The columns that every feature is screened against."""
        return [name for name in (self.target, self.by, self.cluster) if name is not None]

    @property
    def level(self) -> float:
        """The confidence level of intervals."""
        return 1 - self.alpha if self.paper else 0.95

    def select_features(self, columns: list[str]) -> list[str]:
        known, roles = set(columns), self.roles
        for name in (*roles, *(self.features or ()), *self.categorical):
            if name not in known:
                raise InputError(f"there is no column {name!r}")
        requested = columns if self.features is None else dict.fromkeys(self.features)
        if features := [name for name in requested if name not in roles]:
            return features
        raise InputError("there is no column to screen besides the target")
