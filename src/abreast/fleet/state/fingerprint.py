"""The fingerprint of a fleet's copy of new weights, which is computed only when it is needed.

Hashing takes about as long as all the rest of an update, and a training loop has no use for it.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec.structs import replace

from abreast.checkpoint_files import Source
from abreast.errors import ReplicaError
from abreast.model import ModelInfo


class CopyFingerprint:
    """Within the fleet, `alias` stands for it, since the replicas all load the one copy."""

    def __init__(self, copy: Source, compute: Callable[[], str]) -> None:
        self.alias = f"update:{copy.folder.name}"
        self._copy, self._stamps, self._compute = copy, _stamps(copy), compute
        self._result: Future[str] | None = None

    @property
    def is_being_computed(self) -> bool:
        return self._result is not None and not self._result.done()

    def is_copy_intact(self) -> bool:
        return _stamps(self._copy) == self._stamps

    async def value(self) -> str:
        """Raises ReplicaError if the copy cannot be read. The next call then tries again."""
        if not self._result or (self._result.done() and self._result.exception()):
            thread = ThreadPoolExecutor(1, "abreast-hash")
            self._result = thread.submit(self._compute_if_intact)
            thread.shutdown(wait=False)
        return await asyncio.shield(asyncio.wrap_future(self._result))

    def as_alias_in(self, info: ModelInfo) -> ModelInfo:
        """The `info` of a launched replica that has loaded the copy, with the alias."""
        _, *other_files = (info.fingerprint or "").split("+")  # as in `launch/checkpoint.py`
        return replace(info, fingerprint="+".join([self.alias, *other_files]))

    async def as_value_in(self, info: ModelInfo) -> ModelInfo:
        """An `info` for users: with the value in place of the alias, if it has that."""
        if self.alias not in (aliased := info.fingerprint or ""):
            return info
        return replace(info, fingerprint=aliased.replace(self.alias, await self.value()))

    def _compute_if_intact(self) -> str:
        try:
            value = self._compute()
        except OSError as error:
            raise ReplicaError(f"cannot read the fleet's copy of the weights: {error}") from None
        if not self.is_copy_intact():
            raise ReplicaError(f"the fleet's copy of the weights was changed: {self._copy.folder}")
        return value


def _stamps(copy: Source) -> dict[str, tuple[int, ...]]:
    """Without the last of each, the ctime, which changes when a Ray node links to the file."""
    return {name: stamp[:-1] for name, stamp in copy.stamps().items()}
