"""Finds the functions that are offered as tools, also inside other frameworks' tool objects."""

import ast
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from abreast.errors import UsageError
from abreast.tools.fingerprint import syntax_tree

# Where LangChain, LlamaIndex, FastMCP and pydantic-ai keep the function of a tool object.
_FUNCTION_ATTRIBUTES = ("func", "coroutine", "fn", "function")


class Function(NamedTuple):
    name: str
    call: Callable[..., Any]
    description: str = ""  # a tool object's, if it is not taken from the docstring


def read_function(value: Any, name: str) -> Function:
    """A function, or the one inside a tool object. Raises UsageError for anything else."""
    if inner := _inner_function(value):
        own_name, description = (_text(value, key) for key in ("name", "description"))
        is_docstring = description.split() == (inner.__doc__ or "").split()
        return Function(own_name or inner.__name__, inner, "" if is_docstring else description)
    if _is_tool_object(value):
        raise UsageError(
            f"the tool {name} is a {type(value).__name__}, which holds no plain function: write a "
            f"function that calls it, and in a file name the object _{name}"
        )
    if isinstance(value, type) or not callable(value):
        remedy = "Give a class with --environment, and schemas in the rows' `tools`"
        raise UsageError(f"a tool must be a function, not {value!r:.80}. {remedy}")
    if not name.isidentifier():
        raise UsageError(f"a tool needs a name, which {name} has not: write it with `def`")
    return Function(name, value)


def public_functions(module: ModuleType) -> Iterator[Function]:
    """Those that `__all__` lists, or else those that the module defines with no leading `_`."""
    listed = getattr(module, "__all__", None)
    statements = syntax_tree(module).body
    defined = {
        node.name for node in statements if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
    for name, value in list(vars(module).items()):
        function = value.func if isinstance(value, partial) else _inner_function(value) or value
        if listed is not None:
            is_tool = name in defined or inspect.isroutine(function) or _is_tool_object(value)
            is_offered = is_tool and name in listed
        else:
            is_own = (
                inspect.isroutine(function) and _text(function, "__module__") == module.__name__
            )
            is_tool = name in defined or is_own or _is_tool_object(function)
            is_offered = is_tool and not name.startswith("_")
        if is_offered:
            yield read_function(value, name)


def _inner_function(value: Any) -> Callable[..., Any] | None:
    if isinstance(value, type | partial | ModuleType) or inspect.isroutine(value):
        return None
    found = (getattr(value, attribute, None) for attribute in _FUNCTION_ATTRIBUTES)
    return next(filter(inspect.isroutine, found), None)


def _is_tool_object(value: Any) -> bool:
    """Whether it has a name and a description, and one of the frameworks' ways to be called."""
    if isinstance(value, type | ModuleType) or inspect.isroutine(value):
        return False
    can_be_called = any(hasattr(value, way) for way in ("__call__", "invoke", "on_invoke_tool"))
    return can_be_called and bool(_text(value, "name") and _text(value, "description"))


def _text(value: Any, attribute: str) -> str:
    found = getattr(value, attribute, None)
    return found if isinstance(found, str) else ""
