"""Groups of flags: their panels in `--help`, and the dataclasses that commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import typer


def panel(title: str) -> Callable[..., Any]:
    """Gives a function that declares flags under this title of `--help`."""

    def flag(text: str, *names: str, **options: Any) -> Any:
        return typer.Option(*names, help=text, rich_help_panel=title, **options)

    return flag


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each dataclass parameter of `command` as that dataclass's fields."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for parameter in inspect.signature(command).parameters.values():
        group: Any = parameter.annotation
        if isinstance(group, type) and is_dataclass(group):
            groups[parameter.name] = group
            parameters += inspect.signature(group).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        gathered = {
            name: group(**{field.name: values.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        command(**values, **gathered)

    flat = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    expanded.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return expanded
