"""BFCL's files: one for each set, with its answers under the same name in `possible_answer/`."""

import re
from pathlib import Path
from typing import Any

from abreast.data.formats.base import ReaderContext, Records
from abreast.data.formats.json import read_json
from abreast.data.formats.text import TextFile
from abreast.errors import UsageError, one_line

HUB_NAME = "gorilla-llm/Berkeley-Function-Calling-Leaderboard"
_ANSWERS = "possible_answer"
_NAME = re.compile(r"BFCL_v(\d+)_(\w+)")
# The single-turn Python sets. Version 4 calls the first `simple_python`.
_SETS = ("simple", "simple_python", "multiple", "parallel", "parallel_multiple", "irrelevance")
_OTHER_RULES = re.compile(r"java|sql|rest|exec|multi_turn|memory|web_search|_relevance|format")


def find_bfcl_files(path: Path, any_name: bool) -> list[Path]:
    """`path` if it is one of BFCL's sets, or the single-turn Python sets if it is their folder."""
    if path.is_file():
        is_set = any_name or _NAME.match(path.name)
        return [path] if is_set and path.suffix.lower() in (".json", ".jsonl") else []
    newest = {_category(file): file for file in sorted(path.glob("BFCL_v*.json"))}
    if "simple_python" in newest:
        newest.pop("simple", None)
    return [newest[name] for name in _SETS if name in newest]


def download_bfcl() -> Path:
    """The folder of the hub's copy, which `datasets` cannot load."""
    from huggingface_hub import snapshot_download

    patterns = [f"*BFCL_v?_{name}.json" for name in _SETS]
    try:
        return Path(snapshot_download(HUB_NAME, repo_type="dataset", allow_patterns=patterns))
    except Exception as error:  # the library's errors have no common base class
        raise UsageError(
            f"cannot download {HUB_NAME}: {one_line(error)}\n"
            "To run it on a local copy of its data, write bfcl=PATH."
        ) from None


def read_bfcl_files(files: list[Path], context: ReaderContext) -> Records:
    """The records, each with its set as `category` and its accepted calls as `ground_truth`."""
    for path in files:
        category = _category(path)
        if _OTHER_RULES.search(category):
            raise UsageError(f"{path}: of BFCL, only the single-turn Python sets are read")
        answers: dict[Any, Any] | None = None
        for location, record in _records(path, context):
            name = record.get("id")
            if "ground_truth" in record or "irrelevance" in f"{category} {name}":
                yield location, {"category": category, "ground_truth": []} | record
                continue
            answers = answers or _answers(path.parent / _ANSWERS / path.name, context)
            if name not in answers:
                raise UsageError(f"{location}: {_ANSWERS}/{path.name} has no id {name!r:.60}")
            yield location, {"category": category, "ground_truth": answers[name]} | record


def _category(path: Path) -> str:
    return match[2] if (match := _NAME.match(path.name)) else path.stem


def _answers(path: Path, context: ReaderContext) -> dict[Any, Any]:
    if not path.is_file():
        raise UsageError(f"BFCL keeps this set's answers in {path}, which is missing")
    records = (record for _, record in _records(path, context))
    return {one.get("id"): one["ground_truth"] for one in records if "ground_truth" in one}


def _records(path: Path, context: ReaderContext) -> Records:
    with TextFile(path).open() as file:
        for location, record in read_json(file, ReaderContext(str(path), context.is_column)):
            if not (isinstance(record, dict) and isinstance(record.get("id"), str | int)):
                raise UsageError(f"{location}: a row of BFCL is an object with an `id`")
            yield location, record
