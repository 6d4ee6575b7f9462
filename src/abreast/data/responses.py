"""The responses that a record already holds, for `abreast grade` and for few-shot examples."""

from collections.abc import Mapping
from typing import Any

from abreast.data.cells import as_list, as_text
from abreast.data.columns import ABSENT, cell_at, is_blank
from abreast.data.image_cells import read_image
from abreast.data.messages import are_turns, read_turns
from abreast.data.record import Record
from abreast.data.tool_calls import calls_in, read_calls
from abreast.errors import UsageError
from abreast.model import ToolCall
from abreast.row import Response, turn_text

_LABEL_COLUMNS = ("label", "ground_truth", "gold", "target", "reference")
_BUDGET_REASONS = ("length", "max_tokens", "max_output_tokens")


def is_cut(cells: Mapping[str, Any]) -> bool:
    """Whether a record says, in an API's or a trainer's words, that the budget ended its reply."""
    return bool(stated_cut(cells))


def stated_cut(cells: Mapping[str, Any]) -> bool | None:
    """As `is_cut`, but None if the record does not say how its reply ended."""
    reason = cells.get("finish_reason") or cells.get("stop_reason")
    if isinstance(reason, Mapping):  # SGLang's
        reason = reason.get("type")
    if isinstance(reason, str):
        return reason.lower() in _BUDGET_REASONS
    flag, status = (str(cells.get(name)).lower() for name in ("truncated", "status"))  # slime's
    if flag in ("true", "1") or status == "truncated":
        return True
    return False if flag in ("false", "0") or status == "completed" else None


def read_responses(record: Record, with_calls: bool = True) -> tuple[Response | None, ...]:
    """The responses to grade. None stands for a missing or failed one."""
    _choose_label_column(record)
    cell = None if "edited" in record.named else record.cell("response")
    if "response" not in record.used and (edits := _edited_images(record)):
        return edits
    calls = _own_calls(record) if with_calls else None
    if "response" not in record.used and record.last_reply is None and calls is None:
        what = "edited image" if record.named.get("response") == "" else "response"
        raise UsageError(
            f"no {what} to grade; {record.describe_columns()}. "
            f"Name one with --column {what.split()[0]}=NAME"
        )
    cell = cell if "response" in record.used else record.last_reply
    # The output file of an OpenAI batch has the finish reason and the status under `response`.
    finish = record.cells.get("finish_reason") or cell_at(
        record.cells, "response.body.choices.0.finish_reason"
    )
    failed = finish == "error" or cell_at(record.cells, "response.status_code") not in (ABSENT, 200)
    cut, replies = finish == "length" or is_cut(record.cells), replies_in(cell)

    def response(reply: Any) -> Response | None:
        if failed or (is_blank(reply) and not isinstance(reply, str) and calls is None):
            return None
        made = (calls if len(replies) == 1 else None) or _calls_of(reply) if with_calls else ()
        return Response(reply_text(reply), cut=cut, tool_calls=made)

    return tuple(map(response, replies))


def _own_calls(record: Record) -> tuple[ToolCall, ...] | None:
    """The response's calls, if the record holds them apart from its text."""
    if "response" not in record.used and record.last_calls:
        return read_calls(record.last_calls)
    cell = record.cell("tool_calls")
    record.cell("answer")
    if record.used.get("tool_calls") == record.used.get("answer"):  # they are the right calls
        return None
    is_list = cell in ([], "[]") or any(isinstance(item, Mapping) for item in as_list(cell))
    return read_calls(cell) if is_list else None


def _calls_of(reply: Any) -> tuple[ToolCall, ...]:
    turns = reply if isinstance(reply, list | tuple) else [reply]
    return calls_in(turns) if are_turns(turns) else ()


def likelihood_label(record: Record) -> str:
    """The letter of a right choice. Raises UsageError if likelihood cannot score the record."""
    if not record.choices.texts:
        raise UsageError(
            "scoring by likelihood needs choices; name them with --column choices=NAME"
        )
    label = record.label()
    letter = label[0] if isinstance(label, tuple) else label
    if letter is None or len(letter) != 1:
        raise UsageError(f"scoring by likelihood needs one right choice, and the answer is {label}")
    return letter


def _edited_images(record: Record) -> tuple[Response | None, ...]:
    sources = as_list(record.cell("edited")) or [None]
    return tuple(
        None if is_blank(source) else Response(image=read_image(source, record.folder))
        for source in (sources if "edited" in record.used else ())
    )


def _choose_label_column(record: Record) -> None:
    """In a file of responses, `answer` may be the model's answer, with the label elsewhere."""
    other = next((name for name in _LABEL_COLUMNS if not record.lacks(name)), None)
    if other is None or record.lacks("answer") or "answer" in record.named:
        return
    if not record.lacks("token_ids") and not record.lacks("finish_reason"):  # our results.jsonl
        record.named = record.named | {"answer": other}
    elif cell_at(record.cells, "answer") != cell_at(record.cells, other):
        raise UsageError(
            f"both 'answer' and {other!r} could be the label. Choose with --column answer=NAME"
        )


def replies_in(cell: Any) -> list[Any]:
    """A cell's replies. A list holds several, unless it is the turns of one conversation."""
    return list(cell) if isinstance(cell, list | tuple) and not are_turns(cell) else [cell]


def reply_text(reply: Any) -> str:
    match reply:
        case ({"role": _} as turn) | [*_, {"role": _} as turn]:
            return turn_text(read_turns([turn])[0])
    return as_text(reply)
