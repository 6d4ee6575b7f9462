"""The templates of the report and of the comparison page, and how both show rows and replies."""

import base64
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import jinja2

from abreast.errors import AbreastError
from abreast.model import Message
from abreast.reasoning import has_markers, strip_reasoning
from abreast.row import LETTERS, calls_as_text
from abreast.runs.folder.run import Run
from abreast.runs.folder.schema import StoredRow

_JSON_ESCAPE = re.compile(r"\\.")
PAGES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("page")), autoescape=True
)


def shown_prompt(row: StoredRow, task: dict[str, Any]) -> str:
    """A row's prompt, followed by the options if they were scored without being listed in it."""
    if task.get("scoring") != "likelihood" or task.get("likelihood_of") == "letters":
        return row.prompt
    return "\n".join([row.prompt, "", *map("{}. {}".format, LETTERS, row.choices)])


def shown_calls(message: Message) -> list[str]:
    """A message's tool calls. Line breaks in arguments, such as code, are shown as line breaks."""
    return [
        _JSON_ESCAPE.sub(lambda found: "\n" if found[0] == r"\n" else found[0], call)
        for call in calls_as_text(message)
    ]


def split_reasoning(text: str, began_in_reasoning: bool = False) -> tuple[str, str]:
    """A reply's reasoning with its markers, and the rest. Joined, they are the reply."""
    if not has_markers(text):
        return (text, "") if began_in_reasoning else ("", text)
    final = strip_reasoning(text)
    start = max(0, text.rfind(final))
    is_answer_first = has_markers(text[start:])
    return ("", text) if is_answer_first else (text[:start], text[start:])


def clipped(text: str, max_chars: int) -> str:
    if len(text) <= max_chars:
        return text
    gap = f"\n[… {len(text) - max_chars:,} characters left out of this page …]\n"
    return text[: max_chars // 2] + gap + text[-(max_chars // 2) :]


def thumbnails(run: Run, names: Collection[str], side: int = 640) -> Iterator[tuple[str, str]]:
    """Each image's name, and a reduced copy of it as a JPEG in base64."""
    if not names:
        return
    from abreast.images import open_image

    side = side if len(names) <= 1000 else 256
    for name in names:
        try:
            image = open_image(run.image(name))
        except AbreastError:
            continue  # its sample has failed, and says why
        image.thumbnail((side, side))
        file = io.BytesIO()
        image.save(file, "JPEG", quality=80)
        yield name, base64.b64encode(file.getvalue()).decode()
