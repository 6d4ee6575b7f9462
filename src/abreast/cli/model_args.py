"""lighteval's model-args string as MODEL. Its keys stand in for the flags that were not given."""

import functools
import inspect
import json
import logging
import os
from collections.abc import Callable
from typing import Any, get_args

import typer

from abreast.errors import UsageError
from abreast.fleet.settings import EngineName, FleetSettings
from abreast.integrations.model_args import ModelArgs, is_model_args

MODEL_HELP = "A hub name, a folder or lighteval's model arguments; with --url, the served name."

_ENGINES = get_args(EngineName)
_TOKENIZING = ("add_special_tokens", "pairwise_tokenization")  # no flag answers to these

_log = logging.getLogger(__name__)


def accept_model_args(command: str, function: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command whose groups are expanded. One that launches no MODEL is left as it is."""
    if command not in ("eval", "generate", "serve", "bench", "diff"):
        return function

    @functools.wraps(function)
    def accepting(typer_context: typer.Context, **values: Any) -> None:
        sources = {name: typer_context.get_parameter_source(name) for name in values}
        given = {name for name, source in sources.items() if source and source.name != "DEFAULT"}
        if values["model"] and is_model_args(values["model"]):
            values["model"] = _apply(command, values["model"], values, given)
        if command == "bench" and values["words"]:
            values["words"] = [
                _apply(command, word, values, given) if is_model_args(word) else word
                for word in values["words"]
            ]
        function(**values)

    keyword = inspect.Parameter.KEYWORD_ONLY
    context = inspect.Parameter("typer_context", keyword, annotation=typer.Context)
    parameters = [context, *inspect.signature(function).parameters.values()]
    accepting.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    accepting.__annotations__ = function.__annotations__ | {"typer_context": typer.Context}
    return accepting


def _apply(command: str, text: str, values: dict[str, Any], given: set[str]) -> str:
    """Fill `values` from the string, and give the model's name."""
    arguments = ModelArgs.parse(text)
    chosen = {name: values[name] for name in given.intersection(FleetSettings.__struct_fields__)}
    if command != "diff":
        _fill_fleet(arguments, values, chosen)
    elif not all(os.path.isdir(values[side]) and values[side] not in _ENGINES for side in "ab"):
        _fill_sides(arguments, values, chosen)
    else:
        return arguments.model  # diff runs neither side, and only its referee needs the model
    flags = _request_flags(arguments)
    if command == "bench" and "max_tokens" in flags:  # it would force the whole budget
        flags["output_len"] = flags.pop("max_tokens")
        flags |= {} if "output_len" in given else {"ignore_eos": False}
    if unused := [name for name in flags if name not in values]:
        _log.warning("%s in the model's arguments: no effect on this command", ", ".join(unused))
    values |= {name: flags[name] for name in flags.keys() & values.keys() - given}
    return arguments.model


def _fill_fleet(arguments: ModelArgs, values: dict[str, Any], chosen: dict[str, Any]) -> None:
    attached = {"url": values["base_url"]} if values.get("base_url") else {}  # bench's spelling
    settings = arguments.fleet_settings(**attached | chosen)
    own = values["engine_arg"] or []
    values["ray_node"] = values["ray_node"] or list(settings.get("ray_nodes", ()))
    settings.pop("ray_nodes", None)
    values["engine_arg"] = [*_as_words(settings.pop("engine_args", {}), own), *own]
    values |= {name: settings[name] for name in settings.keys() - chosen.keys() - attached.keys()}


def _fill_sides(arguments: ModelArgs, values: dict[str, Any], chosen: dict[str, Any]) -> None:
    """Each engine that diff launches has its own names for the options."""
    for name in arguments.keys.keys() & {"engine", "url"}:
        raise UsageError(f"give the {name} as A or B, and not in the model's arguments")
    for side in "ab":
        if (engine := values[side]) in _ENGINES:
            settings = arguments.fleet_settings(**chosen | {"engine": engine})
            options = settings.pop("engine_args")
            skipped = {"engine", *chosen, *["dtype"] * (engine == "llamacpp")}
            flags = [f"{name}={value}" for name, value in settings.items() if name not in skipped]
            words = [*flags, *_as_words(options, values["engine_arg"] or [])]
            values[f"only_{side}"] = [*words, *(values[f"only_{side}"] or ())]


def _as_words(options: dict[str, Any], own: list[str]) -> list[str]:
    """Engine options as `--engine-arg` takes them, but for those that it was given."""
    taken = {word.partition("=")[0].lstrip("-").replace("-", "_") for word in own}
    return [f"{name}={json.dumps(value)}" for name, value in options.items() if name not in taken]


def _request_flags(arguments: ModelArgs) -> dict[str, Any]:
    keys, flags = arguments.keys, dict(arguments.sampling)
    if "system_prompt" in keys:
        flags["system"] = keys["system_prompt"]
    if keys.get("override_chat_template") is False:
        flags["no_chat_template"] = True
    return flags | {name: keys[name] for name in _TOKENIZING if name in keys}
