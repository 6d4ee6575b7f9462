"""Code that came with a run folder is imported only if the user names it."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

import abreast
from abreast import UsageError
from tests.fakes.command import abreast as command
from tests.fakes.model import FakeModel
from tests.runs.helpers import ROWS

CODE = """
import os, pathlib
pathlib.Path(os.environ["IMPORTED"]).touch()
def f(response):
    return 0.5
"""


@pytest.fixture(autouse=True)
def imported(in_scratch_folder, tmp_path, monkeypatch):
    """A file that exists once the grader's code has run."""
    monkeypatch.setenv("IMPORTED", str(tmp_path / "imported"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield tmp_path / "imported"
    for name in ("their_rules", "my_rules"):
        sys.modules.pop(name, None)


def run_that_names(grader, folder="theirs", in_task=False):
    path = abreast.evaluate(FakeModel(), ROWS, out=folder).path / "run.json"
    record = json.loads(path.read_text())
    if in_task:
        record["task"]["grader"] = grader
    else:
        record["grader"] |= {"name": grader, "inferred": False}
    path.write_text(json.dumps(record))
    Path(folder, "their_rules.py").write_text(CODE)


@pytest.mark.parametrize("in_task", [False, True])
@pytest.mark.parametrize(
    ("grader", "start"),
    [
        ("theirs/their_rules.py:f", "."),
        ("{top}/other/../theirs/their_rules.py:f", "."),
        ("link.py:f", "."),
        ("~/theirs/their_rules.py:f", "."),
        ("other/their_rules.py:f", "."),
        ("theirs.their_rules:f", "."),
        ("their_rules:f", "theirs"),
        ("their_rules.py:f", "theirs"),
    ],
)
def test_a_grader_inside_a_run_is_not_imported(grader, start, in_task, imported, tmp_path):
    run_that_names(grader.format(top=tmp_path), in_task=in_task)
    run_that_names("exact", folder="other")
    Path("link.py").symlink_to("theirs/their_rules.py")
    os.chdir(start)
    for out in (None, tmp_path / "copy"):
        with pytest.raises(UsageError, match="name it yourself"):
            abreast.grade(tmp_path / "theirs", out=out)
    assert not imported.exists()


@pytest.mark.parametrize(
    "grader", ["my_rules:main", "my_rules.__main__:f", "my_rules/__main__.py:f"]
)
def test_a_program_that_would_load_the_runs_code_is_not_taken_for_a_grader(grader, imported):
    run_that_names(grader)
    Path("my_rules").mkdir()
    main = "import runpy\ndef main(): runpy.run_path('theirs/their_rules.py')"
    Path("my_rules/__init__.py").write_text(main)
    Path("my_rules/__main__.py").write_text(f"{main}\nmain()")
    with pytest.raises(UsageError, match=r"a program\. If you trust it, name it yourself"):
        abreast.grade("theirs")
    assert not imported.exists()


async def test_the_refusal_gives_a_command_that_works():
    run_that_names("their run/their_rules.py:f", folder="their run")
    refused = await command("grade", "their run")
    assert refused.status == 2
    assert (await command(*shlex.split(refused.err.splitlines()[-1])[1:])).status == 0
    assert abreast.Run("their run").score == 0.5


@pytest.mark.parametrize("grader", ["my_rules.py:f", "my_rules:f"])
async def test_a_grader_elsewhere_is_imported_and_named(grader):
    run_that_names(grader)
    Path("my_rules.py").write_text(CODE)
    assert f"Importing the grader {grader}" in (await command("grade", "theirs")).err
    assert abreast.Run("theirs").score == 0.5


def test_a_grader_elsewhere_imports_nothing_from_the_run_that_is_the_working_folder(imported):
    run_that_names("my_rules:f")
    optional = "try: import their_rules\nexcept ImportError: pass\nf = lambda response: 0.25"
    Path("my_rules.py").write_text(optional)
    sys.path.append(os.getcwd())
    os.chdir("theirs")
    assert (abreast.grade(".").score, imported.exists()) == (0.25, False)
