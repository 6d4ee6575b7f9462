"""A hash of the code behind tools, by which a run knows that its earlier replies still hold.

It follows the user's own code, and stops at installed packages and at data.
"""

import ast
import hashlib
import inspect
import marshal
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

_INSTALLED = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    Path(__file__).parents[1],
)


def of_module(module: ModuleType) -> str:
    """The hash of a module's file, and of the user's other modules that it imports."""
    return _digest(_files(module, set()))


def of_object(value: object) -> str:
    """The hash of a function's or class's source, and of the code and constants that it names.

    Its whole file would be too much, since that is often the script that starts the run.
    """
    return _digest(_sources(value, {}))


def syntax_tree(module: ModuleType) -> ast.Module:
    """The module's parsed source. It is empty if there is no Python source."""
    try:
        return ast.parse(Path(module.__file__ or "").read_bytes())
    except (AttributeError, OSError, SyntaxError, ValueError):
        return ast.Module([], [])


def _digest(parts: Iterator[bytes]) -> str:
    return "sha256:" + hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _files(module: ModuleType, seen: set[ModuleType]) -> Iterator[bytes]:
    seen.add(module)
    with suppress(OSError):
        yield Path(getattr(module, "__file__", None) or "").read_bytes().replace(b"\r\n", b"\n")
    for imported in _imports(module):
        if imported not in seen and _is_users(imported):
            yield from _files(imported, seen)


def _imports(module: ModuleType) -> Iterator[ModuleType]:
    """The loaded modules that a module's statements import, and the packages around them."""
    for node in ast.walk(syntax_tree(module)):
        names: list[str] = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = resolve_name("." * node.level + (node.module or ""), module.__package__)
                names = [base, *(f"{base}.{alias.name}" for alias in node.names)]
        yield from (sys.modules[name] for name in names if name in sys.modules)


def _sources(value: object, seen: dict[int, object]) -> Iterator[bytes]:
    if isinstance(value, str | bytes | int | float):
        yield repr(value).encode()
        return
    if id(value) in seen:
        return
    seen[id(value)] = value  # held, so that no other object gets its id
    if isinstance(value, ModuleType):
        yield from _files(value, set()) if _is_users(value) else ()
    elif isinstance(value, FunctionType) and _is_users(sys.modules.get(value.__module__)):
        yield _source(value.__code__)
    for part in _parts(value):
        yield from _sources(part, seen)


def _parts(value: object) -> list[object]:
    """The values that decide what this one does. Lists and dicts may be state, and are left out."""
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.items()]
    if inspect.ismethod(value):
        return [value.__func__, type(value.__self__)]
    if isinstance(value, property | staticmethod | classmethod):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, type) and _is_users(sys.modules.get(value.__module__)):
        names = [name for name in vars(value) if not name.endswith("__") or name == "__init__"]
        return [*value.__bases__, *(vars(value)[name] for name in names)]
    if isinstance(value, FunctionType) and _is_users(sys.modules.get(value.__module__)):
        return [value.__defaults__, *_named_values(value)]
    return [value.__wrapped__] if callable(value) and hasattr(value, "__wrapped__") else []


def _named_values(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is not assigned yet
            yield cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        yield from map(function.__globals__.get, code.co_names)


def _source(code: CodeType) -> bytes:
    try:
        return inspect.getsource(code).encode()
    except OSError:  # it was typed at a prompt
        return marshal.dumps(code, 2)  # later versions depend on reference counts


def _is_users(module: ModuleType | None) -> bool:
    if (file := getattr(module, "__file__", None)) is None:  # a notebook, or built into Python
        return getattr(module, "__name__", "") not in sys.stdlib_module_names
    return not any(Path(file).is_relative_to(str(folder)) for folder in _INSTALLED)
