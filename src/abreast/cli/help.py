"""How `--help` shows a command's flags."""

from typing import Any, get_args

from typer.core import TyperCommand, TyperOption

_VALUE_NAMES = {int: "N", float: "NUMBER", str: "TEXT"}


class Command(TyperCommand):
    """Shows each flag by its first name, as a user types it.

    Left alone, typer prints Python types, such as `<bool>` after a flag that takes no value. It
    also lists every alias, which in `bench` leaves little room for the text.
    """

    def format_help(self, ctx: Any, formatter: Any) -> None:
        for flag in self.get_params(ctx):
            if isinstance(flag, TyperOption):
                flag.opts, flag.secondary_opts = flag.opts[:1], []
                flag.metavar = "" if flag.is_flag else flag.metavar or self._value_name(flag.name)
        super().format_help(ctx, formatter)

    def _value_name(self, parameter: str | None) -> str | None:
        kind = self.callback.__annotations__[parameter or ""]
        while inner := get_args(kind):  # Annotated, a union with None, or a list
            kind = inner[0]
        return _VALUE_NAMES.get(kind)
