"""One step: choose sequences, run the model, record tokens."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from abreast.engine.kernels.draft_records import Drafts
from abreast.engine.kernels.transfer import Event, download
from abreast.engine.outputs.grammar_masks import GrammarMasks
from abreast.engine.outputs.reply import ReplyBuilder
from abreast.engine.outputs.sampler import Sampler
from abreast.engine.outputs.step_tokens import StepTokens, TokenDrawer, prompt_logprobs
from abreast.engine.outputs.token_buffers import TokenBuffers
from abreast.engine.runners.paged import PagedRunner
from abreast.engine.scheduling.bursts import BurstLength
from abreast.engine.scheduling.plan import Integers, StepPlan
from abreast.engine.scheduling.scheduler import Scheduler
from abreast.engine.scheduling.sequence import Sequence
from abreast.engine.speculation.speculator import Speculator
from abreast.engine.startup.load import LoadedModel
from abreast.engine.step_counters import StepCounters
from abreast.errors import AbreastError, RequestError
from abreast.model import Chunk

Output = Chunk | Exception
Send = Callable[[list[tuple[ReplyBuilder, Output]]], None]

_GPU_LOOKAHEAD = 2  # steps, or bursts of them, that may be unread when the next is planned
_IMAGE_POLL_SECONDS = 0.001


@dataclass
class _LaunchedStep:
    """A step's or a burst's results on their way from the device."""

    plan: StepPlan
    slots: Integers  # of the sequences that yield a token
    uses: NDArray[np.int64]  # see `TokenBuffers.uses`
    tokens: StepTokens
    scored: list[tuple[ReplyBuilder, range]]  # whose prompt it scores, and at which positions
    scores: list[Tensor]
    drafts: Drafts | None  # for the step after it
    done: Event


class Stepper:
    """Runs steps. A decoding sequence costs Python only at a new page or a new chunk.

    On a GPU, steps are launched before the tokens of earlier ones are read, so that a pause of
    the host does not leave the GPU idle. Those tokens stay on the device as the later steps'
    input. A sequence that has ended or was preempted meanwhile has its late tokens dropped.
    While a grammar runs, each draw waits for masks that the host makes from the previous token, so
    only the forward pass is launched early.
    """

    def __init__(self, loaded: LoadedModel, threads: int) -> None:
        self._runner = runner = loaded.runner
        self._device = runner.latest.device
        paged, limits = runner if isinstance(runner, PagedRunner) else None, loaded.limits
        vocabulary = loaded.checkpoint.vocabulary_size
        self._lookahead = _GPU_LOOKAHEAD if paged and self._device.type == "cuda" else 0
        self._vision = paged.vision if paged else None
        self.scheduler = Scheduler(limits, self._images_are_ready)
        self.counters = StepCounters(loaded, self.scheduler)
        self._speculator = None
        if paged and limits.longest_draft:
            self._speculator = Speculator(paged, self.scheduler, vocabulary, self._lookahead > 0)
        self._bursts = BurstLength()
        self._sampler = Sampler(runner.latest, vocabulary)
        self._grammars = GrammarMasks(threads, pin=self._device.type == "cuda")
        self._buffers = TokenBuffers(limits.slots, vocabulary)
        self._drawer = TokenDrawer(self._sampler, self._grammars, self._buffers, paged)
        self._replies: dict[Sequence, ReplyBuilder] = {}
        self._launched: deque[_LaunchedStep] = deque()
        self._outputs: list[tuple[ReplyBuilder, Output]] = []

    @property
    def busy(self) -> bool:
        return bool(self._replies)

    def add(self, reply: ReplyBuilder) -> None:
        self._replies[reply.sequence] = reply
        self.scheduler.add(reply.sequence)

    def remove(self, reply: ReplyBuilder) -> None:
        if self._replies.pop(reply.sequence, None):
            if reply.sequence.slot >= 0:
                self._detach(reply.sequence.slot)
            self.scheduler.remove(reply.sequence)

    def step(self, send: Send) -> None:
        """Run one step or burst, and give `send` the chunks and errors that become ready."""
        burst = self._bursts.limit(len(self._buffers.replies)) if self._lookahead else 1
        plan = self.scheduler.plan(burst, self._speculator.step_tokens() if self._speculator else 0)
        if self._lookahead and len(plan.slots):
            gpu_waited = not self._launched or self._launched[-1].done.has_gpu_reached()
            self._bursts.observe(plan.steps, gpu_waited)
        if plan.preempted:
            self._detach_preempted(plan.preempted)
        if plan.tokens:
            self._launch(plan, send)
        elif self._launched:
            self._read_oldest()
        elif not plan.preempted:
            time.sleep(_IMAGE_POLL_SECONDS)  # the only work is a prefill that waits for an image
        while self._should_read():
            self._read_oldest()
        send(self._take_outputs())

    def drop_caches(self) -> None:
        """Forget everything that the weights have computed. No request may be running."""
        self.scheduler.drop_caches()
        if self._vision:
            self._vision.drop_features()

    def _should_read(self) -> bool:
        """Whether to read the oldest step before the next one is planned."""
        if len(self._launched) > self._lookahead:
            return True
        if self._grammars.running:
            return False  # reading would delay the next forward pass, so `_launch` does it after
        return bool(self._launched) and self._launched[0].done.has_gpu_reached()

    def _images_are_ready(self, sequence: Sequence) -> bool:
        return not self._vision or self._vision.is_ready(sequence, self.scheduler.waiting)

    def _detach_preempted(self, slots: list[int]) -> None:
        """Give preempted sequences the tokens that were drawn for them, and empty their slots."""
        if not self._grammars.running.keys().isdisjoint(slots):
            # A grammar has already consumed the unread tokens, so the reply must get them too.
            self._read_all()
        for slot in slots:
            if slot in self._buffers.replies:
                self._flush(slot, time.monotonic())
            self._detach(slot)

    def _launch(self, plan: StepPlan, send: Send) -> None:
        self.counters.count_plan(plan)
        try:
            logits = self._runner.forward(plan)
        except AbreastError as error:  # only the plain runner raises these, for its one sequence
            for sequence in list(self.scheduler.running.values()):
                self._fail(sequence, error)
            return
        if self._grammars.running:
            self._read_all()  # the draw must wait for the earlier steps anyway, to get its masks
            send(self._take_outputs())  # now, since every step of a burst will wait for masks
        self._sampler.allow(self._grammars.wait())
        self._start_decoding([self._replies[one.sequence] for one in plan.pieces if one.samples])
        self._launched.append(self._draw(logits, plan))
        if self._vision and plan.pieces:
            # A sequence that waits for a copy of a state has no piece, but shares their images.
            prefills = {piece.sequence for piece in plan.pieces}.union(self.scheduler.prefilling)
            for sequence, failure in self._vision.failed(prefills):
                self._fail(sequence, failure)

    def _start_decoding(self, replies: list[ReplyBuilder]) -> None:
        """Set up the sequences whose prefill ends."""
        if not replies:
            return
        self._sampler.start(replies)
        self._sampler.allow(self._grammars.start(replies))
        for reply in replies:
            self._buffers.attach(reply)
        if self._speculator:
            self._speculator.start([reply.sequence for reply in replies])

    def _draw(self, logits: Tensor, plan: StepPlan) -> _LaunchedStep:
        """Draw the plan's tokens, draft the next ones, and start to copy both to the host."""
        slots, positions = plan.yielding()
        scored = [(self._replies[one.sequence], one.scores) for one in plan.pieces if one.scores]
        scores = prompt_logprobs(logits[len(slots) + plan.drafted :], scored) if scored else []
        results, sizes = self._drawer.draw(logits, plan, slots, positions)
        drafts = self._speculator.propose(slots, results[0], sizes) if self._speculator else None
        tokens = StepTokens(
            list(map(download, results)), None if sizes is None else download(sizes)
        )
        uses, scores = self._buffers.uses[slots], list(map(download, scores))
        return _LaunchedStep(plan, slots, uses, tokens, scored, scores, drafts, Event(self._device))

    def _take_outputs(self) -> list[tuple[ReplyBuilder, Output]]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def _read_all(self) -> None:
        while self._launched:
            self._read_oldest()

    def _read_oldest(self) -> None:
        step, row = self._launched.popleft(), 0
        step.done.wait()
        for reply, at in step.scored:
            reply.add_prompt_logprobs(*(part.numpy()[row : row + len(at)] for part in step.scores))
            row += len(at)
        live = np.flatnonzero((step.uses > 0) & (step.uses == self._buffers.uses[step.slots]))
        slots, results = step.slots[live], [part.numpy()[:, live] for part in step.tokens.results]
        kept = self._take_drafts(step, live)
        if self._speculator:
            self._speculator.note_step(step.plan, step.done)
            if step.drafts:
                self._speculator.note_drafts(slots, results[0][0, :, 0], step.drafts)
        now = time.monotonic()
        for slot in self._buffers.store(slots, now, kept, *results):
            self._flush(slot, now)

    def _take_drafts(self, step: _LaunchedStep, live: Integers) -> NDArray[np.int32] | None:
        """Count a step's accepted tokens. Returns how many tokens its `live` sequences gained."""
        if step.tokens.sizes is None:
            return None
        sizes = step.tokens.sizes.numpy()[:, live]
        if step.plan.drafted:
            accepted, drafted = np.maximum(sizes - 1, 0)
            self.scheduler.accept(step.slots[live], accepted)
            self.counters.count_drafts(int(drafted.sum()), int(accepted.sum()))
        return sizes[0, :]

    def _flush(self, slot: int, now: float) -> None:
        """Give a slot's tokens to its reply, and send a chunk if one is due."""
        reply = self._buffers.replies[slot]
        try:
            tokens = reply.add_drawn(*self._buffers.take(slot))
        except RequestError as error:
            self._outputs.append((reply, error))
            self._detach(slot)
            self.remove(reply)
            return
        self.scheduler.extend(reply.sequence, tokens)
        if reply.finish_reason or (tokens and reply.due <= now):
            self._outputs.append((reply, reply.next_chunk(now)))
        self._buffers.schedule(slot, now)
        if reply.finish_reason:
            self._detach(slot)
            self.remove(reply)

    def _detach(self, slot: int) -> None:
        self._buffers.detach(slot)
        self._grammars.running.pop(slot, None)

    def _fail(self, sequence: Sequence, error: AbreastError) -> None:
        """End a sequence whose pages were not computed as planned."""
        reply = self._replies[sequence]
        self.scheduler.withdraw(sequence)
        self._outputs.append((reply, error))
        self.remove(reply)
