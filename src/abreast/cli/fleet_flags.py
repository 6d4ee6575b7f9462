"""The fleet flags. A command takes them all with one parameter, `fleet_flags: FleetFlags`."""

import json
from dataclasses import asdict, dataclass, fields, replace
from typing import Annotated, Any, Self, get_args, get_type_hints

import msgspec

from abreast.cli.groups import panel
from abreast.errors import UsageError
from abreast.fleet import Fleet
from abreast.fleet.settings import EngineName, ray_address

ENGINES = get_args(EngineName)

_flag = panel("Fleet")

RayFlag = Annotated[
    str | None, _flag("Place the replicas on a running Ray cluster.", metavar="[ADDRESS]")
]


@dataclass
class FleetFlags:
    engine: Annotated[str, _flag("builtin, vllm, sglang or llamacpp.")] = "builtin"
    replicas: Annotated[
        int | None, _flag("Copies of the model.", show_default="one per GPU, else 1")
    ] = None
    tensor_parallel: Annotated[int, _flag("GPUs for each replica (not builtin).")] = 1
    dtype: Annotated[str, _flag("auto, bfloat16, float16 or float32.")] = "auto"
    max_context: Annotated[
        int | None, _flag("Most tokens of prompt and reply.", show_default="the model's")
    ] = None
    lora: Annotated[str | None, _flag("A LoRA adapter to apply.")] = None
    trust_remote_code: Annotated[
        bool, _flag("Run code that comes with the model.", "--trust-remote-code")
    ] = False
    deterministic: Annotated[
        bool, _flag("Turn on vLLM's or SGLang's batch-invariant mode.", "--deterministic")
    ] = False
    engine_arg: Annotated[
        list[str] | None, _flag("An engine's own option. Repeatable.", metavar="NAME=VALUE")
    ] = None
    engine_command: Annotated[
        str | None, _flag("The engine's executable, if it is in another environment.")
    ] = None
    url: Annotated[
        list[str] | None,
        _flag(
            "Use a running server and launch nothing. Repeatable.",
            "--url",
            "--worker-urls",
            metavar="URL",
        ),
    ] = None
    url_key: Annotated[
        str | None, _flag("The API key of those servers.", envvar="ABREAST_URL_KEY")
    ] = None
    ray: RayFlag = None
    ray_node: Annotated[
        list[str] | None, _flag("Use only these Ray nodes. Repeatable.", metavar="HOST")
    ] = None
    concurrency: Annotated[
        int | None, _flag("Most requests in flight.", show_default="the replicas' slots")
    ] = None
    start_timeout: Annotated[
        float | None, _flag("Seconds for a replica to become ready.", show_default="1800")
    ] = None
    stall_timeout: Annotated[
        float, _flag("Seconds without progress before a replica is restarted.")
    ] = 120.0
    log_dir: Annotated[
        str | None, _flag("Where replicas' logs go.", show_default="a temporary folder")
    ] = None

    def __post_init__(self) -> None:
        self.ray = ray_address(self.ray)

    def fleet(self, model: str | None) -> Fleet:
        """The Fleet that these flags describe. It is not started yet."""
        flags = asdict(self)
        engine_args = dict(map(_engine_arg, flags.pop("engine_arg") or ()))
        return Fleet(model, engine_args=engine_args, ray_nodes=flags.pop("ray_node"), **flags)

    def with_setting(self, text: str) -> Self:
        """These flags with `NAME=VALUE`, which is one of them or else the engine's own option."""
        name, equals, value = text.partition("=")
        name = name.lstrip("-").replace("-", "_")
        if name not in {field.name for field in fields(self)} - {"engine", "engine_arg", "url"}:
            return replace(self, engine_arg=[*(self.engine_arg or ()), text])
        given = [value] if name == "ray_node" else value if equals else "true"
        try:
            typed = msgspec.convert(given, get_type_hints(FleetFlags)[name], strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(f"{name} cannot be {value!r}: {error}") from None
        return replace(self, **{name: typed})


def _engine_arg(text: str) -> tuple[str, Any]:
    """Read `name=value`. The value is JSON or else text, and a bare name is true."""
    name, equals, value = text.partition("=")
    if not name or " " in name:
        raise UsageError(f"--engine-arg takes name=value, not {text!r}")
    try:
        return name, json.loads(value) if equals else True
    except ValueError:
        return name, {"True": True, "False": False}.get(value, value)
