"""What users and trainers leave in config.json, such as RoPE scaling."""

import json
import shutil

import pytest

from abreast.errors import UsageError
from abreast.model import complete
from tests.engine.checkpoint.saving import edit, load
from tests.engine.driving import Reference, chat, running


@pytest.mark.parametrize(
    ("scaling", "default", "longest"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}, 400, 400),
        ({"type": "yarn", "factor": 4.0}, 400, 400),
        ({"type": "linear", "factor": 2.0}, 100, 200),
        ({"type": "dynamic", "factor": 4.0}, 100, 400),
        (None, 100, 100),
    ],
)
def test_scaling_lengthens_the_context_and_keeps_theta(folder, scaling, default, longest):
    saved = {"rope_type": "default", "rope_theta": 1e6}
    edit(folder / "config.json", max_position_embeddings=100, rope_parameters=saved)
    edit(folder / "config.json", rope_scaling=scaling)
    checkpoint = load(folder)
    assert (checkpoint.context, checkpoint.longest_context) == (default, longest)
    rotary = checkpoint.model.model.rotary_emb
    assert rotary.config.rope_parameters["rope_theta"] == 1e6
    assert rotary.rope_type == (scaling.get("type", "yarn") if scaling else "default")
    assert ("rope" in checkpoint.findings.corrections) == bool(scaling)


def test_an_unknown_type_of_scaling_is_refused_with_the_known_ones(folder):
    edit(folder / "config.json", rope_scaling={"type": "ntk", "factor": 2.0})
    with pytest.raises(UsageError, match=r"RoPE scaling of the type 'ntk'.*dynamic.*yarn"):
        load(folder)


def test_a_config_in_the_older_form_needs_no_correction(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0}}
    (folder / "config.json").write_text(json.dumps(config))
    checkpoint = load(folder)
    assert checkpoint.text_config.rope_parameters["rope_theta"] == 1e6
    assert not checkpoint.findings.notes


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_scaling_in_a_vision_config_reaches_the_decoder_or_is_refused(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("qwen3_vl"), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    yarn, linear = ({"rope_scaling": {"type": kind, "factor": 2.0}} for kind in ("yarn", "linear"))
    for kind, changes in [("linear", linear), ("yarn", {"text_config": text | yarn})]:
        edit(folder / "config.json", **({"rope_scaling": None} | changes))
        checkpoint = load(folder)
        rotary = checkpoint.model.get_decoder().rotary_emb
        assert (rotary.rope_type, rotary.mrope_section) == (kind, [6, 5, 5])
        assert checkpoint.longest_context == 2 * 16384
    edit(folder / "config.json", **yarn)
    with pytest.raises(UsageError, match="rope_scaling belongs inside text_config"):
        load(folder)


async def test_dynamic_scaling_gives_the_tokens_of_a_fresh_generate(folder):
    scaling = {"type": "dynamic", "factor": 4.0}
    edit(folder / "config.json", max_position_embeddings=64, rope_scaling=scaling)
    # The longest comes first, since transformers would keep its frequencies for the next.
    requests = [chat("word " * words, max_tokens=16, ignore_eos=True) for words in (40, 12, 7)]
    async with running(str(folder), max_context=256) as engine:
        replies = [await complete(engine, request) for request in requests]
        assert "change beyond 64 tokens" in (await engine.info()).notes[0]
    for request, reply in zip(requests, replies, strict=True):
        assert reply.token_ids == Reference(folder).generate(request, eos_token_id=None)
    with pytest.raises(UsageError, match="has a context of 256"):
        async with running(str(folder), max_context=257):
            pass


async def test_a_mixture_that_was_saved_with_its_router_loss_on_is_batched(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("qwen3_moe"), tmp_path / "model")
    edit(folder / "config.json", output_router_logits=True)
    async with running(str(folder)) as engine:
        assert (await engine.info()).exact
