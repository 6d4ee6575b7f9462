"""A function's signature and docstring as a tool's schema, and a call's arguments for it."""

import copy
import inspect
import typing
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec

from abreast.errors import UsageError, field_problem
from abreast.tool_schemas import ToolSchema

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


class Signature:
    """How the model sees one function. With `is_method`, the first parameter is `self`.

    `description` replaces the one in the docstring.

    For the usual types and a Google-style docstring, `schema` has the parameters that transformers'
    `get_json_schema` gives, so a model is asked as it was in training.

    Raises:
        UsageError: A parameter cannot be given by name, JSON cannot express its type, or the
            function is a generator.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        is_method: bool = False,
        description: str = "",
    ) -> None:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(
                f"the tool {name} yields, and a tool must return its result: return a list, "
                f"or name it _{name} if it is no tool"
            )
        bound = function.keywords if isinstance(function, partial) else {}
        documented = function.func if isinstance(function, partial) else function
        parameters = list(inspect.signature(function).parameters.values())[is_method:]
        self._takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
        parameters = [
            one
            for one in parameters
            if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD) and one.name not in bound
        ]
        self.name = name
        self._types = {one.name: _type_of(one, documented, name) for one in parameters}
        self._required = [one.name for one in parameters if one.default is one.empty]
        self.schema = self._schema(parameters, inspect.getdoc(documented) or "", description)

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of a call's arguments, as the parameters' types. Raises ValueError if wrong."""
        for name in () if self._takes_any else sorted(given.keys() - self._types.keys()):
            has = ", ".join(self._types) or "none"
            raise ValueError(f"{self.name} has no parameter {name!r:.80}; it has {has}")
        for name in self._required:
            if name not in given:
                raise ValueError(f"{self.name} needs the argument {name!r}")
        return {name: self._converted(name, copy.deepcopy(given[name])) for name in given}

    def _converted(self, name: str, value: Any) -> Any:
        try:
            kind = self._types.get(name, Any)
            return msgspec.convert(value, kind, strict=False, dec_hook=_pydantic_object)
        except msgspec.ValidationError as error:
            raise ValueError(f"the argument {name!r} is wrong: {field_problem(error)}") from None

    def _schema(
        self, parameters: list[inspect.Parameter], docstring: str, description: str
    ) -> ToolSchema:
        import docstring_parser

        parsed = docstring_parser.parse(docstring)
        descriptions = {one.arg_name: one.description for one in parsed.params}
        properties = {one.name: self._property(one) for one in parameters}
        for name, described in properties.items():
            if text := descriptions.get(name) or _annotated_description(self._types[name]):
                described["description"] = " ".join(text.split())
        schema: dict[str, Any] = {"type": "object", "properties": properties}
        schema |= {"required": self._required} if self._required else {}
        description = (description or parsed.description or "").strip()
        function = {"name": self.name, "description": description, "parameters": schema}
        return {"type": "function", "function": function}

    def _property(self, parameter: inspect.Parameter) -> dict[str, Any]:
        kind = self._types[parameter.name]
        if parameter.annotation is parameter.empty and type(parameter.default) in _JSON_TYPES:
            kind = type(parameter.default)
        try:
            schema = msgspec.json.schema(kind, schema_hook=_pydantic_schema)
            return dict(_plain(schema, schema.pop("$defs", {})))
        except (TypeError, RecursionError):
            raise UsageError(
                f"the tool {self.name} takes {parameter}, for which there is no JSON schema: use "
                "str, int, float, bool, Literal, an Enum, or lists, dicts, dataclasses and "
                "pydantic models of these"
            ) from None


def _type_of(parameter: inspect.Parameter, function: Callable[..., Any], tool: str) -> Any:
    if parameter.kind is parameter.POSITIONAL_ONLY:
        raise UsageError(f"the tool {tool} takes {parameter.name} only by position: remove the /")
    if type(parameter.default).__module__.startswith("pydantic.fields"):
        raise UsageError(
            f"the tool {tool} would get a pydantic Field as its {parameter.name}: "
            f"write `{parameter.name}: Annotated[TYPE, Field(...)]`, with any default after it"
        )
    if parameter.annotation is parameter.empty:
        return Any
    # One at a time, because the return type may be imported only for type checkers.
    holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
    try:
        scope = getattr(inspect.unwrap(function), "__globals__", {})
        kind = typing.get_type_hints(holder, scope, {}, include_extras=True)["value"]
    except Exception as error:  # an annotation that is a string may hold any expression
        raise UsageError(f"the tool {tool} takes {parameter}, which is no type: {error}") from None
    return kind | None if parameter.default is None else kind


def _annotated_description(kind: Any) -> str:
    """The text in `Annotated[int, "How many."]`, or in `Annotated[int, Field(description=..)]`."""
    for part in (kind, *typing.get_args(kind)):  # a default of None has made it a union
        for note in getattr(part, "__metadata__", ()):
            if isinstance(text := getattr(note, "description", note), str):
                return text
    return ""


def _pydantic_schema(kind: Any) -> dict[str, Any]:
    if not hasattr(kind, "model_json_schema"):
        raise NotImplementedError
    schema = kind.model_json_schema()
    return dict(_plain(schema, schema.pop("$defs", {})))


def _pydantic_object(kind: Any, value: Any) -> Any:
    return kind.model_validate(value) if hasattr(kind, "model_validate") else value


def _plain(schema: Any, definitions: dict[str, Any]) -> Any:
    """The schema in the form that chat templates can print: a `type` for all, and no `$ref`."""
    match schema:
        case {"$ref": str(reference), **rest}:
            named = dict(definitions[reference.rpartition("/")[2]])
            named.pop("title", None)
            return _plain(named | rest, definitions)
        case {"anyOf": [only, {"type": "null"}] | [{"type": "null"}, only], **rest}:
            return _plain(only, definitions) | {"nullable": True} | rest
        case {"enum": [first, *others]} if "type" not in schema:
            is_uniform = all(type(other) is type(first) for other in others) and first is not None
            return ({"type": _JSON_TYPES[type(first)]} if is_uniform else {}) | schema
        case dict():
            return {key: _plain(value, definitions) for key, value in schema.items()}
        case list():
            return [_plain(item, definitions) for item in schema]
    return schema
