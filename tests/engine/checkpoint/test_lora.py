"""Adapters that the real peft has saved, against the model that was trained."""

import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf

from abreast.checkpoint_files import locate
from abreast.engine.checkpoint import load_tokenizer
from abreast.engine.inputs.prompt_builder import PromptBuilder
from abreast.engine.referee import Referee
from abreast.engine_settings import EngineSettings
from abreast.errors import UsageError
from abreast.model import complete
from tests.engine import tiny
from tests.engine.checkpoint.saving import CHATML, HELLO, edit, load, tokenizer_with
from tests.engine.driving import chat, running

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ENDS = ["embed_tokens", "lm_head"]


def train(base, adapter, size=None, auto=hf.AutoModelForCausalLM, save=(), **options):
    """Saves an adapter whose every trainable weight has moved, and returns the trained model."""
    torch.manual_seed(0)
    model = auto.from_pretrained(str(base))
    if size:
        model.resize_token_embeddings(size, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": ["q_proj"], **options}))
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(adapter, **dict(save))
    return model.eval()


def tie(folder):
    config = tiny.text_config("llama", tie_word_embeddings=True)()
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


@torch.no_grad()
def assert_same_logits(checkpoint, trained):
    ids = torch.arange(checkpoint.vocabulary_size)[None, -30:]
    torch.testing.assert_close(checkpoint.model(ids).logits, trained(ids).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (None, {"target_modules": "all-linear", "use_dora": True}),
        (None, {"target_modules": ["lm_head"]}),
        (None, {"target_modules": ["embed_tokens"]}),
        (None, {"target_modules": ENDS}),
        (None, {"trainable_token_indices": [300, 319]}),
        (322, {}),
        (322, {"target_modules": ENDS}),
        (322, {"modules_to_save": ENDS}),
        (322, {"modules_to_save": ["embed_tokens"]}),
        (322, {"trainable_token_indices": [320, 321]}),
        (384, {"modules_to_save": ENDS}),  # padded to a multiple of 64
        (316, {"modules_to_save": ENDS}),  # cut to the tokenizer's length, as happens to Qwen
    ],
    ids=str,
)
def test_the_merged_model_is_the_trained_one(folder, tmp_path, tied, size, options):
    if tied:
        tie(folder)
    trained = train(folder, tmp_path / "adapter", size, **options)
    checkpoint = load(folder, lora=str(tmp_path / "adapter"))
    assert checkpoint.vocabulary_size == (size or tiny.VOCABULARY)
    assert_same_logits(checkpoint, trained)


@pytest.mark.parametrize("as_model", [False, True])
async def test_an_adapter_brings_its_tokens_template_and_end_of_turn(folder, tmp_path, as_model):
    adapter = tmp_path / "adapter"
    tokenizer = tokenizer_with(CHATML, "<|im_start|>", "<|im_end|>", size=tiny.VOCABULARY)
    trained = train(folder, adapter, len(tokenizer), modules_to_save=ENDS)
    tokenizer.save_pretrained(adapter)
    names = {"model": str(adapter)} if as_model else {"model": str(folder), "lora": str(adapter)}
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    expected = trained.generate(**prompt, max_new_tokens=8, eos_token_id=None)[0].tolist()
    request = chat("Hello", max_tokens=8, ignore_eos=True)
    async with running(**names) as engine:
        ids, reply = await engine.tokenize(request), await complete(engine, request)
        info = await engine.info()
    assert ids + reply.token_ids == expected
    assert info.exact and info.corrections["end_of_turn"] == "<|im_end|>"
    assert info.corrections["chat_template"] == info.corrections["tokenizer"] == "the adapter's"

    settings = EngineSettings(**names, device="cpu", dtype="float32")
    referee = Referee(settings)
    assert referee.prompt_ids(request) == ids and 321 in referee.eos
    assert referee.read(request, reply.token_ids).ids[:, 0].tolist() == reply.token_ids
    for_harness = load_tokenizer(locate(**names), trust_remote_code=False)
    assert for_harness.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"] == ids


def test_a_copy_of_the_base_tokenizer_is_no_correction(folder, tmp_path):
    train(folder, tmp_path / "adapter")
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, padding_side="left", pad_token="</s>")
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert load(tmp_path / "adapter").findings == load(folder).findings


def test_a_template_alone_or_a_tokenizer_without_one(folder, tmp_path):
    adapter = tmp_path / "adapter"
    train(folder, adapter)
    (adapter / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    assert load(adapter).template.render(HELLO, {}) == "Q: Hello"
    (adapter / "chat_template.jinja").unlink()
    tokenizer_with(None).save_pretrained(adapter)
    (adapter / "tokenizer_config.json").unlink()
    checkpoint = load(adapter)
    assert checkpoint.template.render(HELLO, {}) == "<s>user: Hello;assistant:"
    assert checkpoint.tokenizer.bos_token == "<s>"


def test_adapters_stack_and_may_lie_beside_a_config_or_their_base(folder, tmp_path):
    first = train(folder, tmp_path / "first")
    shutil.copy(folder / "config.json", tmp_path / "first")  # as axolotl saves it
    assert_same_logits(load(tmp_path / "first"), first)
    both = shutil.copytree(folder, tmp_path / "both")
    assert_same_logits(load(shutil.copytree(tmp_path / "first", both, dirs_exist_ok=True)), first)
    first.merge_and_unload().save_pretrained(tmp_path / "merged")
    second = train(tmp_path / "merged", tmp_path / "second", target_modules=["up_proj"])
    assert_same_logits(load(tmp_path / "first", lora=str(tmp_path / "second")), second)


def test_a_vision_adapter_brings_its_processor(folder_of, tmp_path):
    train(folder_of("smolvlm"), tmp_path, auto=hf.AutoModelForImageTextToText)
    processor = hf.AutoProcessor.from_pretrained(folder_of("smolvlm"))
    processor.save_pretrained(tmp_path)
    assert not load(tmp_path).findings.notes
    processor.image_processor.do_image_splitting = False
    processor.chat_template = "Look. " + processor.chat_template
    processor.save_pretrained(tmp_path)
    checkpoint = load(tmp_path)
    prompts = PromptBuilder(checkpoint, EngineSettings(model=str(tmp_path)), paged=True)
    ids = prompts.prepare(chat("Hi", tiny.picture(0))).ids
    assert checkpoint.vocabulary.text(ids).startswith("Look. ")
    assert ids.count(tiny.ID["<image>"]) == 16
    assert {"chat_template", "image_processor"} <= checkpoint.findings.corrections.keys()


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("trainable tokens", {"target_modules": ["lm_head"], "trainable_token_indices": [5]}),
        ("reward model", {"task_type": "SEQ_CLS", "auto": hf.AutoModelForSequenceClassification}),
        (
            "adds 2 tokens, but lacks their embeddings",
            {"size": 322, "target_modules": ENDS, "save": {"save_embedding_layers": False}},
        ),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(folder, tmp_path, message, options):
    tie(folder)
    train(folder, tmp_path / "adapter", **options)
    with pytest.raises(UsageError, match=f"LoRA adapter.*{message}"):
        load(folder, lora=str(tmp_path / "adapter"))


def test_an_adapter_for_another_model_is_refused(folder, tmp_path):
    train(folder, tmp_path / "adapter")
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    weights = safetensors.torch.load_file(file)
    renamed = {name.replace("layers.1.", "blocks.1."): one for name, one in weights.items()}
    safetensors.torch.save_file(renamed, file)
    with pytest.raises(UsageError, match=r"LoRA adapter.*no place for 2 of its weights"):
        load(folder, lora=str(tmp_path / "adapter"))
    edit(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path="/elsewhere/base")
    with pytest.raises(UsageError, match=r"give its base model as MODEL.*/elsewhere/base"):
        load(tmp_path / "adapter")


def test_an_untrained_adapter_gets_a_note_and_an_empty_one_is_refused(folder, tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    assert "is all zeros" in load(tmp_path / "adapter").findings.notes[0]
    safetensors.torch.save_file({}, tmp_path / "adapter" / "adapter_model.safetensors")
    with pytest.raises(UsageError, match=r"LoRA adapter.*holds no weights"):
        load(tmp_path / "adapter")


def test_an_adapter_that_verl_left_in_a_subfolder_is_named_until_it_is_given(folder, monkeypatch):
    trained = train(folder, folder / "lora_adapter")
    (note,) = load(folder).findings.notes
    assert note.endswith(f"--lora {folder / 'lora_adapter'}")
    monkeypatch.chdir(folder)
    checkpoint = load(folder, lora="lora_adapter")
    assert not checkpoint.findings.notes
    assert_same_logits(checkpoint, trained)


def test_an_adapter_that_verl_saved_without_its_alpha_is_refused(folder, tmp_path):
    train(folder, tmp_path / "adapter")
    edit(tmp_path / "adapter" / "adapter_config.json", lora_alpha=0)
    with pytest.raises(UsageError, match=r"LoRA adapter.*lora_alpha is 0"):
        load(folder, lora=str(tmp_path / "adapter"))


def test_an_adapter_whose_training_diverged_is_refused_by_name(folder, tmp_path):
    model = train(folder, tmp_path / "adapter")
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data.fill_(torch.nan)
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(UsageError, match=r"q_proj.weight of .*/adapter holds NaN"):
        load(tmp_path / "adapter")
