"""Accepts lighteval's model-args string as MODEL. Its keys set the flags that were not given."""

import json
import logging
import os
from typing import Any

import typer

from abreast.cli.fleet_flags import ENGINES
from abreast.errors import UsageError
from abreast.fleet.settings import FleetSettings
from abreast.integrations.model_args import ModelArgs, is_model_args

MODEL_HELP = "A hub name, a folder or lighteval's model arguments; with --url, the served name."

_TOKENIZING = ("add_special_tokens", "pairwise_tokenization")  # keys that have no flag

_log = logging.getLogger(__name__)


def apply_model_args(context: typer.Context, values: dict[str, Any]) -> None:
    """If a command's MODEL is a model-args string, replace it by the name and set the flags."""
    command = context.command.name or ""
    if command not in ("eval", "generate", "serve", "bench", "diff"):
        return
    sources = {name: context.get_parameter_source(name) for name in values}
    given = {name for name, source in sources.items() if source and source.name != "DEFAULT"}

    def model_name(word: str) -> str:
        return _apply(command, word, values, given) if is_model_args(word) else word

    values["model"] = values["model"] and model_name(values["model"])
    if values.get("words"):  # bench's arguments
        values["words"] = list(map(model_name, values["words"]))


def _apply(command: str, text: str, values: dict[str, Any], given: set[str]) -> str:
    """Fill `values` from the string, and return the model's name.

    `values` has the command's flags by name. `given` names those on the command line, which win.
    """
    arguments = ModelArgs.parse(text)
    chosen = {name: values[name] for name in given.intersection(FleetSettings.__struct_fields__)}
    if command != "diff":
        _fill_fleet(arguments, values, chosen)
    elif not all(os.path.isdir(values[side]) and values[side] not in ENGINES for side in "ab"):
        _fill_sides(arguments, values, chosen)
    else:
        return arguments.model  # diff runs neither side, and only its referee needs the model
    flags = _request_flags(arguments)
    if command == "bench" and "max_tokens" in flags:  # a limit, not a fixed length
        flags["output_len"] = flags.pop("max_tokens")
        flags |= {} if "output_len" in given else {"ignore_eos": False}
    if unused := [name for name in flags if name not in values]:
        _log.warning("%s in the model's arguments: no effect on this command", ", ".join(unused))
    values |= {name: flags[name] for name in flags.keys() & values.keys() - given}
    return arguments.model


def _fill_fleet(arguments: ModelArgs, values: dict[str, Any], chosen: dict[str, Any]) -> None:
    """Set the fleet flags, apart from the `chosen` ones, which the command line has set."""
    attached = {"url": values["base_url"]} if values.get("base_url") else {}  # bench's spelling
    settings = arguments.fleet_settings(**attached | chosen)
    own = values["engine_arg"] or []
    values["ray_node"] = values["ray_node"] or list(settings.get("ray_nodes", ()))
    settings.pop("ray_nodes", None)
    values["engine_arg"] = [*_as_engine_args(settings.pop("engine_args", {}), own), *own]
    values |= {name: settings[name] for name in settings.keys() - chosen.keys() - attached.keys()}


def _fill_sides(arguments: ModelArgs, values: dict[str, Any], chosen: dict[str, Any]) -> None:
    """Set diff's `--a` and `--b` separately, because each engine names its options differently."""
    for name in arguments.keys.keys() & {"engine", "url"}:
        raise UsageError(f"give the {name} as A or B, and not in the model's arguments")
    for side in "ab":
        if (engine := values[side]) in ENGINES:
            settings = arguments.fleet_settings(**chosen | {"engine": engine})
            options = settings.pop("engine_args")
            skipped = {"engine", *chosen, *["dtype"] * (engine == "llamacpp")}
            flags = [f"{name}={value}" for name, value in settings.items() if name not in skipped]
            words = [*flags, *_as_engine_args(options, values["engine_arg"] or [])]
            values[f"only_{side}"] = [*words, *(values[f"only_{side}"] or ())]


def _as_engine_args(options: dict[str, Any], own: list[str]) -> list[str]:
    """Engine options as NAME=VALUE, without those that `--engine-arg` already set in `own`."""
    taken = {word.partition("=")[0].lstrip("-").replace("-", "_") for word in own}
    return [f"{name}={json.dumps(value)}" for name, value in options.items() if name not in taken]


def _request_flags(arguments: ModelArgs) -> dict[str, Any]:
    """The keys for prompts and sampling, under the names of their flags."""
    keys, flags = arguments.keys, dict(arguments.sampling)
    if "system_prompt" in keys:
        flags["system"] = keys["system_prompt"]
    if keys.get("override_chat_template") is False:
        flags["no_chat_template"] = True
    return flags | {name: keys[name] for name in _TOKENIZING if name in keys}
