"""`edit`: a vision model scores an image edit by EditScore's method."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from msgspec.structs import replace

from abreast import blocking
from abreast.data.image_cells import read_image
from abreast.errors import RequestError, UsageError
from abreast.graders.grader import Score
from abreast.graders.judges import base
from abreast.graders.judges.edit_prompts import INSTRUCTION, PromptSet, edit_prompts
from abreast.graders.judges.settings import TEMPERATURE, JudgeSettings, read_settings
from abreast.graders.judges.verdicts import Verdict
from abreast.model import Model, ModelInfo, Request
from abreast.row import Response, Row


class EditSettings(JudgeSettings, frozen=True, kw_only=True):
    score_range: int | tuple[int, int] = 25
    temperature: float | None = TEMPERATURE
    quality_sees: Literal["edited", "both"] = "edited"
    prompts: PromptSet = "auto"


class EditJudge(base.BaseJudge):
    """A Grader that has a vision model score an image edit, by EditScore's method.

    The row holds the instruction and the source images, and the response holds the edited image.
    A Score's value runs from 0 to 1, and its details hold the part scores, from 0 to 10.

    Args:
        model: The judge, such as a Fleet. The caller closes it.
        score_range: The top of the scale on which the judge answers (25).
        quality_sees: The images in the call that rates quality: "edited" (the default) or "both".
        prompts: "general", "editscore" or "editscore-qwen3". By default, the model's name decides.
        passes: How many verdicts to average (1). Pass i has the seed + i.
        temperature: The judge's temperature (0.7).
        seed: The first pass's seed (42).
        max_tokens: The longest reply (512).
        constrain: Whether replies are held to a JSON schema (True).
        retries: More tries after a reply that cannot be read (2).

    Raises:
        UsageError: A setting is unknown or out of range, or EditScore's prompts are needed and its
            package is not installed.

    Example:
        >>> with abreast.Fleet("Qwen/Qwen2.5-VL-7B-Instruct") as fleet:
        ...     judge = abreast.EditJudge(fleet, passes=4)
        ...     score = judge.score(["before.png", "after.png"], "Make the sky pink.")
    """

    name = "edit"
    settings: EditSettings

    def __init__(self, model: Model, **settings: Any) -> None:
        chosen: EditSettings = read_settings(EditSettings, settings)
        low, self._top = chosen.ends
        if low != 0:
            raise UsageError(f"the edit judge's score range starts at 0, not at {low}")
        self._prompts = edit_prompts(chosen.prompts, self._top, base.model_names(model))
        super().__init__(model, chosen, 2, self._prompts)

    def score(self, images: Sequence[Any], instruction: str) -> Score:
        """Score one edit. This blocks, and many threads may call it at once.

        Args:
            images: The source images and then the edited one, as Pillow images, paths or files'
                bytes.
            instruction: What the editor was told to do.

        Raises:
            UsageError: There are fewer than two images, or one cannot be read.
        """
        if len(images) < 2:
            raise UsageError("give the source image and then the edited image")
        *sources, edited = (read_image(image, Path()) for image in images)
        row = Row(id=0, request=Request(prompt=instruction, images=tuple(sources)))
        return blocking.run(self.grade(row, Response(image=edited)))

    async def start(self) -> ModelInfo:
        if self._info is None and not base.model_names(self.model):
            name = (await self.model.info()).name  # a server's model has no name until it is asked
            self._prompts = edit_prompts(self.settings.prompts, self._top, [name])
        return await super().start()

    def questions(self, row: Row, response: Response) -> list[Request]:
        from abreast.images import normalize_image

        if not (response.image and row.request.images and row.prompt.strip()):
            raise RequestError("an edit needs an instruction, a source image and an edited image")
        images = [normalize_image(image) for image in (*row.request.images, response.image)]
        seen = images if self.settings.quality_sees == "both" else images[-1:]
        editing = self._prompts.editing.replace(INSTRUCTION, row.prompt)
        calls = (editing, images), (self._prompts.quality, seen)
        turns = [base.user_turn(text, shown, self._prompts.labelled) for text, shown in calls]
        return [replace(turn, processor_kwargs=row.request.processor_kwargs) for turn in turns]

    def conclude(self, passes: Sequence[Sequence[Verdict]]) -> Score:
        each = [self._parts(editing, quality) for editing, quality in passes]
        means = {name: fmean(parts[name] for parts in each) for name in each[0]}
        editing, quality = passes[0]
        details = means | {
            "passes": [parts["overall"] for parts in each],
            "editing_reasoning": editing.reasoning,
            "quality_reasoning": quality.reasoning,
        }
        reason = f"{editing.reasoning}\n{quality.reasoning}"
        return Score(means["overall"] / 10, reason=reason, details=details)

    def _parts(self, editing: Verdict, quality: Verdict) -> dict[str, float]:
        following, consistency = (10 * score / self._top for score in editing.scores)
        semantic, perceptual = min(following, consistency), 10 * min(quality.scores) / self._top
        return {
            "prompt_following": following,
            "consistency": consistency,
            "semantic_consistency": semantic,
            "perceptual_quality": perceptual,
            "overall": math.sqrt(semantic * perceptual),
        }
