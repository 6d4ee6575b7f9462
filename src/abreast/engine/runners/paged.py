"""Runs a step through the model, with all its tokens packed in one row and a paged KV cache."""

from array import array
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from abreast.engine.checkpoint import Checkpoint
from abreast.engine.kernels import kernels_for
from abreast.engine.kernels.draft_records import LONGEST_DRAFT, DraftRules, Drafts
from abreast.engine.kernels.transfer import upload
from abreast.engine.layers.attention import KVCache
from abreast.engine.layers.state import StateCache
from abreast.engine.runners.batch import (
    BatchShape,
    by_field,
    pack,
    pack_parts,
    pack_placement,
    packed_length,
    unpack,
    unpack_parts,
)
from abreast.engine.runners.cuda_graphs import BUCKETS, GraphPool, waits_for_device
from abreast.engine.runners.image_embeddings import ImageEmbeddings
from abreast.engine.runners.page_table import PageTable
from abreast.engine.runners.shapes import BatchShapes
from abreast.engine.scheduling.page_allocator import PAGE, SCRATCH_PAGE
from abreast.engine.scheduling.plan import DraftPlan, Piece, StepPlan
from abreast.engine.scheduling.scheduler import SchedulerLimits
from abreast.engine.scheduling.sequence import Prompt, Sequence

_CPU_SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128)


class PagedRunner:
    def __init__(
        self,
        checkpoint: Checkpoint,
        cache: KVCache,
        vision: ImageEmbeddings | None,
        slots: int,
        context: int,
        states: StateCache | None = None,
    ) -> None:
        self.cache = cache
        self.states = states
        self.vision = vision
        self._graph_steps = 0
        self._model = checkpoint.model
        self._device: torch.device = checkpoint.model.device
        self.dtype: torch.dtype = checkpoint.model.dtype
        self._mrope = checkpoint.has_mrope
        self.context = context
        self._kernels = kernels_for(self._device)
        slots = max(2, slots)  # the checks at load use two
        self.latest = torch.zeros(slots, dtype=torch.int32, device=self._device)
        tokens = self.latest.new_zeros(slots, LONGEST_DRAFT)
        self.drafts = Drafts(tokens, tokens.float())
        self.accepted = torch.zeros_like(self.latest)  # drafted tokens since each slot's prefill
        self.placement = torch.empty(0)  # of the last step that had a DraftPlan
        self.longest_draft = 0
        self._table = PageTable(slots, context, self._device)
        self._rope_shifts = np.zeros(slots, np.int32)
        self._graphs: dict[BatchShape, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._graph_input = torch.empty(0)
        self._shapes = BatchShapes(slots, context, bool(states), self._kernels.SEGMENT)
        self._steps: Iterator[Tensor] = iter(())

    def set_tile(self) -> None:
        """Choose the tokens in an attention tile. Call it once the cache knows every layer."""
        group = max(one.spec.heads // one.spec.kv_heads for one in self.cache.layers.values())
        self._shapes.tile = self._kernels.tile_tokens(group)
        self.longest_draft = LONGEST_DRAFT
        if self._device.type == "cuda":  # there a token and its draft share one tile
            self.longest_draft = min(LONGEST_DRAFT, self._shapes.tile - 1)

    def step_sizes(self, most: int) -> list[int]:
        """The numbers of tokens that drafts may fill a step to."""
        return [one for one in (BUCKETS if self.latest.is_cuda else _CPU_SIZES) if one <= most]

    def forward(self, plan: StepPlan, eager: bool = False) -> Tensor:
        """The logits of the plan's first step. They are valid until the next step is run."""
        if self.vision and plan.pieces:
            self.vision.fill(plan)
        self._table.update(plan)
        for piece in plan.pieces:
            self._rope_shifts[piece.sequence.slot] = piece.sequence.prompt.rope_shift
        shape = self._shapes.of(plan)
        padded = self._shapes.padded(shape)
        graphed = not eager and padded in self._graphs
        width = padded.tokens if graphed else shape.tokens
        arrays = pack(plan, width, self._shapes.tile, self._table, self._rope_shifts)
        if self.states:
            self.states.copy(plan.copies)
            pack_parts(plan, arrays)
        packed = upload(arrays, self._device)
        if plan.drafts:
            self._place_drafts(plan, plan.drafts, packed[0])
        if graphed:
            self._steps = self._replay(packed, padded, shape.logit_rows)
        else:
            self._steps = (self._run(step, shape) for step in packed)
        return self.advance()

    def advance(self) -> Tensor:
        """The logits of a burst's next step. The last step's tokens must have been drawn."""
        return next(self._steps)

    def counters(self) -> dict[str, int]:
        encoded = self.vision.encoded if self.vision else 0
        return {"graph_steps": self._graph_steps, "images_encoded": encoded}

    def capture_graphs(self, limits: SchedulerLimits) -> bool:
        self._shapes.logit_rows = limits.logit_rows
        self._shapes.drafted_step_tokens = limits.drafted_step_tokens
        self._graph_input = self.latest.new_zeros(packed_length(BUCKETS[-1]))
        shapes = self._shapes.for_graphs(limits.step_tokens)
        smallest = self._shapes.padded(BatchShape(1, 1, 1))
        if waits_for_device(partial(self._run, self._graph_input, smallest)):
            return False
        pool = GraphPool()
        for shape in sorted(shapes, key=lambda shape: -shape.tokens):  # small ones reuse the memory
            self._graphs[shape] = pool.capture(partial(self._run, self._graph_input, shape))
        if self.vision:
            self.vision.tower.capture_graphs()
        return True

    @property
    def has_graphs(self) -> bool:
        return bool(self._graphs)

    def drop_graphs(self) -> None:
        self._graphs, self._steps = {}, iter(())
        if self.vision:
            self.vision.tower.drop_graphs()

    def dummy_step(self, tokens: int, logit_rows: int) -> Tensor:
        """Run a step of this size on the scratch page alone, to measure its memory."""
        sequence = Sequence(Prompt([0] * PAGE), PAGE + 1)
        sequence.slot, sequence.pages = 0, array("i", [SCRATCH_PAGE])
        rows = range(min(tokens, logit_rows))
        pieces = [
            Piece(sequence, 0, min(PAGE, tokens - at), False, range(len(rows[at : at + PAGE])))
            for at in range(0, tokens, PAGE)
        ]
        return self.forward(StepPlan(pieces), eager=True)

    def _place_drafts(self, plan: StepPlan, drafts: DraftPlan, packed: Tensor) -> None:
        self.placement = upload(pack_placement(plan, drafts, self._rope_shifts), self._device)
        rules = DraftRules(len(plan.slots), drafts.tokens, self.longest_draft, bool(self.states))
        table = self._table.on_device.view(len(self.latest), -1)
        self._kernels.place_drafts(
            by_field(packed), self.placement, self.drafts, self.accepted, table, rules
        )

    def _replay(self, packed: Tensor, shape: BatchShape, logit_rows: int) -> Iterator[Tensor]:
        graph, logits = self._graphs[shape]
        inputs, logits = self._graph_input[: packed.shape[1]], logits[:logit_rows]
        for step in packed:
            inputs.copy_(step)
            graph.replay()
            self._graph_steps += 1
            yield logits

    def _run(self, packed: Tensor, shape: BatchShape) -> Tensor:
        batch = unpack(packed, shape, self._table, self.cache)
        if self.states:
            self.states.use(unpack_parts(packed, shape))
        ids = torch.where(batch.ids < 0, self.latest.index_select(0, batch.slots), batch.ids)
        inputs = self.vision.model_inputs(ids, batch) if self.vision else {"input_ids": ids[None]}
        logits: Tensor = self._model(
            **inputs,
            position_ids=batch.rope[:, None] if self._mrope else batch.rope[:1],
            logits_to_keep=batch.logit_rows,
            use_cache=False,
            abreast_batch=batch,
        ).logits
        return logits[0]
