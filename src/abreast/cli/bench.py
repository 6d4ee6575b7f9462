"""`abreast bench`."""

import os
import re
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from abreast import blocking
from abreast.cli.bench_flags import LoadFlags, ResultFlags, VllmFlags, WorkloadFlags
from abreast.cli.fleet_flags import FleetFlags
from abreast.cli.model_args import MODEL_HELP
from abreast.cli.run_flags import SourceFlags
from abreast.cli.terminal import print_json, print_line, print_table
from abreast.errors import UsageError
from abreast.fleet import Fleet
from abreast.runs.results.wording import printable

if TYPE_CHECKING:
    from abreast.bench.figures import FigureOptions, Figures
    from abreast.bench.targets import Target

_MODES = ("throughput", "serve")


def bench(
    workload: WorkloadFlags,
    source: SourceFlags,
    load: LoadFlags,
    results: ResultFlags,
    vllm: VllmFlags,
    fleet_flags: FleetFlags,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[throughput|serve] MODEL",
            help=MODEL_HELP,
            show_default=False,
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Measure throughput and latency: all at once, at a request rate, or over a sweep.

    Example: abreast bench Qwen/Qwen3-8B --input-len 256 --output-len 256

    Example: abreast bench --url http://127.0.0.1:8000 --request-rate 8
    """
    from abreast.bench.benchmark import Benchmark

    mode, model, limits = _read_words(words or [], model, has_goodput=bool(results.goodput))
    results = replace(results, goodput=[*(results.goodput or ()), *limits])
    fleet_flags = vllm.fleet_flags(fleet_flags, serve=mode == "serve")
    fleet = _without_speculation(fleet_flags).fleet(vllm.served_model_name or model)
    figure_options = results.figure_options()
    schedules = load.schedules(fleet_flags.concurrency)
    files, is_sweep = results.files(), len(schedules) > 1
    for path in files + [results.plot] * is_sweep:
        _check_writable(path)
    benchmark = Benchmark(workload.workload(source), schedules, figure_options)

    async def measure() -> "list[Figures]":
        async with AsyncExitStack() as stack:
            target = await _target(stack, fleet, fleet_flags.url_key, mode == "throughput")
            return await benchmark.run(target, load.num_warmups, show=not results.disable_tqdm)

    runs = blocking.run(measure())
    whole = {"runs": runs} if is_sweep else runs[0]
    if results.as_json:
        print_json(whole)
    else:
        _print_runs(runs, figure_options)
    for path in files:
        _write(path, msgspec.json.format(msgspec.json.encode(whole)) + b"\n", results.as_json)
    if is_sweep and any(run["completed"] for run in runs):
        from abreast.bench.plot import plot

        _write(results.plot, plot(runs, max(figure_options.percentiles)).encode(), results.as_json)
    if any(run["failed"] for run in runs):
        raise typer.Exit(1)


def _without_speculation(flags: FleetFlags) -> FleetFlags:
    """Forced output repeats itself, so drafts would flatter the engine. A user's flag wins."""
    if flags.url or flags.engine != "builtin":
        return flags
    return replace(flags, engine_arg=["speculate=false", *(flags.engine_arg or ())])


def _read_words(
    words: list[str], model: str | None, has_goodput: bool
) -> tuple[str | None, str | None, list[str]]:
    """The mode, the model and any further goodput limits, from the arguments and `--model`.

    vLLM's `--goodput ttft:200 tpot:50` leaves its later values among the arguments.
    """
    mode = words[0] if words and words[0] in _MODES else None
    rest = words[1:] if mode else words
    limits = [word for word in rest if has_goodput and re.fullmatch(r"\w+:[\d.]+", word)]
    names = [name for name in (*rest, model) if name and name not in limits]
    if len(set(names)) > 1:
        raise UsageError(f"name one model, not {' and '.join(names)}")
    return mode, names[0] if names else None, limits


async def _target(stack: AsyncExitStack, fleet: Fleet, key: str | None, offline: bool) -> "Target":
    from abreast.bench.targets import FleetTarget, ServerTarget

    if not fleet.settings.url:
        await stack.enter_async_context(fleet)
        return FleetTarget(fleet, await fleet.info(), offline)
    servers = ServerTarget(fleet.settings, key)
    stack.push_async_callback(servers.aclose)
    await servers.start()
    return servers


def _print_runs(runs: "list[Figures]", figure_options: "FigureOptions") -> None:
    from abreast.bench import wording

    first = runs[0]
    print_line(printable(f"{first['model_id']} on {first['dataset']}, seed {first['seed']}"))
    if len(runs) > 1:
        print_table(wording.sweep(runs))
    else:
        print_table(wording.totals(first))
        if times := wording.latencies(first, figure_options):
            print_line("")
            print_table(times)
    remarks: dict[str, list[str]] = {}
    for run in runs:
        for remark in wording.remarks(run):
            remarks.setdefault(remark, []).append(str(run["max_concurrency"]))
    for remark, levels in remarks.items():
        where = f"At {', '.join(levels)}: " if len(levels) < len(runs) else ""
        print_line(printable(where + remark))


def _check_writable(path: Path) -> None:
    """Fail before the run if its result could not be saved."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write {path}; name another file")


def _write(path: Path, content: bytes, quietly: bool) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    if not quietly:
        print_line(printable(f"Wrote {path}"))
