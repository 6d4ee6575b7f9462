import importlib.metadata
import re
import shlex
import subprocess
import sys

import pytest
import typer

from abreast.cli import COMMANDS, build_app
from tests.fakes.command import abreast


def test_python_runs_the_package_as_the_command():
    printed = subprocess.check_output([sys.executable, "-m", "abreast", "--version"], text=True)
    assert printed == f"abreast {importlib.metadata.version('abreast')}\n"


@pytest.mark.parametrize("name", COMMANDS)
async def test_help_shows_whole_flags_and_no_python_types(name, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 80)
    ended = await abreast(name, "--help")
    flags = [line for line in ended.out.splitlines() if re.match(r"\W+--", line)]
    assert ended.status == 0 and flags
    assert [line for line in flags if re.search(r"…|<(bool|int|float|str|list|%)", line)] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_an_example_that_it_understands(name):
    command = typer.main.get_command(build_app()).commands[name]
    examples = re.findall(rf"^Example: abreast {name}(.*)", command.help, re.MULTILINE)
    assert examples
    for arguments in examples:
        command.make_context(name, shlex.split(arguments))
