"""A `rollout_func` for TRL's GRPO trainer, which keeps a fleet on the trainer's weights."""

import io
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

from abreast import blocking
from abreast.capabilities import capabilities
from abreast.errors import RequestError, UsageError
from abreast.fleet import Fleet
from abreast.model import Chunk, Message, Request, Sampling, sample_seed

# What `GRPOConfig.generation_kwargs` may hold, by its name in transformers and in `Sampling`.
_OPTIONS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "eos_token_id": "stop_token_ids",
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
}


def trl_rollout(fleet: Fleet, *, sleep: bool = False) -> Callable[[list[Any], Any], dict[str, Any]]:
    """Make a `rollout_func` for TRL's `GRPOTrainer` that generates on a fleet (docs/rl.md).

    It gives the fleet the trainer's weights whenever they have changed, and takes the sampling
    settings from the trainer's config. Seeds follow from the config's `seed` and the step.

    Args:
        fleet: A fleet of the model that is trained. The caller closes it.
        sleep: Keep the fleet asleep between rollouts, for a trainer on the same GPUs.

    Returns:
        A function for `rollout_func`. It raises UsageError for a trainer with several processes,
        tools or `use_vllm`, and otherwise what `Fleet.update_weights` and `generate` raise.

    Example:
        >>> rollout = abreast.trl_rollout(fleet)
        >>> trainer = trl.GRPOTrainer(model, reward, train_dataset=rows, rollout_func=rollout)
    """
    if not isinstance(fleet, Fleet):
        raise UsageError(f"trl_rollout takes a Fleet, such as abreast.Fleet({fleet!r:.80})")
    return _Rollout(fleet, sleep)


class _Rollout:
    def __init__(self, fleet: Fleet, sleep: bool) -> None:
        self._fleet, self._sleeps = fleet, sleep
        self._pushed: tuple[object, ...] = ()
        self._calls: Counter[tuple[int, bool]] = Counter()  # by step, and whether in training

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        _check(trainer)
        sampling = _sampling(trainer)
        native = self._is_native
        self._push_weights(trainer)
        # An outside engine's logprobs are before temperature, and TRL can do without any.
        with_logprobs = native or sampling["temperature"] == 1
        sampling["logprobs"] = 0 if with_logprobs else None
        seeds = self._seeds(trainer, len(prompts))
        requests = [
            _request(prompt, trainer, Sampling(**sampling, seed=seed), native)
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        replies = self._fleet.generate(requests)
        if self._sleeps:
            self._fleet.sleep()
        logprobs = [[one.logprob for one in reply.logprobs] for reply in replies]
        return {
            "prompt_ids": list(map(_prompt_ids, requests, replies)),
            "completion_ids": [reply.token_ids for reply in replies],
            "logprobs": logprobs if with_logprobs else None,
        }

    @cached_property
    def _is_native(self) -> bool:
        """Asked once, because after each update `info` would hash the new weights."""
        return capabilities(blocking.run(self._fleet.info()).engine).native

    def _push_weights(self, trainer: Any) -> None:
        if self._sleeps:
            from accelerate.utils.memory import clear_device_cache

            clear_device_cache()
        # A tensor counts its changes. Loading the best checkpoint changes it within one step.
        changes = sum(weight._version for weight in trainer.model.parameters())
        state = id(trainer.model), trainer.state.global_step, changes
        if (*state, self._fleet.updated_weights) != self._pushed:
            self._fleet.update_weights(trainer.model, trainer.state.global_step)
            self._pushed = *state, self._fleet.updated_weights
        self._fleet.wake()

    def _seeds(self, trainer: Any, count: int) -> list[int]:
        """One for each rollout. They do not depend on earlier steps, so a resumed run has them."""
        when = trainer.state.global_step, trainer.model.training
        self._calls = Counter({key: n for key, n in self._calls.items() if key[0] == when[0]})
        self._calls[when] += 1
        call = f"{when}/{self._calls[when]}"
        return [sample_seed(trainer.args.seed, call, index) for index in range(count)]


def _check(trainer: Any) -> None:
    if (processes := trainer.accelerator.num_processes) > 1:
        raise UsageError(
            f"trl_rollout does not support several trainer ranks, and this trainer has {processes}:"
            " train in one process, and give the other GPUs to the fleet"
        )
    if trainer.args.use_vllm:
        raise UsageError("with trl_rollout the fleet generates, so set use_vllm=False")
    if getattr(trainer, "tools", None) or getattr(trainer, "environment_factories", None):
        raise UsageError("trl_rollout generates one turn, so it takes no tools or environments")


def _sampling(trainer: Any) -> dict[str, Any]:
    """The fields of `Sampling`. A reply ends where the trainer thinks that it does."""
    args = trainer.args
    given = {name: getattr(args, name, None) for name in _OPTIONS} | {
        "max_new_tokens": args.max_completion_length,
        "eos_token_id": trainer.eos_token_ids,
        **(args.generation_kwargs or {}),
    }
    for name in given.keys() - _OPTIONS.keys():
        raise UsageError(
            f"trl_rollout takes {', '.join(_OPTIONS)} in generation_kwargs, not {name}"
        )
    fields = {_OPTIONS[name]: value for name, value in given.items() if value is not None}
    ends = fields.get("stop_token_ids", ())
    fields |= {"stop_token_ids": (ends,) if isinstance(ends, int) else tuple(ends)}
    fields |= {"top_k": max(0, fields.get("top_k", 0)), "ignore_eos": True}
    # The trainer could not read a completion that holds the placeholder of an image.
    if (image_token := getattr(trainer.model.config, "image_token_id", None)) is not None:
        fields["logit_bias"] = {image_token: -100}
    try:
        Sampling(**fields)
    except RequestError as error:
        raise UsageError(f"bad sampling setting in the trainer's config: {error}") from None
    return fields


def _request(prompt: Any, trainer: Any, sampling: Sampling, tempered: bool) -> Request:
    """A prompt without images is tokenized by the trainer, whose template may be its own."""
    processor, options = trainer.processing_class, trainer.chat_template_kwargs or {}
    if isinstance(prompt, str):
        [ids] = processor(text=[prompt], return_tensors=None)["input_ids"]
        return Request(prompt=ids, sampling=sampling, tempered_logprobs=tempered)
    messages, images = _split_images(prompt)
    if images or hasattr(processor, "image_processor"):
        return Request(
            messages=messages,
            images=images,
            sampling=sampling,
            chat_template_kwargs=options,
            return_prompt_token_ids=True,
            tempered_logprobs=tempered,
        )
    tokenized = processor.apply_chat_template(
        prompt,
        chat_template=trainer.chat_template,
        add_generation_prompt=True,
        return_dict=True,
        **options,
    )
    return Request(prompt=tokenized["input_ids"], sampling=sampling, tempered_logprobs=tempered)


def _split_images(turns: list[Message]) -> tuple[list[Message], tuple[bytes, ...]]:
    """TRL puts PIL images into the parts of its turns."""
    images = []

    def part_without_image(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] != "image":
            return {"type": "text", "text": part["text"]}
        part["image"].convert("RGB").save(file := io.BytesIO(), "PNG", compress_level=1)
        images.append(file.getvalue())
        return {"type": "image"}

    messages = [
        turn | {"content": list(map(part_without_image, turn["content"]))}
        if isinstance(turn["content"], list)
        else turn
        for turn in turns
    ]
    return messages, tuple(images)


def _prompt_ids(request: Request, reply: Chunk) -> list[int]:
    ids = request.prompt if isinstance(request.prompt, list) else reply.prompt_token_ids
    if not (ids and reply.token_ids):
        raise UsageError("this engine's replies lack the token ids that a trainer needs")
    return ids
