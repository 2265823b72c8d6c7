"""Feature weights from a screening, so that only informative features determine the distance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import metalp
from nearfirst.common.metalp_errors import translate_metalp_errors
from protocol.errors import UsageError


def compute_feature_weights(
    x: NDArray[np.float64], y: NDArray[Any], features: Sequence[str]
) -> NDArray[np.float64]:
    """A multiplier for each coordinate's difference: √(ΣLP² − df/n), or 0 if it is not selected.

    `x` is (rows, features); `y` holds numbers or class names. The largest weight is 1. Weights
    depend on ranks alone, so they do not put the features on one scale: standardize first if
    their units differ. Raises UsageError if no feature is selected.
    """
    if x.ndim != 2 or x.shape[1] != len(features):
        raise UsageError(f"x must have the shape (rows, {len(features)}), got {x.shape}")
    # Indices serve as names. Listing all in `features` disables the exclusion of identifiers.
    columns = {str(index): x[:, index] for index in range(len(features))}
    with translate_metalp_errors():
        result = metalp.screen(columns, y, features=list(columns))
    weights = np.zeros(len(features))
    for variable in result.variables:
        if variable.selected:
            weights[int(variable.name)] = variable.effect**0.5
    if not weights.any():
        raise UsageError(
            f"screening finds no feature that is related to the target in {len(x):,} rows, so "
            "there is nothing to weight; run without screening, or with more rows"
        )
    return np.asarray(weights / weights.max())
