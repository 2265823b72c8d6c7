"""Options, declared once as fields of the form `Annotated[TYPE, Option(...)]`.

The field `give_up` is the flag `--give-up`, the variable NEARFIRST_GIVE_UP and the keyword
`give_up`. This module validates such fields, and parses them for `python -m ROLE`, where Typer may
not be installed. `nearfirst.cli.typer_adapter` offers the same fields through Typer.
"""

import math
import os
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from protocol.errors import UsageError
from protocol.validation import validate_boolean, validate_choice, validate_integer, validate_range

MAX_SEED = 2**63 - 1  # fits a signed 64-bit integer
_VARIABLE_PREFIX = "NEARFIRST_"
_BOOLEANS = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True)
_BOOLEANS |= dict.fromkeys(("0", "false", "f", "no", "n", "off"), False)
_TYPE_DESCRIPTIONS = {bool: "1 or 0", int: "an integer", float: "a number"}
_HELP_WIDTH, _HELP_INDENT = 100, 26  # columns
ENVIRONMENT_HELP = (
    f"Each option can also be a variable: --some-name is {_VARIABLE_PREFIX}SOME_NAME."
)


class Option(NamedTuple):
    """The help and the limits of one field."""

    metavar: str | None  # None for a switch
    help: str
    minimum: float = -math.inf
    maximum: float = math.inf
    unit: str = ""  # of the limits, for error messages
    choices: Collection[str] = ()  # may be a registry that plug-ins extend
    flag: str | None = None  # if it does not follow from the field's name
    parse: Callable[[str], Any] | None = None  # from a flag's text, if the type cannot convert it
    http: bool = True  # for a setting: whether POST /api/query accepts it


class OptionField(NamedTuple):
    name: str
    value_type: Any  # without `| None`
    is_optional: bool
    option: Option

    @property
    def flag(self) -> str:
        return self.option.flag or format_flag(self.name)

    @property
    def keyword(self) -> str:
        """Its name in the Python API, in `--vary` and, in upper case, in the environment."""
        return self.flag.lstrip("-").replace("-", "_")

    def validate_value(self, value: object) -> None:
        """Raise UsageError unless a scalar field's value has its type and is within its limits."""
        if value is None and self.is_optional:
            return
        name, option = self.flag.lstrip("-"), self.option
        if option.choices:
            validate_choice(name, value, option.choices)
        elif self.value_type is bool:
            validate_boolean(name, value)
        elif self.value_type is int:
            validate_integer(name, value, option.minimum, option.maximum)
        elif self.value_type is float:
            validate_range(name, value, option.minimum, option.maximum, option.unit)


def get_option_fields(options_class: type) -> dict[str, OptionField]:
    """The fields of a named tuple or a dataclass, by name."""
    fields = {}
    for name, annotation in options_class.__annotations__.items():
        declared_type, option = typing.get_args(annotation)
        value_type = strip_optional(declared_type)
        fields[name] = OptionField(name, value_type, value_type is not declared_type, option)
    return fields


def select_field_values(fields: Iterable[OptionField], values: Mapping[str, Any]) -> dict[str, Any]:
    """From values by keyword, those of `fields` by field name. None selects a field's default."""
    return {
        field.name: value for field in fields if (value := values.get(field.keyword)) is not None
    }


def strip_optional(annotation: Any) -> Any:
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    return typing.get_args(annotation)[0] if is_union else annotation


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_variable(name: str) -> str:
    return _VARIABLE_PREFIX + name.upper()


def format_choices(choices: Iterable[str], default: str | None = None) -> str:
    """For a help text, as in "a (default), b or c"."""
    *others, last = (f"{choice} (default)" if choice == default else choice for choice in choices)
    return f"{', '.join(others)} or {last}"


def parse_value(text: str, value_type: Any) -> Any:
    """Convert text to a scalar type, or raise ValueError."""
    if value_type is not bool:
        return value_type(text)
    if (value := _BOOLEANS.get(text.strip().lower())) is None:
        raise ValueError(f"expected a boolean, got {text!r}")
    return value


def read_variable(name: str, value_type: Any) -> Any:
    """The option's value from the environment, or None. A list is separated as PATH is."""
    variable = format_variable(name)
    if not (text := os.environ.get(variable)):
        return None
    if typing.get_origin(value_type) is list:
        (item_type,) = typing.get_args(value_type)
        return [item_type(item) for item in text.split(os.pathsep) if item]
    try:
        return parse_value(text, value_type)
    except ValueError:
        expected = _TYPE_DESCRIPTIONS[value_type]
        raise UsageError(f"{variable} must be {expected}, got {text!r:.40}") from None


def parse_arguments(program: str, arguments: Sequence[str], *options_classes: Any) -> list[Any]:
    """One instance of each named tuple of options. The first one's docstring heads the help."""
    import argparse

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise UsageError(message)

    parser = Parser(
        program,
        description=options_classes[0].__doc__,
        epilog=ENVIRONMENT_HELP,
        allow_abbrev=False,
        # Querying the terminal's width would import shutil and three compression libraries.
        formatter_class=lambda prog: argparse.HelpFormatter(
            prog, max_help_position=_HELP_INDENT, width=_HELP_WIDTH
        ),
    )
    field_groups = [get_option_fields(options_class).values() for options_class in options_classes]
    fields = [field for group in field_groups for field in group]
    for field in fields:
        parameters: dict[str, Any] = {"metavar": field.option.metavar, "type": field.value_type}
        if field.value_type is bool:
            parameters = {"action": "store_true"}
        elif field.value_type == list[str]:
            parameters |= {"action": "append", "type": str}
        parser.add_argument(field.flag, help=field.option.help, default=None, **parameters)
    # Join each flag to its value, or argparse would take a value such as -1,2 for a flag.
    value_flags = {field.flag for field in fields if field.value_type is not bool}
    remaining = iter(arguments)
    joined = [
        f"{word}={value}" if word in value_flags and (value := next(remaining, "")) else word
        for word in remaining
    ]
    values = vars(parser.parse_args(joined))
    for field in fields:
        if values[field.keyword] is None:
            values[field.keyword] = read_variable(field.keyword, field.value_type)
    return [
        options_class(**select_field_values(group, values))
        for options_class, group in zip(options_classes, field_groups, strict=True)
    ]


def format_arguments(options: Any) -> list[str]:
    """The command line that `parse_arguments` turns into `options`, in an empty environment."""
    arguments = []
    for name, value in options._asdict().items():
        if value is True:
            arguments.append(format_flag(name))
        elif value is not None and value is not False:
            items = value if isinstance(value, list) else [value]
            arguments += [f"{format_flag(name)}={item}" for item in items]
    return arguments
