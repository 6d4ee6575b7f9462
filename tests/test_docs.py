"""The manual's examples, read from its pages.

Every command is parsed. Every Python example is run, with a tiny model in place of the one that it
names, except those that need another package.
"""

import ast
import asyncio
import inspect
import re
import shlex
import shutil
import tomllib
from contextlib import AsyncExitStack
from pathlib import Path

import openai
import pytest
import typer
from PIL import Image

import abreast
from abreast import blocking
from abreast.cli import build_app
from abreast.cli.arguments import rewrite_arguments
from abreast.server.app import listening
from abreast.server.rewards.service import RewardService
from abreast.server.settings import ServerSettings
from tests.engine.tiny import save_model
from tests.fakes.agent import agent, call, contents
from tests.fakes.command import abreast as command
from tests.fakes.serving import ROOT, stage  # noqa: F401

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("C*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    """Each fenced block, by its page and its number there."""
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return {
        f"{page.stem}-{number}": text
        for page in PAGES
        for number, text in enumerate(pattern.findall(page.read_text()), 1)
    }


def commands():
    lines = "".join([*blocks("sh").values(), *blocks("console").values()]).replace("\\\n", "")
    return sorted(set(re.findall(r"^(?:\$ )?abreast (.*)", lines, re.MULTILINE)))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in readme] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in abreast.__all__ if not re.search(f"`{name}[`(]", reference)] == []


def test_the_manual_has_every_flag():
    written = set(re.findall(r"--[\w-]+", "".join(page.read_text() for page in PAGES)))
    commands = typer.main.get_command(build_app()).commands.values()
    flags = {flag.opts[0] for command in commands for flag in command.params}
    assert {flag for flag in flags - written if flag.startswith("--")} == set()


def test_the_changelog_begins_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.search("^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1] == version


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(file.read_text()) for file in ROOT.glob("src/**/*.py"))
    constants = (node for tree in trees for node in ast.walk(tree) if type(node) is ast.Constant)
    strings = "\n".join(str(node.value) for node in constants)
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert quoted and [message for message in quoted if message not in strings] == []


def test_every_command_is_understood(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("editscore_7B.yml").write_text("reward: {model_name_or_path: m}")
    known = typer.main.get_command(build_app()).commands
    assert len(commands()) > 30
    for line in commands():
        name, *words = rewrite_arguments(shlex.split(line, comments=True))
        if name != "--version":
            known[name].make_context(name, words)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = save_model("smolvlm", tmp_path_factory.mktemp("model"))
    with abreast.Fleet(folder, engine_args={"cache_tokens": 1 << 14}) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def server(fleet):
    """The address of a server with the model and the math reward."""
    grader, stack = abreast.load_grader("math"), AsyncExitStack()
    stack.push_async_callback(grader.aclose)

    async def start():
        settings = ServerSettings(port=0, allow_weight_updates=True)
        service = RewardService(fleet, settings, grader, 0.0)
        await service.load()
        return await stack.enter_async_context(listening(service))

    yield blocking.run(start())
    blocking.run(stack.aclose())


@pytest.fixture(scope="module")
def files(fleet, tmp_path_factory):
    """A folder with the files that pages name."""
    folder = tmp_path_factory.mktemp("files")
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "out").mkdir()
    (folder / "out/checkpoint-200").symlink_to(fleet.settings.model)
    Image.new("RGB", (32, 32)).save(folder / "a.png")
    edit = '{"prompt": "p", "images": ["a.png"], "edited_image": "a.png"}'
    (folder / "edits.jsonl").write_text(edit)
    rows = [{"prompt": "Name a fruit.", "answer": "plum"}]
    abreast.evaluate(fleet, rows, out=folder / "runs/RUN", max_tokens=2)
    return folder


@pytest.fixture
def url(server, files, tmp_path, monkeypatch):
    """The server's address, for a test that works in its own copy of the files."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files", symlinks=True))
    return server


NEED_PEERS = {"rl-2", "harnesses-1", "harnesses-2"}


@pytest.mark.parametrize("name", sorted(blocks("python").keys() - NEED_PEERS))
async def test_python_examples_run(url, monkeypatch, name):
    def attached(*arguments, real=abreast.Fleet, **keywords):
        real(*arguments, **keywords)  # it checks them, and starts nothing
        return real(url=url)

    monkeypatch.setattr(abreast, "Fleet", attached)
    picture = Image.new("RGB", (32, 32))
    scope = {"abreast": abreast, "openai": openai, "source": picture, "edited": picture}
    text = blocks("python")[name].replace("http://127.0.0.1:8000", url)
    code = compile(text, name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if code.co_flags & inspect.CO_COROUTINE:
        await eval(code, scope)
    else:
        await asyncio.to_thread(exec, code, scope)


def test_the_tools_and_the_environment_work(tmp_path):
    for number, name in ((1, "shop.py"), (2, "guess.py")):
        (tmp_path / name).write_text(blocks("python")[f"episodes-{number}"])
    model = agent(call("price", item="plum"), "Hm.", call("guess", number=7))
    settings = {"tools": tmp_path / "shop.py", "environment": f"{tmp_path}/guess.py:Guess"}
    (result,) = abreast.evaluate(model, [{"secret": 7}], out=tmp_path / "run", **settings).results()
    assert (result.score, contents(result, "tool")) == (1, ["Error: KeyError: 'plum'", "right"])


async def test_the_loop_of_tool_calls_works(stage):  # noqa: F811
    scope = {"abreast": abreast}
    exec(blocks("python")["tool-calls-1"], scope)
    model = agent(call("weather", city="Oslo"), "Sunny.")
    fleet = await stage.attach(await stage.serve(model))
    assert await asyncio.to_thread(scope["answer"], fleet, "Weather?") == "Sunny."
    assert model.requests[-1].messages[-1]["content"] == "It is sunny in Oslo."


async def test_the_task_file_and_the_grader_function_work(fleet, url):
    Path("task.yaml").write_text(blocks("yaml")["data-1"])
    Path("questions.csv").write_text("Frage,Antwort,topic\nWhat colour is grass?,Green,plants\n")
    Path("rules.py").write_text(blocks("python")["graders-1"])
    for flags in ([], ["--grader", "rules.py:mentions"]):
        ended = await command("eval", fleet.settings.model, "task.yaml", "--url", url, *flags)
        assert ended.status == 0 and "plants" in ended.out, ended.err
