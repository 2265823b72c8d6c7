"""A bounded mapping, so that what the center learns cannot grow with the variety of queries."""

from collections.abc import Callable, Hashable
from typing import TypeVar

Value = TypeVar("Value")

_MAX_ENTRIES = 16  # a comparison uses four models, and a sweep or a page a few more in turn


class LruCache(dict[Hashable, Value]):
    def get_or_create(self, key: Hashable, create_value: Callable[[], Value]) -> Value:
        value = self[key] = self.pop(key) if key in self else create_value()
        if len(self) > _MAX_ENTRIES:
            del self[next(iter(self))]
        return value
