import enum
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from abreast import UsageError
from abreast.tools import Toolkit
from abreast.tools.signatures import Signature


class Unit(enum.Enum):
    C = "celsius"
    F = "fahrenheit"


@dataclass
class Place:
    city: str
    floor: int = 0


def forecast(city: str, days: int, mode: Literal["a", "b"] = "a", at: list[float] | None = None):
    """Look up the weather.

    Args:
        city: The city's
            name.
        days: How many.
        mode: The model.
        at: The hours.
    """


def test_the_schema_is_the_one_that_transformers_gives_a_trainer():
    from transformers.utils import get_json_schema

    assert Signature("forecast", forecast).schema == get_json_schema(forecast)


def test_enums_and_dataclasses_are_written_out_and_arrive_as_themselves():
    def tool(unit: Unit, place: "Place", loose, count=3) -> "NotImported":  # noqa: F821
        """Measure.

        :param unit: Which scale.
        """

    signature = Signature("tool", tool)
    properties = signature.schema["function"]["parameters"]["properties"]
    assert properties["unit"] == {
        "type": "string", "enum": ["celsius", "fahrenheit"], "description": "Which scale.",
    }  # fmt: skip
    assert properties["place"]["properties"]["city"] == {"type": "string"}
    assert (properties["loose"], properties["count"]) == ({}, {"type": "integer"})
    given = {"unit": "celsius", "place": {"city": "Oslo", "floor": "2"}, "loose": [1]}
    arguments = signature.arguments(given)
    assert arguments == {"unit": Unit.C, "place": Place("Oslo", 2), "loose": [1]}
    assert arguments["loose"] is not given["loose"]  # a tool may change it


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"city": "a"}, "needs the argument 'days'"),
        ({"city": "a", "days": 1, "zone": 1}, "no parameter 'zone'; it has city, days"),
        ({"city": "a", "days": "many"}, "'days' is wrong: Expected `int`"),
        ({"city": "a", "days": 1, "mode": "c"}, "'mode' is wrong"),
    ],
)
def test_wrong_arguments_are_named(given, cause):
    with pytest.raises(ValueError, match=cause):
        Signature("forecast", forecast).arguments(given)


def test_a_partial_hides_what_it_binds_and_a_decorator_hides_nothing():
    toolkit = Toolkit([partial(forecast, days=2)], None, 1)
    assert [*toolkit.schemas[0]["function"]["parameters"]["properties"]] == ["city", "mode", "at"]
    assert Toolkit([lru_cache(forecast)], None, 1).schemas == Toolkit([forecast], None, 1).schemas


def test_pydantic_models_and_annotated_descriptions():
    class Trip(pydantic.BaseModel):
        unit: Unit
        stops: int | None = None

    count = Annotated[int, pydantic.Field(description="How many.")]

    def book(trips: list[Trip], seats: count, name: Annotated[str, "Whose."] = None): ...  # noqa: RUF013

    signature = Signature("book", book)
    trips, seats, name = signature.schema["function"]["parameters"]["properties"].values()
    assert trips["items"]["properties"]["unit"]["enum"] == ["celsius", "fahrenheit"]
    assert (seats["description"], name["description"]) == ("How many.", "Whose.")
    given = signature.arguments({"trips": [{"unit": "celsius"}], "seats": 1})
    assert given["trips"] == [Trip(unit=Unit.C)]
    with pytest.raises(ValueError, match="'trips' is wrong"):
        signature.arguments({"trips": [{}], "seats": 1})


def yields():
    yield 1


def field_as_default(a: int = pydantic.Field(3)): ...
def by_position(a, /): ...
def takes_a_path(a: Path): ...
def unknown_type(a: "Missing"): ...  # noqa: F821


class NeedsArguments:
    def __init__(self, size): ...


class PublicHook:
    def next_turn(self, reply): ...


class WrongHook:
    def _next_turn(self, answer): ...


@pytest.mark.parametrize(
    ("tools", "environment", "cause"),
    [
        ([by_position], None, "takes a only by position"),
        ([yields], None, "must return its result"),
        ([field_as_default], None, "would get a pydantic Field as its a"),
        ([takes_a_path], None, "no JSON schema"),
        ([unknown_type], None, "which is no type"),
        ([lambda a: a], None, "needs a name"),
        ([{"name": "f"}], None, "must be a function"),
        ([forecast, forecast], None, "two tools have the name 'forecast'"),
        (["absent.py"], None, "cannot load the tools absent.py"),
        (["os.path:absent"], None, "has no 'absent'"),
        (["this_is_no_module"], None, "ModuleNotFoundError"),
        ([], "os.path", "file.py:Class"),
        ([], PublicHook(), "must be a class"),
        ([], NeedsArguments, "missing a required argument: 'size'"),
        ([], PublicHook, "name it _next_turn"),
        ([], WrongHook, "from: reply, transcript"),
    ],
)
def test_what_cannot_be_offered_is_refused(tools, environment, cause):
    with pytest.raises(UsageError, match=cause):
        Toolkit(tools, environment, 1)


def test_a_file_offers_its_own_public_functions_or_those_that_it_lists(tmp_path):
    file = tmp_path / "some_tools.py"
    source = (
        "from os.path import join\nclass C: ...\ndef b(): ...\nasync def a(): ...\ndef _c(): ..."
    )
    file.write_text(source)
    assert [*Toolkit([file], None, 1).signatures] == ["b", "a"]
    assert [*Toolkit([f"{file}:_c"], None, 1).signatures] == ["_c"]
    file.write_text(source + "\n__all__ = ['a', 'join']")
    assert [*Toolkit([file], None, 1).signatures] == ["join", "a"]
    file.write_text("x = 1")
    with pytest.raises(UsageError, match="no public function"):
        Toolkit([file], None, 1)


FRAMEWORK = '''
class Tool:
    """Has the attributes of LangChain's StructuredTool."""
    def __init__(self, func, name=None, description=None):
        self.func, self.name = func, name or func.__name__
        self.description = description or func.__doc__
    def invoke(self, arguments): ...
'''


def test_decorated_functions_are_offered_or_refused_and_never_skipped(tmp_path):
    file = tmp_path / "decorated_tools.py"
    source = FRAMEWORK + (
        "from functools import partial\n"
        "@Tool\ndef add(a: int):\n    'Add.'\n    return a + 1\n"
        "def _find(text: str, count: int): ...\n"
        "search = Tool(_find, 'web_search', 'Search the web.')\n"
        "first = partial(_find, count=1)\n"
    )
    file.write_text(source)
    toolkit = Toolkit([file], None, 1)
    described = {one["function"]["name"]: one["function"]["description"] for one in toolkit.schemas}
    assert described == {"add": "Add.", "web_search": "Search the web.", "first": ""}
    assert toolkit.functions["add"](a=1) == 2
    assert [*Toolkit([f"{file}:search"], None, 1).signatures] == ["web_search"]
    for more, cause in {
        "remote = Tool(None, 'remote', 'Ask.')": "remote is a Tool, which holds no plain function",
        "@(lambda function: 3)\ndef lost(): ...": "must be a function, not 3",
    }.items():
        file.write_text(source + more)
        with pytest.raises(UsageError, match=cause):
            Toolkit([file], None, 1)
