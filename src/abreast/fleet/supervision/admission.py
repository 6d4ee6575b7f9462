"""Which model a fleet serves. Only a replica that serves the same one may take its requests."""

import logging
from collections.abc import Sequence

from msgspec.structs import replace

from abreast.capabilities import capabilities
from abreast.dates import TODAY
from abreast.errors import ReplicaError, RequestError, UsageError
from abreast.fleet.engines.dialect import is_reported
from abreast.fleet.state.weights import Weights
from abreast.model import Model, ModelInfo, Request

log = logging.getLogger(__name__)

_FUSED_DIFFERENTLY = (
    "the replicas have fused different layers of the model, so the last bits of a reply depend on "
    "the replica"
)


class ModelChanged(ReplicaError):
    """A replica would give other answers than the fleet has given so far."""


class Admission:
    """Holds the fleet's expected fingerprint and context, in `info`."""

    info: ModelInfo  # known once `settle` has run
    weights: Weights | None = None  # after an update
    weights_in_info: Weights | None = None  # during an update, the old ones
    weights_proven = True  # False until a replica has loaded them, and so given their fingerprint

    def expect(self, weights: Weights | None, proven: bool = False) -> None:
        """From now on, a replica must load these weights before it is ready."""
        self.weights, self.weights_proven = weights, proven

    def settle(self, replicas: Sequence[tuple[str, ModelInfo]], slots: int, launched: bool) -> None:
        """Describe the fleet from its replicas' URLs and infos. Raises if their models differ."""
        infos = [info for _, info in replicas]
        first = infos[0]
        if any(info.name != first.name for info in infos):
            names = ", ".join(f"{url} has {info.name}" for url, info in replicas)
            raise UsageError(f"the servers have different models: {names}")
        if len({capabilities(info.engine).native for info in infos}) > 1:
            raise UsageError("builtin servers and other engines' cannot share a fleet")
        fingerprints = {info.fingerprint for info in infos}
        listed = ", ".join(f"{url} has {info.fingerprint}" for url, info in replicas)
        if len([one for one in fingerprints if one and not is_reported(one)]) > 1:
            remedy = ". Was the model saved while they loaded it? Start again" * launched
            raise UsageError(f"the replicas have different weights: {listed}{remedy}")
        if any(info.corrections != first.corrections for info in infos):
            raise UsageError("the servers prompt this model differently: give them one abreast")
        notes = [note for info in infos for note in info.notes]
        if len(fingerprints) > 1:
            notes.append(f"the servers may have different weights: {listed}")
        alike = all(info.kind == first.kind for info in infos)
        if not alike:
            notes.append("the replicas differ in engine, version, device or dtype")
        if alike and len({info.fusion for info in infos} - {None}) > 1:
            alike = False
            notes.append(_FUSED_DIFFERENTLY)
        self.info = replace(
            first,
            fingerprint=first.fingerprint if len(fingerprints) == 1 else None,
            context=min((info.context for info in infos if info.context), default=None),
            slots=slots,
            weight_version=first.weight_version or 0,
            exact=first.exact and alike and len(fingerprints) == 1 and all(i.exact for i in infos),
            notes=tuple(dict.fromkeys(notes)),
        )

    def check(self, who: str, before: ModelInfo, now: ModelInfo) -> None:
        """Raise ModelChanged unless a replica that was `before` may go on as it is `now`."""
        fleet = self.info
        if self.weights and not self.weights_proven:
            fleet = replace(
                fleet,
                fingerprint=fleet.fingerprint and now.fingerprint,
                corrections=now.corrections,
                fusion=now.fusion,
                weight_version=self.weights.version,
            )
        self._compare(who, fleet, before, now)
        self.info, self.weights_in_info, self.weights_proven = fleet, self.weights, True
        if now.versions and now.kind != before.kind:
            self._warn(f"{who} changed from {before.versions} to {now.versions} while in use")
        # A replica that starts chooses its fused layers by checks on its weights, while one that
        # was updated in place keeps its own. Refusing it would not help: it would choose the same.
        if fleet.exact and fleet.fusion and now.fusion not in (None, fleet.fusion):
            self.info = replace(self.info, exact=False)
            self._warn(_FUSED_DIFFERENTLY)

    def _warn(self, note: str) -> None:
        if note not in self.info.notes:
            log.warning("%s", note)
            self.info = replace(self.info, notes=(*self.info.notes, note))

    def _compare(self, who: str, fleet: ModelInfo, before: ModelInfo, now: ModelInfo) -> None:
        expected, context = fleet.fingerprint or before.fingerprint, fleet.context
        # A server that only reports its weights may have failed to answer that one question.
        unknown = now.fingerprint is None and is_reported(expected)
        if (now.name, now.engine) != (before.name, before.engine):
            raise ModelChanged(f"{who} now serves {now.name}, on {now.engine}")
        if expected and now.fingerprint != expected and not unknown:
            raise ModelChanged(
                f"{who} now has other weights, or another tokenizer or template, than the fleet "
                f"began with ({now.fingerprint}, not {expected}), so it gets no work. Put the old "
                "ones back, or start again on a copy that nothing writes to"
            )
        if context and now.context and now.context < context:
            raise ModelChanged(
                f"{who} now has a context of {now.context} tokens, not {context}, so it would cut "
                "replies earlier. Free its device's memory, or start again with --max-context"
            )
        if now.corrections != fleet.corrections:
            raise ModelChanged(f"{who} now prompts this model differently: {now.corrections}")
        if now.dtype != before.dtype or (before.exact and now.kind != before.kind):
            raise ModelChanged(
                f"{who} came back on {now.device} in {now.dtype} with {now.versions}, where it "
                f"would give other answers than on {before.device} in {before.dtype} with "
                f"{before.versions}"
            )
        if before.exact and not now.exact:
            raise ModelChanged(" ".join([f"{who} is no longer exact.", *now.notes]))

    def needs_fitting(self, info: ModelInfo) -> bool:
        """Whether this replica's requests must go through `fit`."""
        keeps_date = info.date == self.info.date and capabilities(info.engine).native
        needs_date = self.info.date is not None and not keeps_date
        return needs_date or (info.context or 0) > (self.info.context or 0)

    def with_date(self, request: Request) -> Request:
        if not (self.info.date and request.messages):
            return request
        options = {TODAY: self.info.date} | request.chat_template_kwargs
        return replace(request, chat_template_kwargs=options)

    async def fit(self, request: Request, model: Model, info: ModelInfo) -> Request:
        """The request with the fleet's date and context, for a replica that has its own."""
        request, context, sampling = self.with_date(request), self.info.context, request.sampling
        if not context or info.context in (None, context):
            return request
        try:
            prompt = len(await model.tokenize(replace(request, generated=())))
        except RequestError:  # the request itself will say what is wrong, if anything is
            return request
        if (room := context - prompt) < min(1, sampling.max_tokens):
            raise RequestError(f"the prompt has {prompt} tokens, and the context holds {context}")
        sizes = {name: min(getattr(sampling, name), room) for name in ("min_tokens", "max_tokens")}
        return replace(request, sampling=replace(sampling, **sizes))
