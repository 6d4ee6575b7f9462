"""The turns and images that a record sends: its prompt, put through the task's template."""

from collections.abc import Mapping
from typing import Any

from abreast.data import messages
from abreast.data.cells import as_list, as_text
from abreast.data.columns import cell_at, is_blank
from abreast.data.image_cells import read_image
from abreast.data.image_markers import place_images
from abreast.data.layouts.roles import find_column
from abreast.data.record import Record
from abreast.data.task import Task
from abreast.errors import UsageError
from abreast.model import Message
from abreast.row import turn_text


def read_conversation(
    record: Record, task: Task, needs_prompt: bool = True, reads_turns: bool = False
) -> tuple[list[Message], list[bytes]]:
    """The turns to send, and their images in order.

    A closing assistant turn is not sent. It is moved to `record.last_reply`. With `reads_turns`,
    the user turns that follow the first reply are put in `record.later_turns`.
    """
    template = task.template
    turns = _turns(record, template, needs_prompt)
    if reads_turns and (user_turns := _user_turns(record, needs_prompt)):
        has_prompt = "prompt" in messages.template_fields(template)
        # A template without {prompt} builds the first turn from columns, so all of these follow it.
        record.later_turns = _add_first(turns, user_turns) if has_prompt else tuple(user_turns)
    continues = task.chat_template_kwargs.get("continue_final_message")
    if turns[-1]["role"] == "assistant" and not continues:
        record.last_calls = turns[-1].get("tool_calls")
        record.last_reply = turn_text(turns.pop())
    asked = next((turn for turn in reversed(turns) if turn["role"] == "user"), None)
    if asked is None:
        raise UsageError("the conversation has no user turn")
    lists_choices = task.scoring == "generate" or task.likelihood_of == "letters"
    asked["content"] = _apply_template(record, template, asked["content"], lists_choices)
    slots = _image_slots(record)
    has_images = not all(map(is_blank, slots))
    is_empty = not has_images and len(turns) == 1 and is_blank(asked["content"])
    if needs_prompt and is_empty and not task.environment:  # an environment may give the prompt
        raise _no_prompt(record)
    read_markers = has_images or (needs_prompt and not record.is_off("images"))
    sources = place_images(turns, slots, read_markers)
    return turns, [read_image(source, record.folder) for source in sources]


def fill_from_columns(record: Record, template: str) -> str:
    return messages.fill(template, lambda name: _field(record, name))


def _user_turns(record: Record, needs_prompt: bool) -> list[str]:
    """The texts of the column `turns`. One that holds something else, such as a count, is left."""
    cell = record.cell("turns")
    items = as_list(cell) if "turns" in record.named else cell
    if isinstance(cell, str) and cell.strip():
        is_list = cell.lstrip().startswith("[")
        items = as_list(cell) if is_list else items
        is_needed = items is cell and is_blank(record.cell("prompt"))
        if is_needed or (is_list and items == [cell]):
            raise UsageError(
                f'{record.used["turns"][0]!r} must be a list such as ["Hi", "Go on"], '
                f"not {cell!r:.60}"
            )
    if not isinstance(items, list | tuple) or not items:
        record.used.pop("turns", None)
        return []
    texts = [_user_text(item) for item in items]
    is_only_prompt = needs_prompt and is_blank(record.cell("prompt"))
    if None in texts and "turns" not in record.named and not is_only_prompt:
        del record.used["turns"]
        return []
    for number in (number for number, text in enumerate(texts, 1) if is_blank(text)):
        raise UsageError(f"item {number} of {record.used['turns'][0]!r} must be a user's text")
    return [text for text in texts if text]


def _user_text(item: Any) -> str | None:
    match item:
        case str(text) | {"role": "user", "content": str(text)}:
            return text
    return None


def _add_first(turns: list[Message], texts: list[str]) -> tuple[str, ...]:
    """Make the conversation end in a user turn, and return the texts that are left for later."""
    if turns[-1]["role"] != "user":
        turns.append({"role": "user", "content": texts[0]})
    elif turns[-1]["content"] in ("", texts[0]):  # it has no prompt, or that repeats the first
        turns[-1]["content"] = texts[0]
    else:
        return tuple(texts)
    return tuple(texts[1:])


def _image_slots(record: Record) -> list[Any]:
    """The row's images by number. An empty column of a series keeps its number."""
    return [slot for cell in record.cell_or_series("images") for slot in as_list(cell) or [None]]


def _turns(record: Record, template: str, needs_prompt: bool) -> list[Message]:
    if "prompt" not in messages.template_fields(template) and "prompt" not in record.named:
        return [{"role": "user", "content": ""}]  # the template builds it from other columns
    cell = record.cell("prompt")
    name = record.used.get("prompt", [""])[0]
    if not needs_prompt and name == find_column(record.cells, "response", record.named):
        record.used.pop("prompt", None)  # a column named `text` is the response here
        cell = None
    if isinstance(cell, list | tuple) and cell:
        return messages.read_turns(list(cell))
    if isinstance(cell, Mapping):
        raise UsageError(f"{name!r} must be text or a list of turns, not an object")
    return [{"role": "user", "content": "" if is_blank(cell) else as_text(cell)}]


def _apply_template(
    record: Record, template: str, content: messages.Content, lists_choices: bool
) -> Any:
    """Put the template around a turn's text, or around the last text part of a list of parts."""
    if isinstance(content, str):
        is_empty = not content and all(map(is_blank, _image_slots(record)))
        stays_empty = is_empty and "prompt" in messages.template_fields(template)
        return "" if stays_empty else _fill(record, template, content, lists_choices)
    last = next((part for part in reversed(content) if part["type"] == "text"), None)
    if last is not None:
        last["text"] = _apply_template(record, template, last["text"], lists_choices)
    elif text := _fill(record, template, "", lists_choices):
        content.append({"type": "text", "text": text})
    return content


def _fill(record: Record, template: str, question: str, lists_choices: bool) -> str:
    """Fill in the template. Choices follow the question unless it or the template lists them."""
    if template == "{prompt}" and not record.choices.texts:
        return question
    fields = messages.template_fields(template)
    places_choices = {"choices", *record.used.get("choices", ())} & set(fields)
    choices = ""
    if lists_choices and not places_choices and not record.choices.are_listed_in(question):
        choices = "\n" + record.choices.lettered()
    text = messages.fill(
        template, lambda name: question + choices if name == "prompt" else _field(record, name)
    )
    return text if "prompt" in fields else text + choices


def _field(record: Record, name: str) -> str:
    if name == "choices" and record.choices.texts:
        return record.choices.lettered()
    if record.lacks(name):
        raise UsageError(f"the prompt template has {{{name}}}, but {record.describe_columns()}")
    record.filled_in.append(name)
    return as_text(cell_at(record.cells, name))


def _no_prompt(record: Record) -> UsageError:
    name = record.used.get("prompt", [None])[0]
    if name and not record.lacks(name):
        return UsageError(f"the prompt ({name!r}) is empty")
    return UsageError(
        f"no prompt column{f' {name!r}' if name else ''}; {record.describe_columns()}. "
        "Name one with --column prompt=NAME"
    )
