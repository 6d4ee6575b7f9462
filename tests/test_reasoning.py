"""Reasoning in each model family's format, with special tokens and with them skipped."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from abreast.engine.vocabulary import Vocabulary
from abreast.reasoning import after_prompt, strip_reasoning, unstripped_answer

FORMATS = {
    "Qwen": ("<think>\n", "\n</think>\n\n", "<|im_end|>\n<|endoftext|>"),
    "DeepSeek": ("<think>", "</think>", "<\uff5cend▁of▁sentence\uff5c>"),
    "EXAONE": ("<thought>\n", "\n</thought>\n\n", "<|endoftext|>"),
    "Seed": ("<seed:think>", "</seed:think>", "<|endoftext|>"),
    "Kimi": ("◁think▷", "◁/think▷", "<|im_end|>"),
    "Mistral": ("[THINK]", "[/THINK]", "</s>"),
    "gpt-oss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|return|>",
    ),
    "gpt-oss, constrained": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>",
        "<|return|>",
    ),
    "Gemma 4": ("<|channel>thought\n", "<channel|>", "<turn|>"),
}
SPECIAL = """<|im_end|> <|endoftext|> <\uff5cend▁of▁sentence\uff5c> [THINK] [/THINK] </s>
    <|channel|> <|message|> <|end|> <|start|> <|return|> <|constrain|> <|channel> <channel|>
    <turn|>"""


@pytest.fixture(scope="module")
def through_the_engine():
    """A function that gives a reply's text as the builtin engine does, without special tokens."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL.split())
    lookup = Vocabulary(tokenizer).lookup(skip_special=True)
    return lambda text: b"".join(map(lookup, tokenizer.encode(text).ids)).decode()


@pytest.mark.parametrize("name", FORMATS)
def test_only_what_follows_ended_reasoning_is_left(name, through_the_engine):
    opening, closing, end = FORMATS[name]
    for decode in (str, through_the_engine):
        assert strip_reasoning(decode(f"{opening}It is 7.{closing}It is 9.{end}")) == "It is 9."
        assert strip_reasoning(decode(f"{opening}It is 7.{end}")) == ""
        assert strip_reasoning(decode(f"{opening}It is 7.{closing}")) == ""
    assert through_the_engine(f"It is 9.{end}").strip() == "It is 9."


@pytest.mark.parametrize("name", FORMATS)
def test_a_prompt_may_open_the_reasoning(name):
    opening, closing, _ = FORMATS[name]
    assert strip_reasoning(after_prompt(f"Why?{opening}", "It is 7.")) == ""
    assert strip_reasoning(after_prompt(f"Why?{opening}", f"7?{closing}9")) == "9"
    assert strip_reasoning(after_prompt(f"Why?{opening}{closing}", "9")) == "9"


@pytest.mark.parametrize(
    ("text", "cut", "left"),
    [
        ("analysisIt is 7.assistantfinalIt is 9.", False, "It is 9."),
        ("analysiswe need 7.assistantfinal9", False, "9"),
        ("analysisIt is 7.", False, ""),
        ("analysis shows 9", False, "analysis shows 9"),
        ("thought\nIt is 7.", True, ""),
        ("<think>a</think>9<think>or is it", False, ""),
        ("<think>a</think>7<think>b</think>9", False, "9"),
        ("9<reasoning>because</reasoning>", False, "9"),
        ("7</think>", False, ""),
        ("<|begin_of_box|>9<|end_of_box|><|user|>", False, "<|begin_of_box|>9<|end_of_box|>"),
    ],
)
def test_other_shapes_of_reply(text, cut, left):
    assert strip_reasoning(text, cut) == left


def test_a_reply_without_reasoning_can_keep_its_whitespace_but_not_its_end_token():
    assert unstripped_answer("\n  return 1\n<|im_end|>") == "\n  return 1\n"
    assert unstripped_answer("<think>a</think>\n\nb\n") == "b"
