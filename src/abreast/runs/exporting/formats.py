"""Writes conversations as JSONL or Parquet, in the forms that `datasets` reads."""

from itertools import islice
from typing import IO, Any

import msgspec

from abreast.errors import UsageError
from abreast.runs.exporting.conversations import Conversations
from abreast.wire.content import data_url

_PARQUET_BATCH = 100  # conversations in a row group; with their images they must fit in memory


def _write_jsonl(file: IO[bytes], conversations: Conversations) -> None:
    for line in conversations:
        if "images" in line:
            line["images"] = list(map(data_url, line["images"]))
        file.write(msgspec.json.encode(line) + b"\n")


def _write_parquet(file: IO[bytes], conversations: Conversations) -> None:
    import pyarrow
    import pyarrow.parquet

    lines = (_for_parquet(line, conversations.has_episodes) for line in conversations)
    try:
        schema = _parquet_schema(conversations)
        plain = schema  # Arrow makes JSON only by a cast from text
        if conversations.has_episodes:
            plain = schema.set(0, pyarrow.field("messages", pyarrow.list_(pyarrow.string())))
        with pyarrow.parquet.ParquetWriter(file, schema) as writer:
            while batch := list(islice(lines, _PARQUET_BATCH)):
                writer.write_table(pyarrow.Table.from_pylist(batch, plain).cast(schema))
    except pyarrow.ArrowException as error:
        raise UsageError(f"this run does not fit a Parquet table ({error}): use .jsonl") from None


def _for_parquet(line: dict[str, Any], as_json: bool) -> dict[str, Any]:
    """With `as_json`, each turn is JSON, since calls' arguments have no common type."""
    if as_json:
        line["messages"] = [msgspec.json.encode(turn).decode() for turn in line["messages"]]
    elif keys := {key for turn in line["messages"] for key in turn} - {"role", "content"}:
        raise UsageError(
            f"row {line['id']!r} has a turn with {min(keys)!r}, which only .jsonl can hold"
        )
    if "images" in line:
        line["images"] = [{"bytes": image, "path": None} for image in line["images"]]
    return line


def _parquet_schema(conversations: Conversations) -> Any:
    """The columns' types, with the metadata from which `datasets` knows to decode the images."""
    import datasets
    import pyarrow
    from datasets import Features, Image, Value

    text = Value("string")
    content = [{"type": text, "text": text}] if conversations.has_images else text
    columns: dict[str, Any] = {"messages": [{"role": text, "content": content}]}
    if conversations.has_episodes:
        columns["messages"] = [datasets.Json()]
    if conversations.has_images:
        columns["images"] = [Image()]
    if conversations.has_tools:
        columns["tools"] = text
    if kwargs := conversations.template_kwargs:
        example = pyarrow.Table.from_pylist([{"chat_template_kwargs": kwargs}])
        columns |= Features.from_arrow_schema(example.schema)
    columns |= {"id": text, "sample": Value("int64"), "score": Value("float64")}
    return Features(columns | {"finish_reason": text}).arrow_schema


WRITERS = {".jsonl": _write_jsonl, ".parquet": _write_parquet}
