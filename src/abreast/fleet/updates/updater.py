"""Moves all of a fleet's replicas to new weights, or leaves all of them on the old."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from abreast.capabilities import capabilities
from abreast.checkpoint_files import Source
from abreast.errors import AbreastError, ReplicaError, UsageError
from abreast.fleet.launch.checkpoint import find_files
from abreast.fleet.launch.copies import Copies, remove
from abreast.fleet.settings import FleetSettings
from abreast.fleet.state.gate import Gate
from abreast.fleet.state.weights import Weights
from abreast.fleet.supervision.admission import Admission
from abreast.fleet.supervision.replica import Replica
from abreast.fleet.updates.headers import check_same_tensors
from abreast.fleet.updates.snapshot import size_of, take_snapshot

_POLL_SECONDS = 0.02


class Updater:
    """Its caller runs one update at a time: `copy`, and then `apply`."""

    def __init__(
        self, settings: FleetSettings, replicas: list[Replica], admission: Admission, gate: Gate
    ) -> None:
        self._settings, self._replicas = settings, replicas
        self._admission, self._gate = admission, gate
        self._copies = Copies()
        self._removing: asyncio.Future[None] | None = None
        self._spare: Weights | None = None  # the copy before the current one, to be written over
        self._replaced: list[Weights] = []  # earlier ones, which `info` may still be hashing
        self._applied = 0

    async def copy(self, source: object, version: int | str | None, hashed: bool) -> Weights:
        """Copy the source and, if asked, hash it, while requests go on. Raises UsageError."""
        info = self._admission.info
        if not capabilities(info.engine).takes_updates:
            raise UsageError(
                f"only the builtin engine, vLLM and SGLang take new weights, not {info.engine}"
            )
        if version is None:
            last = info.weight_version
            version = 1 + (last if isinstance(last, int) else self._applied)
        if self._removing:
            await asyncio.shield(self._removing)
        # A server may not see this /dev/shm, and a Ray node could not link files from there.
        is_shared = self._settings.url or self._settings.ray
        size = None if is_shared else await asyncio.to_thread(size_of, source)
        folder = self._copies.new_folder(size)
        unused = self._take_spare(folder)
        try:
            new = await asyncio.to_thread(self._copy, source, folder, version, unused)
            if hashed:
                await new.fingerprint.value()
            return new
        except BaseException:
            self._remove_unused()
            raise

    async def apply(self, new: Weights) -> None:
        """Once no request is under way, switch. If this raises, the old weights remain."""
        admission, old = self._admission, self._admission.weights
        self._replaced = [*self._being_hashed(), *filter(None, [old])]
        try:
            async with self._gate.closed():
                admission.expect(new)
                try:
                    await self._switch()
                finally:
                    if not admission.weights_proven:
                        admission.expect(old, proven=True)
                    await asyncio.gather(*(one.restart_if_behind() for one in self._replicas))
            self._applied += 1
            if capabilities(admission.info.engine).native:  # others may still map its files
                self._spare = old
        except AbreastError as error:
            raise _naming_source(error, new.folder, new.source) from None
        finally:
            self._remove_unused()

    def close(self) -> None:
        self._copies.close()  # not on a thread, since none can start while Python exits

    def _take_spare(self, folder: Path) -> Path | None:
        """The spare copy's folder, if its files may be moved into this one."""
        spare, self._spare = self._spare, None
        if not spare or spare in self._weights_in_use() or spare.folder.parent != folder.parent:
            return None
        return spare.folder

    def _copy(
        self, source: object, folder: Path, version: int | str, spare: Path | None
    ) -> Weights:
        settings, now = self._settings, self._admission.weights
        new = take_snapshot(source, folder, version, settings, now, spare)
        if capabilities(self._admission.info.engine).native or new.is_adapter:
            return new
        files = None if settings.url else find_files(settings)
        old = Source("", now.folder) if now and not now.is_adapter else files and files.base
        if old:
            check_same_tensors(Source(new.source or "the update", folder), old)
        return new

    async def _switch(self) -> None:
        """Return once a replica has the new weights. The others must then follow it."""
        ready = [replica for replica in self._replicas if replica.state == "ready"]
        results = await asyncio.gather(*(one.take_weights() for one in ready))
        if not self._admission.weights_proven and (refusal := next(filter(None, results), None)):
            raise refusal
        for replica in self._replicas:
            if replica.state == "failed":  # its cause may have been the old weights' files
                await replica.restart("the weights were updated")
        failure = "no replica took the new weights"
        await wait_until(lambda: self._admission.weights_proven, self._replicas, failure)

    def _weights_in_use(self) -> list[Weights | None]:
        """The fleet's, and any older ones that are being hashed or that a replica starts on."""
        loading = (replica.weights for replica in self._replicas)
        return [self._admission.weights, *loading, *self._being_hashed()]

    def _being_hashed(self) -> list[Weights]:
        return [one for one in self._replaced if one.fingerprint.is_being_computed]

    def _remove_unused(self) -> None:
        used = [*self._weights_in_use(), self._spare]
        unused = self._copies.others({weights.folder for weights in used if weights})
        self._removing = asyncio.ensure_future(asyncio.to_thread(remove, unused))


async def wait_until(is_done: Callable[[], bool], replicas: list[Replica], failure: str) -> None:
    """Wait for something that a replica must do. Raises ReplicaError once all have failed."""
    while not is_done():
        if all(replica.state in ("failed", "closed") for replica in replicas):
            raise ReplicaError(f"{failure}. {replicas[0].reason}")
        await asyncio.sleep(_POLL_SECONDS)


def _naming_source(error: AbreastError, copy: Path, source: str | None) -> AbreastError:
    """The error with the user's name for the weights in place of the path of the fleet's copy."""
    return type(error)(str(error).replace(str(copy), source or "the update"))
