"""Turns a fuzzer's bytes into decisions, and mutates valid frames."""

import math

import msgpack

_INTEGERS = (0, 1, -1, 2, 3, 33, 257, 10**6, 2**31, 2**53, 2**63 - 1, 2**63, 2**64 - 1, -(2**63))
_FLOATS = (0.0, -0.5, 0.5, 91.0, 5e-324, 1e-100, 1e100, -1e100, 9e149, 1e308, math.inf, math.nan)
_STRINGS = ("", "exact", "paper", "poll", "kernel", "dither", "great-circle", "lora", "é" * 300)
_OTHERS = (None, True, b"", b"\x93\x01\x92\x01\x01\x01", {}, {"k": 1}, msgpack.ExtType(1, b"x"))
_ARRAYS = ((), (0,), (1, 0), (0.5, 0.5), (0, 2**64 - 1), ((),), ("a", "b"), ({},), (None,) * 8)


class FuzzedDataProvider:
    """Once the bytes are consumed, every choice is the first option."""

    def __init__(self, data):
        self._remaining = bytearray(data[::-1])

    def __bool__(self):
        return bool(self._remaining)

    def pick_value(self, options):
        return options[self._remaining.pop() % len(options) if self._remaining else 0]

    def mutate_frame(self, frame):
        """Return the frame with up to three values, at any depth, replaced by boundary values."""
        version, kind, *fields = msgpack.unpackb(frame)
        for _ in range(self.pick_value((1, 1, 2, 3))):
            self._mutate_element(fields)
        return msgpack.packb([version, kind, *fields])

    def _mutate_element(self, container):
        if not container:
            return
        key = self.pick_value(list(container) if type(container) is dict else range(len(container)))
        old = container[key]
        if type(old) in (list, dict) and old and self.pick_value((True, True, True, False)):
            self._mutate_element(old)
            return
        # Mostly keep the type, or the codec would reject nearly every frame.
        by_type = {int: _INTEGERS, float: _FLOATS, str: _STRINGS, list: _ARRAYS, bool: (not old,)}
        any_type = self.pick_value((_INTEGERS, _FLOATS, _STRINGS, _OTHERS, _ARRAYS))
        candidates = self.pick_value((by_type.get(type(old), any_type),) * 3 + (any_type,))
        container[key] = msgpack.unpackb(msgpack.packb(self.pick_value(candidates)))
