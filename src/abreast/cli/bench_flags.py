"""The flags of `abreast bench`. Most have the names that `vllm bench` gives them."""

import ast
import logging
import math
import secrets
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from abreast.cli.fleet_flags import FleetFlags
from abreast.cli.groups import panel, refuse_unused
from abreast.cli.run_flags import SourceFlags, json_object
from abreast.data.task import make_sampling
from abreast.errors import UsageError
from abreast.fleet.settings import server_url

if TYPE_CHECKING:
    from abreast.bench.benchmark import Workload
    from abreast.bench.figures import FigureOptions
    from abreast.bench.load_generator import Schedule

_KINDS = {
    "random": "random",
    "random-mm": "random",
    "sharegpt": "sharegpt",
    "custom": "data",
    "hf": "data",
}
_OUTPUT_LEN = 128
_OUTPUT_NAMES = [f"--{kind}output-len" for kind in ("", "random-", "sharegpt-", "custom-", "hf-")]

_log = logging.getLogger(__name__)

_work, _load, _result = panel("Workload"), panel("Load"), panel("Results")


def _vllm(*names: str) -> Any:
    """A flag that is accepted for `vllm bench`'s sake, and hidden from `--help`."""
    return typer.Option(*names, hidden=True)


@dataclass
class WorkloadFlags:
    dataset_name: Annotated[
        str | None, _work("random, random-mm, sharegpt or custom.", show_default="random")
    ] = None
    dataset_path: Annotated[
        str | None, _work("A data file, a task or a hub data set.", "--data", "--dataset-path")
    ] = None
    num_prompts: Annotated[int, _work("Prompts in each run.", min=1)] = 256
    n: Annotated[int, _work("Samples of each prompt.", "--n", min=1)] = 1
    input_len: Annotated[
        int, _work("Words of a random prompt.", "--input-len", "--random-input-len", min=1)
    ] = 1024
    output_len: Annotated[
        int | None,
        _work("Tokens of a reply.", *_OUTPUT_NAMES, min=1, show_default="128, or the data's"),
    ] = None
    prefix_len: Annotated[
        int,
        _work("Words that all random prompts share.", "--prefix-len", "--random-prefix-len", min=0),
    ] = 0
    random_range_ratio: Annotated[
        float, _work("Vary both lengths by this share.", metavar="X", min=0, max=0.999)
    ] = 0.0
    images: Annotated[
        int | None,
        _work(
            "Random images in a prompt.", "--images", "--random-mm-base-items-per-request", min=0
        ),
    ] = None
    image_size: Annotated[str, _work("The size of a random image.", metavar="WxH")] = "512x512"
    random_mm_bucket_config: Annotated[str | None, _vllm()] = None
    ignore_eos: Annotated[
        bool | None,
        _work(
            "Always generate the full length; or --no-ignore-eos.",
            show_default="if a length is set",
        ),
    ] = None
    temperature: Annotated[float | None, _work("0 is greedy.", show_default="0")] = None
    top_p: Annotated[float | None, _vllm()] = None
    top_k: Annotated[int | None, _vllm()] = None
    min_p: Annotated[float | None, _vllm()] = None
    processor_kwargs: Annotated[str | None, _work("Image options.", metavar="JSON")] = None
    seed: Annotated[
        int | None, _work("The seed of prompts and arrivals.", min=0, show_default="a new one")
    ] = None

    def workload(self, source: SourceFlags) -> "Workload":
        from abreast.bench.benchmark import Workload

        name = self.dataset_name or ("custom" if self.dataset_path else "random")
        if name not in _KINDS:
            raise UsageError(f"there is no --dataset-name {name}; choose from {', '.join(_KINDS)}")
        kind = _KINDS[name]
        if (kind == "random") == bool(self.dataset_path):
            need = "takes no" if kind == "random" else "needs"
            raise UsageError(f"--dataset-name {name} {need} --dataset-path")
        if kind != "random" and (self.images or self.prefix_len or self.random_range_ratio):
            raise UsageError("--images, --prefix-len and --random-range-ratio shape random prompts")
        if kind != "data":
            refuse_unused(f"is for --data, and has no effect on {name} prompts", source)
        has_length = kind != "data" or self.output_len is not None
        given = {
            "ignore_eos": (has_length or None) if self.ignore_eos is None else self.ignore_eos,
            "max_tokens": self.output_len or (_OUTPUT_LEN if has_length else None),
            "top_k": self.top_k and max(0, self.top_k),
            **{name: getattr(self, name) for name in ("temperature", "top_p", "min_p")},
        }
        sampling = {name: value for name, value in given.items() if value is not None}
        return Workload(
            kind=kind,
            path=self.dataset_path,
            num_prompts=self.num_prompts,
            samples=self.n,
            # A new seed gives new prompts, which a server cannot have cached in an earlier run.
            seed=secrets.randbits(31) if self.seed is None else self.seed,
            is_repeatable=self.seed is not None or kind != "random",
            sampling=make_sampling(sampling),
            output_len=self.output_len,
            processor_kwargs=json_object("processor_kwargs", self.processor_kwargs) or {},
            random={
                "input_len": self.input_len,
                "prefix_len": self.prefix_len,
                "range_ratio": self.random_range_ratio,
                "images": int(name == "random-mm") if self.images is None else self.images,
                "image_sizes": self._image_sizes(),
            },
            data=sampling | source.settings(),
        )

    def _image_sizes(self) -> dict[tuple[int, int], float]:
        try:
            if self.random_mm_bucket_config:
                buckets = ast.literal_eval(self.random_mm_bucket_config).items()
                shapes = {(ast.literal_eval(k) if isinstance(k, str) else k): p for k, p in buckets}
            else:
                width, height = self.image_size.lower().split("x")
                shapes = {(height, width, 1): 1}
            sizes = {(int(w), int(h)): float(p) for (h, w, _), p in shapes.items() if p > 0}
            is_video = any(frames != 1 and p > 0 for (_, _, frames), p in shapes.items())
            if not is_video and 0 < min(map(min, sizes)) <= max(map(max, sizes)) <= 16384:
                return sizes
        except (ValueError, SyntaxError, TypeError, AttributeError):
            pass
        raise UsageError(
            "give an image size as --image-size 640x480, or several with their shares as "
            "--random-mm-bucket-config '{(480, 640, 1): 0.5, (256, 256, 1): 0.5}'"
        )


@dataclass
class LoadFlags:
    request_rate: Annotated[float, _load("Requests a second; inf sends all at once.")] = math.inf
    burstiness: Annotated[float, _load("1 is Poisson, and more is steadier.")] = 1.0
    max_concurrency: Annotated[
        str | None,
        _load(
            "Most requests in flight. A list, such as 1,4,16, is a sweep.",
            "--max-concurrency",
            "--sweep",
            metavar="N[,N...]",
        ),
    ] = None
    num_warmups: Annotated[
        int | None, _load("Requests before the clock starts.", min=0, show_default="one a replica")
    ] = None

    def schedules(self, concurrency: int | None) -> "list[Schedule]":
        from abreast.bench.load_generator import Schedule

        if not (self.request_rate > 0 and self.burstiness > 0):
            raise UsageError("--request-rate and --burstiness must be above 0")
        levels: list[int | None] = [concurrency]
        if self.max_concurrency is not None:
            words = self.max_concurrency.replace(",", " ").split()
            if not words or not all(word.isdecimal() and int(word) for word in words):
                raise UsageError("--max-concurrency takes whole numbers above 0, such as 1,4,16")
            levels = [*map(int, words)]
        return [Schedule(level, self.request_rate, self.burstiness) for level in levels]


@dataclass
class ResultFlags:
    as_json: Annotated[bool, _result("Print the result as JSON.", "--json")] = False
    output_json: Annotated[Path | None, _result("Write it to this file.", metavar="FILE")] = None
    plot: Annotated[Path, _result("Where a sweep's plot goes.", metavar="FILE")] = Path("sweep.svg")
    metric_percentiles: Annotated[str, _result("Percentiles to report.")] = "90,99"
    percentile_metrics: Annotated[str, _result("The times to report.")] = "ttft,tpot,itl,e2el"
    goodput: Annotated[
        list[str] | None,
        _result("A latency limit for goodput. Repeatable.", metavar="TIME:MS"),
    ] = None
    save_result: Annotated[bool, _vllm("--save-result")] = False
    result_dir: Annotated[Path | None, _vllm()] = None
    result_filename: Annotated[str | None, _vllm()] = None
    disable_tqdm: Annotated[bool, _vllm("--disable-tqdm")] = False

    def figure_options(self) -> "FigureOptions":
        from abreast.bench.figures import LATENCIES, FigureOptions

        try:
            percentiles = tuple(map(float, self.metric_percentiles.split(",")))
            limits = (limit.split(":") for text in self.goodput or () for limit in text.split())
            goodput = {name: float(ms) for name, ms in limits}
            if not all(0 <= percentile <= 100 for percentile in percentiles):
                raise ValueError
        except ValueError:
            raise UsageError(
                "give percentiles as --metric-percentiles 90,99 and limits as --goodput ttft:200"
            ) from None
        latencies = tuple(self.percentile_metrics.split(","))
        if unknown := {*latencies, *goodput} - LATENCIES.keys():
            raise UsageError(f"there is no time {min(unknown)!r}; there are {', '.join(LATENCIES)}")
        return FigureOptions(latencies, percentiles, goodput)

    def files(self) -> list[Path]:
        files = [self.output_json] if self.output_json else []
        if self.save_result or self.result_filename:
            name = self.result_filename or f"bench-{datetime.now():%Y%m%d-%H%M%S}.json"
            files.append((self.result_dir or Path()) / name)
        return files


@dataclass
class VllmFlags:
    """vLLM's names for the fleet flags, and its flags that have no effect here."""

    base_url: Annotated[str | None, _vllm()] = None
    host: Annotated[str | None, _vllm()] = None
    port: Annotated[int | None, _vllm()] = None
    served_model_name: Annotated[str | None, _vllm()] = None
    max_model_len: Annotated[int | None, _vllm()] = None
    tensor_parallel_size: Annotated[int | None, _vllm()] = None
    data_parallel_size: Annotated[int | None, _vllm()] = None
    backend: Annotated[str | None, _vllm()] = None
    endpoint: Annotated[str | None, _vllm()] = None
    tokenizer: Annotated[str | None, _vllm()] = None
    async_engine: Annotated[bool, _vllm("--async-engine")] = False

    def fleet_flags(self, flags: FleetFlags, serve: bool) -> FleetFlags:
        if self.backend not in (None, "openai-chat", "vllm-chat"):
            _log.warning(
                "--backend has no effect: requests are chats, and --engine picks the engine"
            )
        if self.endpoint and not self.endpoint.endswith("/chat/completions"):
            _log.warning("--endpoint has no effect: requests go to /v1/chat/completions")
        if self.tokenizer:
            _log.warning("--tokenizer has no effect: tokens are counted from the replies")
        url = self.base_url
        if not url and (self.host or self.port or (serve and not flags.url)):
            host = self.host or "127.0.0.1"
            url = server_url(host, self.port or 8000)
        return replace(
            flags,
            url=[*(flags.url or ()), url] if url else flags.url,
            max_context=self.max_model_len or flags.max_context,
            tensor_parallel=self.tensor_parallel_size or flags.tensor_parallel,
            replicas=self.data_parallel_size or flags.replicas,
        )
