"""Groups of flags. A group is a dataclass that commands share, with its own panel in `--help`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import typer

from abreast.errors import UsageError

_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def panel(title: str) -> Callable[..., Any]:
    """Return a function that declares a flag in the `--help` panel with this title."""

    def flag(text: str, *names: str, **options: Any) -> Any:
        return typer.Option(*names, help=text, rich_help_panel=title, **options)

    return flag


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def given(group: Any) -> dict[str, Any]:
    """A group's flags that differ from their defaults, by field name."""
    values = ((field, getattr(group, field.name)) for field in fields(group))
    return {field.name: value for field, value in values if value not in (field.default, [])}


def refuse_unused(reason: str, *groups: Any) -> None:
    """Raise if any flag of these groups was given, because it would have no effect."""
    for group in groups:
        for name in given(group):
            if not name.endswith("_key"):  # the environment may set a key
                raise UsageError(f"{flag_name(name)} {reason}")


def expand_groups(
    command: Callable[..., None], adjust: Callable[[typer.Context, dict[str, Any]], None]
) -> Callable[..., None]:
    """Wrap a command so that typer sees each field of its dataclass parameters as a flag.

    `adjust` may change the flags' values, by name, before they are put into their dataclasses.
    """
    parameters = [inspect.Parameter("context", _KEYWORD, annotation=typer.Context)]
    groups: dict[str, Any] = {}
    for parameter in inspect.signature(command).parameters.values():
        group: Any = parameter.annotation
        if isinstance(group, type) and is_dataclass(group):
            groups[parameter.name] = group
            parameters += inspect.signature(group).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def expanded(context: typer.Context, **values: Any) -> None:
        adjust(context, values)
        gathered = {
            name: group(**{field.name: values.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        command(**values, **gathered)

    flat = [parameter.replace(kind=_KEYWORD) for parameter in parameters]
    expanded.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return expanded
