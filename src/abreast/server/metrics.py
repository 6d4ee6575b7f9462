"""The `/metrics` route, in Prometheus's format."""

import contextlib
from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from abreast.errors import AbreastError
from abreast.server.service import Service

_TOTALS = (
    *("tokens", "steps", "preemptions", "cached_tokens", "drafted_tokens", "accepted_tokens"),
    *("retries", "moves", "restarts"),
)
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._counters: dict[str, int] = {}
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.seconds = Histogram(
            "abreast_request_seconds",
            "Time to answer a POST, by route and status; 499 is a client that left.",
            ["route", "status"],
            buckets=_SECONDS,
            registry=self.registry,
        )

    async def page(self, _: web.Request) -> web.Response:
        with contextlib.suppress(AbreastError):
            self._service.ready_info()
            self._counters = await self._service.model.counters()
        headers = {"Content-Type": CONTENT_TYPE_LATEST}
        return web.Response(body=generate_latest(self.registry), headers=headers)

    def collect(self) -> Iterator[Metric]:
        service = self._service
        yield GaugeMetricFamily("abreast_samples", "Samples waiting or running.", service.samples)
        yield CounterMetricFamily(
            "abreast_broken_streams", "Streams that ended in an error.", service.broken_streams
        )
        for name, value in self._counters.items():
            family = CounterMetricFamily if name in _TOTALS else GaugeMetricFamily
            yield family(f"abreast_{name}", f"The model's counter `{name}`.", value)
        workers = service.fleet.workers() if service.fleet else []
        for name, meaning, values in (
            ("ready", "1 if it takes work.", [worker.state == "ready" for worker in workers]),
            ("running", "Requests assigned to it.", [worker.running for worker in workers]),
            ("slots", "Requests that it has room for.", [worker.slots for worker in workers]),
        ):
            gauge = GaugeMetricFamily(f"abreast_replica_{name}", meaning, labels=["replica"])
            for index, number in enumerate(values):
                gauge.add_metric([str(index)], number)
            yield gauge
