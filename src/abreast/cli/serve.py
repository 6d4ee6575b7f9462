"""`abreast serve`."""

import asyncio
import gc
import logging
import signal
from typing import TYPE_CHECKING, Annotated

import typer

from abreast import blocking
from abreast.cli.fleet_flags import FleetFlags
from abreast.cli.groups import panel
from abreast.cli.judge_flags import JudgeFlags
from abreast.cli.model_args import MODEL_HELP
from abreast.cli.reward_flags import EDIT_BODY_MB, RewardFlags
from abreast.errors import AbreastError, UsageError
from abreast.plurals import counted
from abreast.server.settings import ServerSettings

if TYPE_CHECKING:
    from abreast.server.service import Service

log = logging.getLogger(__name__)

_DEFAULT = ServerSettings()
_flag = panel("Server")


def serve(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP)] = None,
    *,
    host: Annotated[str, _flag("The address to listen on.")] = _DEFAULT.host,
    port: Annotated[int, _flag("0 takes a free port.", min=0, max=65535)] = _DEFAULT.port,
    api_key: Annotated[
        str | None, _flag("The key that clients must send.", envvar="ABREAST_API_KEY")
    ] = None,
    no_auth: Annotated[bool, _flag("Serve beyond loopback without a key.", "--no-auth")] = False,
    allow_image_host: Annotated[
        list[str] | None, _flag("Fetch image URLs from this host. Repeatable.", metavar="HOST")
    ] = None,
    max_body_mb: Annotated[
        int | None,
        _flag(
            "The largest request body.",
            min=1,
            show_default=f"{_DEFAULT.max_body_mb}; {EDIT_BODY_MB} for --reward edit",
        ),
    ] = None,
    max_queue: Annotated[int, _flag("Most samples in the server.", min=1)] = _DEFAULT.max_queue,
    drain_timeout: Annotated[
        float, _flag("Seconds to finish requests after SIGTERM.", min=0)
    ] = _DEFAULT.drain_timeout,
    reasoning_parser: Annotated[
        str | None, _flag("Move reasoning from `content` to `reasoning`.", metavar="auto")
    ] = None,
    allow_weight_updates: Annotated[
        bool, _flag("Let clients load new weights from disk.", "--allow-weight-updates")
    ] = False,
    rewards: RewardFlags,
    judging: JudgeFlags,
    fleet_flags: FleetFlags,
) -> None:
    """Serve a fleet behind one OpenAI-compatible address, or rewards to a trainer, or both.

    Example: abreast serve Qwen/Qwen3-8B --replicas 8 --port 8000

    Example: abreast serve --reward math
    """
    rewards.check_access(host, api_key, no_auth)
    default_body_mb = EDIT_BODY_MB if rewards.serves_edits else _DEFAULT.max_body_mb
    settings = ServerSettings(
        host=host,
        port=port,
        api_key=api_key,
        no_auth=no_auth,
        image_hosts=tuple(name.lower() for name in allow_image_host or ()),
        max_body_mb=max_body_mb or default_body_mb,
        max_queue=max_queue,
        drain_timeout=drain_timeout,
        reasoning_parser=reasoning_parser,
        allow_weight_updates=allow_weight_updates,
    )
    service = rewards.service(model, settings, fleet_flags, judging)
    if allow_weight_updates and not service.fleet:
        raise UsageError("--allow-weight-updates needs a MODEL, or a server with --url")
    if allow_weight_updates and service.fleet and service.fleet.settings.trust_remote_code:
        raise UsageError(
            "with --trust-remote-code, --allow-weight-updates would let a client run any code "
            "that its checkpoint names: leave one of them out"
        )
    stop = asyncio.Event()

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # a second one acts as Ctrl-C
        blocking.loop().call_soon_threadsafe(stop.set)

    signal.signal(signal.SIGTERM, terminate)
    blocking.run(_serve(service, stop))


async def _serve(service: "Service", stop: asyncio.Event) -> None:
    from abreast.server.app import drain, listening

    async with listening(service) as url:
        log.info("listening on %s; /health answers 503 until the model is ready", url)
        loading = asyncio.create_task(_load(service, url, stop))
        try:
            await stop.wait()
            if loading.done():
                loading.result()
            if not await drain(service):
                samples = counted(service.samples, "sample was", "samples were")
                raise AbreastError(f"{samples} dropped at --drain-timeout")
        finally:
            blocking.abandon(loading)
            await service.aclose()


async def _load(service: "Service", url: str, stop: asyncio.Event) -> None:
    try:
        info = await service.load()
    except Exception:
        stop.set()
        raise
    # Requests make many short-lived objects and few cycles, so collect garbage less often.
    gc.freeze()
    gc.set_threshold(20_000)
    for note in info.notes:
        log.warning("%s", note)
    log.info("serving %s", service.banner(url))
