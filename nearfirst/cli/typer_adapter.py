"""Offers `Option` fields, and groups of parameters that commands share, through Typer.

Typer reads a command's parameters from its signature, so this module builds signatures.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any, NamedTuple

import typer
from typer.models import OptionInfo

from protocol.options import (
    ENVIRONMENT_HELP,
    OptionField,
    get_option_fields,
    read_variable,
    select_field_values,
    strip_optional,
)

Function = Callable[..., Any]


class OptionGroup(NamedTuple):
    """In `Annotated[T, OptionGroup(build)]`: offer the parameters of `build`, pass its result."""

    build: Function


def declare_option(
    panel: str, text: str, *flags: str, metavar: str | None = None, choices: Collection[str] = ()
) -> Any:
    """`choices` only feed the shell's completion, since a plug-in may add more."""
    return typer.Option(
        *flags,
        help=text,
        metavar=metavar,
        rich_help_panel=panel,
        show_default=False,
        autocompletion=(lambda: list(choices)) if choices else None,
    )


def declare_field(field: OptionField, panel: str) -> Any:
    option = field.option
    return declare_option(
        panel, option.help, field.flag, metavar=option.metavar, choices=option.choices
    )


def create_field_group(fields: Iterable[OptionField], panel: str) -> OptionGroup:
    """Offer `fields`, and pass their values by keyword. An absent flag is None, or False."""
    parameters = [_create_parameter(field, panel) for field in fields]
    return OptionGroup(_set_parameters(lambda **values: values, parameters))


def create_class_group(
    options_class: type, panel: str, exclude: Collection[str] = ()
) -> OptionGroup:
    """Offer the `Option` fields of a class, and pass an instance of it."""
    fields = [
        field for name, field in get_option_fields(options_class).items() if name not in exclude
    ]

    def build_instance(**values: Any) -> Any:
        return options_class(**convert_values(fields, values))

    parameters = [_create_parameter(field, panel) for field in fields]
    return OptionGroup(_set_parameters(build_instance, parameters))


def convert_values(fields: Collection[OptionField], values: Mapping[str, Any]) -> dict[str, Any]:
    """From flags' values by keyword, constructor arguments by field name."""
    arguments = select_field_values(fields, values)
    for field in fields:
        if field.option.parse and isinstance(text := arguments.get(field.name), str):
            arguments[field.name] = field.option.parse(text)
    return arguments


def expand_groups(command: Function) -> Function:
    """Replace each `OptionGroup` parameter by the group's own. Equal names share one flag."""
    parameters: dict[str, inspect.Parameter] = {}
    builders: dict[str, Function] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        marker = getattr(parameter.annotation, "__metadata__", [None])[0]
        if isinstance(marker, OptionGroup):
            builders[name] = expand_groups(marker.build)
            parameters |= inspect.signature(builders[name]).parameters
        else:
            parameters[name] = parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)

    @functools.wraps(command)
    def call_with_groups(**values: Any) -> Any:
        groups = {name: _call_with_subset(build, values) for name, build in builders.items()}
        return _call_with_subset(command, values | groups)

    return _set_parameters(call_with_groups, parameters.values())


def accept_variables(command: Function) -> Function:
    """Let every option of the command, including its groups', come from the environment."""
    command = expand_groups(command)
    parameters = inspect.signature(command).parameters
    options = {
        name: parameter
        for name, parameter in parameters.items()
        if isinstance(parameter.annotation.__metadata__[0], OptionInfo)
    }

    @functools.wraps(command)
    def call_with_variables(**values: Any) -> Any:
        for name, parameter in options.items():
            if values[name] is None:
                value = read_variable(name, strip_optional(parameter.annotation.__origin__))
                values[name] = parameter.default if value is None else value
        return command(**values)

    call_with_variables.__doc__ = f"{inspect.getdoc(command)}\n\n{ENVIRONMENT_HELP}"
    # With None as the default, an absent flag can be told from one that gives the default.
    unset = {name: parameter.replace(default=None) for name, parameter in options.items()}
    return _set_parameters(call_with_variables, {**parameters, **unset}.values())


def _create_parameter(field: OptionField, panel: str) -> inspect.Parameter:
    value_type, default = field.value_type | None, None
    if field.value_type is bool:
        value_type, default = bool, False
    elif field.option.parse:
        value_type = str | None
    elif typing.get_origin(field.value_type) is tuple:  # a repeatable flag
        value_type = list[str] | None
    return inspect.Parameter(
        field.keyword,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[value_type, declare_field(field, panel)],
    )


def _set_parameters(function: Function, parameters: Iterable[inspect.Parameter]) -> Function:
    signature = inspect.Signature(list(parameters))
    function.__signature__ = signature  # type: ignore[attr-defined]
    function.__annotations__ = {
        name: parameter.annotation for name, parameter in signature.parameters.items()
    }
    return function


def _call_with_subset(function: Function, values: Mapping[str, Any]) -> Any:
    return function(**{name: values[name] for name in inspect.signature(function).parameters})
