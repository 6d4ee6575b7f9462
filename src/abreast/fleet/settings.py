"""A fleet's settings, and the addresses in them."""

from typing import Any, Literal, get_args
from urllib.parse import urlsplit

from msgspec import Struct

from abreast.errors import UsageError

EngineName = Literal["builtin", "vllm", "sglang", "llamacpp"]
DEFAULT_ENGINE: EngineName = "builtin"

_POSITIVE = (
    "replicas", "tensor_parallel", "max_context", "concurrency", "start_timeout", "stall_timeout",
)  # fmt: skip
_MOST_REPLICAS = 10_000
LAUNCH_ONLY: dict[str, Any] = {
    "replicas": None, "tensor_parallel": 1, "dtype": "auto", "max_context": None, "lora": None,
    "trust_remote_code": False, "deterministic": False, "engine_args": {}, "engine_command": None,
    "ray": None,
}  # fmt: skip


class FleetSettings(Struct, frozen=True, kw_only=True):
    """Fields are named after the fleet flags. No secret is kept here, so runs may record it."""

    model: str | None = None  # with `url`, the served name; by default the server's only model
    engine: EngineName = DEFAULT_ENGINE
    replicas: int | None = None  # default: one for each GPU, else 1
    tensor_parallel: int = 1
    dtype: str = "auto"
    max_context: int | None = None
    lora: str | None = None
    trust_remote_code: bool = False
    deterministic: bool = False
    engine_args: dict[str, Any] = {}
    engine_command: str | None = None
    url: tuple[str, ...] = ()
    ray: str | None = None  # a cluster's address, or "auto"
    ray_nodes: tuple[str, ...] = ()  # the only nodes to use; by default any
    concurrency: int | None = None
    start_timeout: float | None = None
    stall_timeout: float = 120.0
    log_dir: str | None = None

    def __post_init__(self) -> None:
        if self.engine not in get_args(EngineName):
            names = ", ".join(get_args(EngineName))
            raise UsageError(f"there is no engine {self.engine!r}: choose from {names}")
        for name in _POSITIVE:
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise UsageError(f"{_flag(name)} must be above 0, not {value}")
        if (self.replicas or 0) > _MOST_REPLICAS:
            raise UsageError(f"--replicas is {self.replicas}, and the limit is {_MOST_REPLICAS:,}")
        if not self.model and not self.url:
            raise UsageError("name a model to launch, or a running server with --url")
        for name, default in LAUNCH_ONLY.items():
            if self.url and getattr(self, name) != default:
                raise UsageError(
                    f"{_flag(name)} has no effect on a server that is already running: "
                    "leave it out, or leave out --url"
                )
        if self.ray_nodes and not self.ray:
            raise UsageError("--ray-node names nodes of a Ray cluster: give --ray too")
        for name, value in self.engine_options().items():
            if self.ray and value and "ray" in (value, *name.split("-")):
                raise UsageError(
                    f"--engine-arg {name} would start Ray inside a Ray actor, where it waits for "
                    "ever for the GPUs that the actor holds: leave it out"
                )

    @property
    def served_name(self) -> str | None:
        """The name that replicas serve. It stays the same when an update changes `model`."""
        return self.model

    @property
    def on_cpu(self) -> bool:
        """Whether the replicas must run on the CPU, even where there are GPUs."""
        return self.engine_options().get("device") == "cpu"

    def engine_count(self, name: str, default: int) -> int:
        count = self.engine_options().get(name, default)
        if not str(count).isdecimal() or int(count) < 1:
            raise UsageError(f"--engine-arg {name} must be a whole number above 0, not {count}")
        return int(count)

    def engine_options(self) -> dict[str, Any]:
        """`engine_args` under one spelling: `max-num-seqs` for `--max_num_seqs` and the like."""
        return {name.lstrip("-").replace("_", "-"): v for name, v in self.engine_args.items()}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-").replace("engine-args", "engine-arg")


def ray_address(given: str | bool | None) -> str | None:
    """The `ray` setting as an address. True, also as text, means this machine's own cluster."""
    if given in (True, "True", "true"):
        return "auto"
    return str(given) if given and given not in ("False", "false") else None


def server_url(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def server_root(url: str) -> str:
    """A server's address without the `/v1` or the route that users often give with it."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UsageError(f"{url!r} is not a server's address, such as http://127.0.0.1:8000")
    if "@" in parts.netloc:
        raise UsageError("a server's address may not hold a password: give a key with --url-key")
    path = parts.path.rstrip("/")
    for suffix in ("/completions", "/chat", "/v1"):
        path = path.removesuffix(suffix)
    return f"{parts.scheme}://{parts.netloc}{path}"
