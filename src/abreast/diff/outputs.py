"""Writes a comparison's folder: diff.json, the page, and the smallest request for each finding."""

import re
from pathlib import Path
from typing import Any

import jinja2

from abreast.diff import wording
from abreast.diff.compare import Comparison
from abreast.diff.live import with_budget
from abreast.diff.result import Finding
from abreast.diff.sides import SamplePair, Side, SideSample, common_prefix_length
from abreast.fleet.engines import DIALECTS, Dialect
from abreast.runs.folder.files import atomic_write, write_json
from abreast.runs.results import display
from abreast.wire.content import join_images

RECORD, PAGE = "diff.json", "diff.html"
_BEFORE, _AFTER, _PROMPT = 200, 300, 600  # characters shown around a divergence

_pages = jinja2.Environment(
    loader=jinja2.FileSystemLoader(
        [Path(__file__).parent, Path(display.__file__).with_name("page")]
    ),
    autoescape=True,
)


def write_outputs(comparison: Comparison, folder: Path) -> None:
    diff = comparison.diff
    for number, finding in enumerate(diff.findings, 1):
        side = comparison.a if finding.side == "A" else comparison.b
        if body := _smallest_request(finding, side):
            write_json(path := folder / f"request-{number}.json", body)
            finding.request = str(path)
    diff.page = str(folder / PAGE)
    pairs = zip(comparison.a.samples, comparison.b.samples, strict=True)
    diverged = [(a, b) for a, b in pairs if (a.text, a.failed) != (b.text, b.failed)]
    diverged.sort(key=lambda pair: pair[0].result.score == pair[1].result.score)
    images = dict.fromkeys(name for a, _ in diverged for name in a.row.image_files)
    page = _pages.get_template("page.html").generate(
        diff=diff,
        wording=wording,
        rows=[_row_view(comparison, a, b) for a, b in diverged],
        images=dict(display.thumbnails(comparison.a.run, images)),
    )
    with atomic_write(folder / PAGE) as file:
        file.writelines(piece.encode(errors="replace") for piece in page)
    write_json(folder / RECORD, diff)


def _smallest_request(finding: Finding, side: Side) -> dict[str, Any] | None:
    """The shortest request that shows a finding, as a body for the side's OpenAI route."""
    sample = next((a for a in side.samples if str(a.row.id) == str(finding.row)), None)
    if sample is None or finding.row is None:
        return None
    request = sample.request()
    request = with_budget(request, finding.tokens or request.sampling.max_tokens)
    record = side.run.record
    engine = record.starts[-1].info.engine if record.starts else None
    body = {"model": record.model} | DIALECTS.get(str(engine), Dialect()).fields(request)
    if request.messages is None:
        return body | {"prompt": request.prompt}
    return body | {"messages": join_images(request.messages, list(request.images))}


def _row_view(comparison: Comparison, a: SideSample, b: SideSample) -> dict[str, Any]:
    """What the page shows of two replies that differ."""
    shared = a.text[: common_prefix_length(a.text, b.text)]
    at = len(shared)
    if word := re.search(r"\b\w{1,20}\Z", shared[-21:]):  # it reads better from the word's start
        at -= len(word[0])
    prompt = a.row.prompt
    return {
        "id": a.row.id,
        "sample": a.result.sample,
        "prompt": prompt if len(prompt) <= _PROMPT else "… " + prompt[-_PROMPT:],
        "images": a.row.image_files,
        "label": " or ".join(a.row.labels),
        "shared": "… " * (at > _BEFORE) + a.text[max(0, at - _BEFORE) : at],
        "sides": [_reply_view(comparison, (a, b), at), _reply_view(comparison, (b, a), at)],
    }


def _reply_view(comparison: Comparison, pair: SamplePair, at: int) -> dict[str, Any]:
    """A reply's text from character `at`, and the margin of its first token that differs."""
    sample, other = pair
    rest = sample.text[at:]
    shown = {"result": sample.result, "rest": rest[:_AFTER] + " …" * (len(rest) > _AFTER)}
    refereed = comparison.refereed
    if not refereed or not {sample, other} <= refereed.replies.keys():
        return shown
    mine, theirs = refereed.replies[sample], refereed.replies[other]
    for position, (token, other_token) in enumerate(zip(mine.tokens, theirs.tokens, strict=False)):
        if token != other_token:
            return shown | {
                "token": repr(refereed.referee.vocabulary.name(token)),
                "margin": float(mine.margins[position]),
                "wide": position in mine.wide,
            }
    return shown
