"""The shape of each step's tensors, and the larger shapes for which CUDA graphs are captured."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

from abreast.engine.runners.batch import BatchShape
from abreast.engine.runners.cuda_graphs import BUCKETS, padded_tokens
from abreast.engine.scheduling.page_allocator import PAGE
from abreast.engine.scheduling.plan import StepPlan

_SPLIT_SEQUENCES = 256  # more fill a GPU without splitting their rows
_SPLIT_CELLS = 2**26  # a step's tokens times its split context, which set the memory for splitting
_FEW_TOKENS = 96  # a step of up to these gains nothing from the decoding tile


@dataclass
class BatchShapes:
    slots: int
    context: int
    state_layers: bool
    segment: int | None  # the keys in a segment of attention, if the kernel can split long rows
    tile: int = 1  # the tokens in a tile of attention
    logit_rows: int = 0  # these two are as in `SchedulerLimits`, once there are graphs
    drafted_step_tokens: int = 0

    def of(self, plan: StepPlan) -> BatchShape:
        tokens, pieces = plan.tokens, plan.pieces
        tiles = len(plan.slots) + sum(-(-(one.end - one.start) // self.tile) for one in pieces)
        lasts = plan.drafts.lasts if plan.drafts else plan.positions
        longest = max([int(lasts.max(initial=0)) + plan.steps, *(one.end for one in pieces)])
        rows = max(1, plan.logit_rows)
        parts = len(plan.slots) + len(pieces)
        pages = len(plan.slots) + sum(one.pages for one in pieces)
        attention = self._attention(tokens, parts, longest, not (pieces or plan.drafted))
        one_page = self.state_layers and not pieces
        return BatchShape(tokens, rows, tiles, *attention, parts, pages, one_page)

    def padded(self, shape: BatchShape) -> BatchShape:
        """The shape of the graph that would serve a step."""
        tokens = padded_tokens(shape.tokens)
        tiles = min(tokens, tokens // self.tile + self.slots)  # a sequence has one short one
        rows = tokens if tokens <= self.drafted_step_tokens else min(tokens, self.logit_rows)
        parts = min(tokens, self.slots)
        # A part may start and end within a page.
        pages = parts if shape.one_page else min(tokens, tokens // PAGE + 2 * parts)
        return replace(shape, tokens=tokens, logit_rows=rows, tiles=tiles, parts=parts, pages=pages)

    def for_graphs(self, step_tokens: int) -> set[BatchShape]:
        """Every padded shape that a step of up to so many tokens can have."""
        buckets = BUCKETS[: bisect_left(BUCKETS, step_tokens) + 1]
        return {shape for tokens in buckets for shape in self._of_size(tokens)}

    def _of_size(self, tokens: int) -> Iterator[BatchShape]:
        decodes = tokens <= padded_tokens(self.slots)
        drafts, hybrid = tokens <= self.drafted_step_tokens, self.state_layers
        kinds = {(False, False), (decodes, hybrid and decodes), (False, hybrid and drafts)}
        for single, one_page in kinds:
            for longest in (1, min(self.context, (self.segment or 0) + 1)):
                attention = self._attention(tokens, 1, longest, single)
                yield self.padded(BatchShape(tokens, 0, 0, *attention, one_page=one_page))

    def _attention(
        self, tokens: int, sequences: int, longest: int, single: bool
    ) -> tuple[int, bool]:
        """A step's `split_context` and `decoding`. With `single`, each sequence has one token."""
        segment, padded = self.segment, padded_tokens(tokens)
        reach = min(self.context, _SPLIT_CELLS // padded)
        small = padded <= max(_SPLIT_SEQUENCES, self.drafted_step_tokens)
        if segment and segment < longest <= reach and small and sequences <= _SPLIT_SEQUENCES:
            return reach, False
        return 0, single and tokens > _FEW_TOKENS
