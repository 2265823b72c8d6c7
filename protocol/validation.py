"""Type, range and choice checks. Each error names the parameter, the expectation and the value."""

from collections.abc import Collection
from typing import TypeGuard

from protocol.errors import UsageError


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, float | int) and not isinstance(value, bool)


def validate_boolean(name: str, value: object) -> None:
    if type(value) is not bool:
        raise UsageError(f"{name} must be true or false, got {value!r:.40}")


def validate_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}, got {value!r:.40}")


def validate_integer(name: str, value: object, minimum: float, maximum: float) -> None:
    if type(value) is not int or not minimum <= value <= maximum:
        raise UsageError(
            f"{name} must be an integer from {minimum} to {maximum}, got {value!r:.40}"
        )


def validate_range(
    name: str, value: object, minimum: float, maximum: float, unit: str = ""
) -> None:
    if not (is_number(value) and minimum <= value <= maximum):  # false for NaN too
        limits = f"{minimum:g} and {maximum:g} {unit}".rstrip()
        raise UsageError(f"{name} must be between {limits}, got {value!r:.40}")
