"""MetaLP screening as a scikit-learn feature selector."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np

from metalp.api import screen
from metalp.arrays import Bools
from metalp.errors import InputError
from metalp.statistics.meta_analysis import Method

try:
    from sklearn.base import BaseEstimator
    from sklearn.feature_selection import SelectorMixin
    from sklearn.utils.validation import (
        check_array,
        check_is_fitted,
        column_or_1d,
        validate_data,
    )
except ModuleNotFoundError as error:
    raise ImportError(
        'MetaLPSelector needs scikit-learn: pip install "nearfirst[sklearn]"'
    ) from error


class MetaLPSelector(SelectorMixin, BaseEstimator):  # type: ignore[misc]
    """Keep the features whose distribution differs with the target.

    A data frame may have text columns, and any input may have missing values.

    Parameters
    ----------
    alpha : float, default=0.05
        The false discovery rate.
    k : int or None, default=None
        Keep the `k` highest-ranked features, significant or not. None keeps the significant ones.
    categorical : sequence of str or int, default=()
        Names or indices of the numeric features that are category codes.
    paper, method, m, seed
        As for `metalp.screen`.

    Attributes
    ----------
    screening_ : Screening
        The full result. It keeps no reference to the training data.
    scores_, pvalues_ : ndarray of shape (n_features_in_,)
        Each feature's effect and unadjusted p-value; NaN for a feature that was set aside.
    n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> rng = np.random.default_rng(1)
    >>> X = rng.normal(size=(500, 3))
    >>> MetaLPSelector().fit(X, X[:, 1] ** 2).get_feature_names_out().tolist()
    ['x1']
    """

    def __init__(
        self,
        alpha: float = 0.05,
        *,
        k: int | None = None,
        categorical: Sequence[str | int] = (),
        paper: bool = False,
        method: Method = "reml",
        m: int = 4,
        seed: int = 0,
    ) -> None:
        self.alpha = alpha
        self.k = k
        self.categorical = categorical
        self.paper = paper
        self.method = method
        self.m = m
        self.seed = seed

    def fit(self, X: Any, y: Any, groups: Any = None, clusters: Any = None) -> Self:
        """Screen X against y. `y`, `groups` and `clusters` each have one value for each row."""
        if self.k is not None and not (isinstance(self.k, Integral) and self.k >= 1):
            raise InputError(f"k must be None or an integer of at least 1, got {self.k!r}")
        validate_data(self, X, y, skip_check_array=True)
        if hasattr(X, "columns"):  # converting a frame to one array would lose its column types
            names = [str(name) for name in X.columns]
        else:
            X = _check_matrix(X)
            names = [f"x{index}" for index in range(X.shape[1])]
        if getattr(y, "ndim", None) != 1:
            y = column_or_1d(y, warn=True)
        self.screening_ = screen(
            X,
            y,
            groups,
            self.paper,
            categorical=self._get_categorical_names(names),
            clusters=clusters,
            method=self.method,
            m=self.m,
            alpha=self.alpha,
            seed=self.seed,
        ).drop_data()
        variables = [self.screening_.get(name) for name in names]
        self.scores_ = np.array([v.effect if v else np.nan for v in variables])
        self.pvalues_ = np.array([v.p if v else np.nan for v in variables])
        ranking = [variable.name for variable in self.screening_]
        kept_names = set(self.screening_.selected if self.k is None else ranking[: self.k])
        self.support_: Bools = np.array([name in kept_names for name in names])
        return self

    def _get_categorical_names(self, names: list[str]) -> list[str]:
        columns = [self.categorical] if isinstance(self.categorical, str) else self.categorical
        for column in columns:
            if not isinstance(column, str) and column not in range(len(names)):
                raise InputError(
                    f"categorical must have names or indices from 0 to {len(names) - 1}, "
                    f"got {column!r}"
                )
        return [column if isinstance(column, str) else names[column] for column in columns]

    def _get_support_mask(self) -> Bools:
        check_is_fitted(self, "support_")
        return self.support_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _check_matrix(X: Any) -> Any:
    return check_array(
        X, accept_sparse="csc", dtype=None, ensure_all_finite=False, ensure_min_samples=2
    )
