"""Recognizes latitude and longitude by their column names, for the great-circle metric."""

import re
from collections.abc import Sequence
from functools import lru_cache

_LATITUDE = re.compile(r"latitud|breite|(?<![a-z])(gps|geo|dec|x)?lat(deg|dd)?(?![a-z])")
_LONGITUDE = re.compile(
    r"longitud|l(ä|ae)nge|(?<![a-z])(gps|geo|dec|x)?(lon|long|lng)(deg|dd)?(?![a-z])"
)


def find_coordinate_indices(names: Sequence[str]) -> tuple[int, int] | None:
    """The indices of the latitude and the longitude, or None if the names do not tell.

    Of exactly two columns, one recognizable name is enough.
    """
    words = [re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower() for name in names]
    latitudes, longitudes = (
        {index for index, text in enumerate(words) if pattern.search(text)}
        for pattern in (_LATITUDE, _LONGITUDE)
    )
    if len(names) == 2:
        latitudes, longitudes = latitudes or {0, 1} - longitudes, longitudes or {0, 1} - latitudes
    if len(latitudes) != 1 or len(longitudes) != 1 or latitudes == longitudes:
        return None
    return latitudes.pop(), longitudes.pop()


@lru_cache(maxsize=16)  # a sensor calls this for every query
def is_longitude_first(names: tuple[str, ...]) -> bool:
    """Whether two features must be swapped to give the metric's (latitude, longitude)."""
    return len(names) == 2 and find_coordinate_indices(names) == (1, 0)
