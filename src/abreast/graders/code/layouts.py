"""Reads a row's tests, in the layouts that docs/code.md lists."""

import base64
import json
import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from abreast.data.cells import as_list, as_text
from abreast.data.columns import first_filled
from abreast.errors import AbreastError, UsageError
from abreast.graders.code.asserts import Asserts
from abreast.graders.code.pairs import CallPair, CallPairs, StdinPair, StdinPairs
from abreast.pickles import read_pickle
from abreast.row import Row

Tests = Asserts | StdinPairs | CallPairs

_COLUMNS = ("tests", "test", "test_list", "test_cases", "input_output")
_LIVECODEBENCH = ("public_test_cases", "private_test_cases")
_PAIR_KEYS = {"stdin": "input", "stdout": "output", "expected_output": "output"}  # other names
_MAX_UNPACKED_BYTES = 1 << 30


def check_has_tests(row: Row) -> None:
    """Raise UsageError if the row has no tests. It decodes none, so it is quick."""
    if first_filled(row.columns, *_COLUMNS, *_LIVECODEBENCH) is None and not _label_with_tests(row):
        raise UsageError(
            "the code grader found no tests: give a column `tests` with asserts, or with a list "
            f"of {{input, output}}. The row has {', '.join(map(repr, row.columns)) or 'no columns'}"
        )


def read_tests(row: Row) -> Tests:
    """The row's tests. Raises UsageError if it has none, or if they cannot be read."""
    check_has_tests(row)
    try:
        return _read(row)
    except (AbreastError, ValueError, zlib.error, RecursionError) as error:
        raise UsageError(f"cannot read the row's tests: {error!s:.200}") from None


def _read(row: Row) -> Tests:
    function = first_filled(row.columns, "entry_point", "fn_name")
    if first_filled(row.columns, *_LIVECODEBENCH) is not None:
        metadata = _decoded(first_filled(row.columns, "metadata"))
        function = metadata.get("func_name") if isinstance(metadata, Mapping) else function
        cases = [
            case for name in _LIVECODEBENCH for case in _unpacked(first_filled(row.columns, name))
        ]
        return _pairs(cases, function)
    match _decoded(first_filled(row.columns, *_COLUMNS) or _label_with_tests(row)):
        case {"inputs": [*inputs], "outputs": [*outputs], **rest}:
            cases = [{"input": i, "output": o} for i, o in zip(inputs, outputs, strict=True)]
            return _pairs(cases, rest.get("fn_name") or function, may_be_wrapped=True)
        case str(source):
            lines = [source]
        case [*lines] if lines and all(isinstance(line, str) for line in lines):
            pass
        case cases:
            return _pairs(as_list(cases), function)
    setup = [
        *as_list(first_filled(row.columns, "test_imports")),
        first_filled(row.columns, "test_setup_code") or "",
    ]
    prompt = first_filled(row.columns, "prompt")
    starter = prompt if isinstance(prompt, str) else row.prompt
    return Asserts("\n".join(map(as_text, [*setup, *lines])), function, starter)


def _pairs(cases: list[Any], function: Any, may_be_wrapped: bool = False) -> Tests:
    """`may_be_wrapped`: as in APPS, an expected value may be the one item of a list."""
    if not cases:
        raise ValueError("there are none")
    cases = list(map(_renamed, cases))
    if not all({"input", "output"} <= case.keys() for case in cases):
        raise ValueError("each must be Python code, or else each must have `input` and `output`")
    if not function:
        return StdinPairs([StdinPair(_lines(c["input"]), _lines(c["output"])) for c in cases])
    if not str(function).isidentifier():
        raise ValueError(f"{function!r} is not the name of a function")
    return CallPairs([_call(c["input"], c["output"], may_be_wrapped) for c in cases], function)


def _renamed(case: Any) -> dict[str, Any]:
    """A pair with its usual keys. Empty for anything that is not a mapping."""
    if not isinstance(case, Mapping):
        return {}
    return {usual: case[key] for key, usual in _PAIR_KEYS.items() if key in case} | dict(case)


def _call(given: Any, expected: Any, may_be_wrapped: bool) -> CallPair:
    if not isinstance(given, str):
        is_wrapped = may_be_wrapped and isinstance(expected, list) and len(expected) == 1
        arguments = given if isinstance(given, list) else [given]
        return CallPair(arguments, [expected, *expected] if is_wrapped else [expected])
    try:
        arguments = [json.loads(line) for line in given.split("\n") if line.strip()]
        return CallPair(
            arguments, [json.loads(expected) if isinstance(expected, str) else expected]
        )
    except ValueError:
        raise ValueError(
            f"the call {given[:40]!r} needs a list of arguments as its input, or else JSON text "
            "for each argument, one to a line, and for its output"
        ) from None


def _lines(value: Any) -> str:
    return "\n".join(map(as_text, value)) if isinstance(value, list) else as_text(value)


def _label_with_tests(row: Row) -> str | None:
    """The label, if that is where the tests are, as in verl's data."""
    text = "\n".join(row.labels)
    return text if "assert " in text or ('"input' in text and '"output' in text) else None


def _decoded(cell: Any) -> Any:
    """A cell's list or object, where a table holds that as text."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        return json.loads(cell)
    except ValueError:
        return as_list(cell)


def _unpacked(cell: Any) -> list[Any]:
    is_packed = isinstance(cell, str) and not cell.lstrip().startswith("[")
    return _unpickled(cell) if is_packed else as_list(_decoded(cell))


@lru_cache(maxsize=2)  # a row's samples are graded at about the same time
def _unpickled(text: str) -> list[Any]:
    """LiveCodeBench's private tests: JSON in a pickle, compressed, in base64."""
    pickle = zlib.decompressobj().decompress(base64.b64decode(text), _MAX_UNPACKED_BYTES)
    return as_list(_decoded(read_pickle([pickle], names=())))
