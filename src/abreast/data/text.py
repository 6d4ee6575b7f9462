"""Text files in whichever encoding they were saved."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any, cast

from abreast.errors import UsageError

_MARKS = {  # UTF-32 first: its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LEGACY = ("cp1252", "cp1250", "cp1251", "gbk", "cp932", "cp949", "big5", "mac_roman")
# What other encodings look like when they are read as Windows-1252: long runs outside ASCII,
# characters that Western text hardly has, and symbols inside words.
_NOT_WESTERN = re.compile(
    r"[^\x00-\x7f]{4}|[^\x00-\x7f\xa0«»“”’…]{3}|[ƒ†‡ˆ‰Š‹Ž˜š›žŸ¤¦¨¬¯¸\ufffd]|[ÂÃ][\xa0-\xbf]|â€"  # noqa: RUF001
    r"|[a-z][¹³¿¾¶±£¥][a-z]"
)


def open_text(path: Path, encoding: str) -> IO[str]:
    """Open a file, gzipped or not, with every kind of line end read as a newline."""
    return io.TextIOWrapper(_open_bytes(path), encoding=encoding)


def find_encoding(path: Path, named: str | None = None) -> str:
    """An encoding that reads the whole file. Nothing doubtful is guessed."""
    try:
        encoding = codecs.lookup(named or _unicode_form(path)).name
    except LookupError:
        raise UsageError(f"there is no encoding named {named!r}") from None
    if encoding == "utf-8":
        encoding = "utf-8-sig"
    if _reads(path, encoding):
        return encoding
    if named or encoding != "utf-8-sig":
        raise UsageError(f"{path} is not valid {named or encoding}; give its real --encoding")
    if not any(_NOT_WESTERN.search(block.decode("cp1252", "replace")) for block in _blocks(path)):
        return "cp1252"
    raise UsageError(_unknown_encoding(path))


def _open_bytes(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb"))


def _blocks(path: Path) -> Iterator[bytes]:
    with _open_bytes(path) as file:
        while block := file.read(1 << 20):
            yield block


def _unicode_form(path: Path) -> str:
    with _open_bytes(path) as file:
        start = file.read(64)
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4:  # UTF-16 without a mark: ASCII has a zero in each pair
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _reads(path: Path, encoding: str) -> bool:
    try:
        for _ in codecs.iterdecode(_blocks(path), encoding):
            pass
    except UnicodeError:
        return False
    return True


def _unknown_encoding(path: Path) -> str:
    """Show how the first line that is not UTF-8 reads in each encoding that fits the file."""
    with io.TextIOWrapper(_open_bytes(path), "utf-8", errors="surrogateescape") as file:
        found = ((n, re.search(r"[\udc80-\udcff].{0,11}", line)) for n, line in enumerate(file, 1))
        number, match = next((n, match) for n, match in found if match)
    sample = match[0].encode("utf-8", "surrogateescape")
    readings = ", ".join(
        f"{name} gives {sample.decode(name, 'ignore')!r}" for name in _LEGACY if _reads(path, name)
    )
    return (
        f"{path}, line {number}: the text is not UTF-8. Save the file as UTF-8, or name its "
        f"encoding with --encoding: {readings}"
    )


def read_yaml(path: Path, kind: str, as_written: str | None = None) -> Any:
    """Under the key `as_written`, values such as `no`, `010` and `1:30` stay text."""
    import yaml

    try:
        with open_text(path, find_encoding(path)) as file:
            loader = yaml.SafeLoader(file)
            root = loader.get_single_node()
        for key, node in root.value if isinstance(root, yaml.MappingNode) else ():
            if key.value == as_written:
                _keep_text(node)
        return root and loader.construct_document(root)
    except OSError as error:
        raise UsageError(f"cannot read {kind} {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None


def _keep_text(node: Any) -> None:
    """Plain whole numbers stay numbers, since one may be the index of a choice."""
    if node.id != "scalar":
        for child in chain(*node.value) if node.id == "mapping" else node.value:
            _keep_text(child)
    elif not (node.tag.endswith((":null", ":merge")) or re.fullmatch(r"0|[1-9]\d*", node.value)):
        node.tag = "tag:yaml.org,2002:str"
