"""Loading a run's tools and environment, and checking them before a model starts."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from abreast.errors import UsageError
from abreast.tool_schemas import ToolSchema
from abreast.tools import fingerprint
from abreast.tools.environment import REWARD, Environment
from abreast.tools.functions import public_functions, read_function
from abreast.tools.signatures import Signature
from abreast.user_code import import_module_of

if TYPE_CHECKING:
    from abreast.tools.python import PythonTool

ToolSpec = str | os.PathLike[str] | Callable[..., Any]
"""`python`, `file.py`, `package.module`, either of those with `:function`, or a function."""

EnvironmentSpec = str | Callable[[], object]
"""`file.py:Class`, `package.module:Class`, a class, or a function that makes its objects."""

PYTHON = "python"
_PYTHON_VERSION = 1  # raise it when the interpreter's results can change, so that no run mixes them


class Toolkit:
    """The tools and the environment of one run. `seconds` is the time limit of a call.

    Raises:
        UsageError: One cannot be imported or described, or two tools have the same name.
    """

    def __init__(
        self, tools: Sequence[ToolSpec], environment: EnvironmentSpec | None, seconds: float
    ) -> None:
        self.seconds = seconds
        self.signatures: dict[str, Signature] = {}
        self.functions: dict[str, Callable[..., Any]] = {}
        self.python: PythonTool | None = None
        self.environment: Environment | None = None
        self._modules: dict[str, ModuleType] = {}  # so that a file that is named twice runs once
        self.basis: dict[str, Any] = {}  # what must be unchanged for a run to resume
        if tools:
            self.basis |= {"tools": list(map(self._add_tools, tools)), "tool_timeout": seconds}
        if environment:
            self.basis |= {"environment": self._add_environment(environment)}
            self.basis |= {"tool_timeout": seconds}
        self.is_empty = not self.basis

    @property
    def schemas(self) -> list[ToolSchema]:
        return [signature.schema for signature in self.signatures.values()]

    @property
    def gives_rewards(self) -> bool:
        return self.environment is not None and self.environment.has(REWARD)

    def close(self) -> None:
        if self.python:
            self.python.close()

    def _add_tools(self, spec: ToolSpec) -> str:
        """Add the tools that a spec stands for, and return their fingerprint."""
        if spec == PYTHON:
            from abreast.tools import python

            self._add(Signature(PYTHON, python.python))
            self.python = python.PythonTool(self.seconds)
            return f"python/{_PYTHON_VERSION}"
        found, module = self._load(spec, "tools")
        if isinstance(found, ModuleType):
            functions = {function.name: function for function in public_functions(found)}
        else:
            function = read_function(found, spec_name(found))
            found, functions = function.call, {function.name: function}
        if not functions:
            raise UsageError(f"{spec} has no public function to offer as a tool")
        for name, call, description in functions.values():
            self._add(Signature(name, call, description=description))
            self.functions[name] = call
        return f"{', '.join(functions)} ({_code_hash(found, module)})"

    def _add_environment(self, spec: EnvironmentSpec) -> str:
        factory, module = self._load(spec, "environment")
        self.environment = Environment(factory, spec_name(spec))
        for signature in self.environment.signatures:
            self._add(signature)
        return f"{spec_name(spec).rpartition(':')[2]} ({_code_hash(factory, module)})"

    def _add(self, signature: Signature) -> None:
        if signature.name in self.signatures:
            raise UsageError(f"two tools have the name {signature.name!r}; rename one")
        self.signatures[signature.name] = signature

    def _load(self, spec: Any, kind: str) -> tuple[Any, ModuleType | None]:
        """What a spec stands for, and the module that it names."""
        if not isinstance(spec, str | os.PathLike):
            return spec, None
        spec = str(os.fspath(spec))
        place, _, name = spec.rpartition(":") if ":" in spec else (spec, "", "")
        if place not in self._modules:
            self._modules[place] = import_module_of(place, f"the {kind} {spec}")
        module = self._modules[place]
        if name and not hasattr(module, name):
            raise UsageError(f"cannot load the {kind} {spec}: {place} has no {name!r}")
        return getattr(module, name) if name else module, module


def _code_hash(value: object, module: ModuleType | None) -> str:
    return fingerprint.of_module(module) if module else fingerprint.of_object(value)


def spec_name(spec: Any) -> str:
    """What run.json and messages call a tool or an environment."""
    if isinstance(spec, str | os.PathLike):
        return str(os.fspath(spec))
    named = spec.func if isinstance(spec, partial) else spec
    return str(getattr(named, "__name__", type(named).__name__))
