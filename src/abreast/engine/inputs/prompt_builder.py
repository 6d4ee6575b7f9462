"""Turns a request into token ids, with the model's own chat template and tokenizer."""

from collections.abc import Collection

from abreast.engine.checkpoint import Checkpoint
from abreast.engine.checkpoint.chat_template import image_parts
from abreast.engine.checkpoint.tool_turns import template_options
from abreast.engine.inputs import prompt_size
from abreast.engine.inputs.image_preprocessor import lacks_bos
from abreast.engine.inputs.image_prompts import ImagePromptBuilder
from abreast.engine.scheduling.sequence import Prompt
from abreast.engine_settings import EngineSettings
from abreast.errors import RequestError
from abreast.model import Request
from abreast.plurals import counted


class PromptBuilder:
    """Makes the Prompt of a Request, or raises RequestError. Safe to call from several threads.

    `paged` says whether the prompts are for the PagedRunner, or for transformers' own forward.
    `context` is the engine's; prompts far beyond it are refused before they are tokenized.
    """

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, paged: bool) -> None:
        self.context = settings.max_context or checkpoint.longest_context
        self._name = settings.model
        self._tokenizer, self._template = checkpoint.tokenizer, checkpoint.template
        self._vocabulary_size = checkpoint.vocabulary_size
        has_images = checkpoint.processor is not None
        self._images = ImagePromptBuilder(checkpoint, settings, paged) if has_images else None
        self._image_token = getattr(checkpoint.model.config, "image_token_id", None)
        self._tokenizer("")  # the first call configures the tokenizer, and is not thread-safe

    def prepare(self, request: Request) -> Prompt:
        self._check_ids("stop_token_ids", request.sampling.stop_token_ids)
        self._check_ids("logit_bias", request.sampling.logit_bias or ())
        self._check_ids("the tokens generated so far", request.generated)
        prompt = self._with_images(request) if request.images else Prompt(self._ids(request))
        if not prompt.ids:
            raise RequestError("the prompt is empty")
        # A tokenizer can have more tokens than its model. Image tokens need no embedding.
        text_ids = set(prompt.ids) - {self._image_token} if request.images else prompt.ids
        self._check_ids("the prompt", text_ids)
        return prompt

    def close(self) -> None:
        if self._images:
            self._images.close()

    def _ids(self, request: Request) -> list[int]:
        if isinstance(request.prompt, list):
            return request.prompt
        text = self._text(request)
        if request.messages is not None:
            # As in transformers: a tokenizer's template must write the BOS, and a processor's may.
            add_bos = self._template.of_processor and lacks_bos(self._tokenizer, text)
            return list(self._tokenizer.encode(text, add_special_tokens=add_bos))
        ids: list[int] = self._tokenizer.encode(text)
        # Text that the caller has put through a template may already start with a BOS.
        doubled = ids[:2] == [self._tokenizer.bos_token_id] * 2
        return ids[1:] if doubled and not text.startswith(self._tokenizer.bos_token * 2) else ids

    def _with_images(self, request: Request) -> Prompt:
        if self._images is None:
            raise RequestError(f"{self._name} reads only text, and this request has images")
        if isinstance(request.prompt, list):
            raise RequestError("images need a prompt of text or messages, not of token ids")
        return self._images.prepare(self._text(request), request, self.context)

    def _text(self, request: Request) -> str:
        text = self._render(request) if request.prompt is None else str(request.prompt)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the prompt is not valid Unicode: {error.reason}") from None
        prompt_size.check_text(text, self._tokenizer, self.context)
        return text

    def _render(self, request: Request) -> str:
        messages = request.messages or []
        prompt_size.check_messages(messages, self.context)
        if (parts := image_parts(messages)) != len(request.images):
            placed = counted(parts, "image")
            raise RequestError(f"the messages place {placed}, not {len(request.images)}")
        if request.tools and request.tool_choice != "none":
            self._template.check_tools()
        if request.reasoning_effort:
            self._template.check_effort(request.reasoning_effort)
        return self._template.render(messages, template_options(request))

    def _check_ids(self, what: str, ids: Collection[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self._vocabulary_size:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise RequestError(
                f"{what} holds token {wrong}, outside 0 to {self._vocabulary_size - 1}, "
                "which are all that the model has"
            )
