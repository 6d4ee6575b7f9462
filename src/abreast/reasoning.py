"""What reasoning looks like in a reply, and the tokens that end a reply."""

import re

# The markers that we write ourselves, around reasoning that came without any.
OPEN, CLOSE = "<think>", "</think>"

# Each format's opening and closing marker. The first is Qwen's and DeepSeek's.
MARKERS = {
    OPEN: CLOSE,
    "<thinking>": "</thinking>",
    "<reasoning>": "</reasoning>",
    "<thought>": "</thought>",  # EXAONE
    "<seed:think>": "</seed:think>",
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThinker, Sky-T1
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command A
    "◁think▷": "◁/think▷",  # Kimi
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|channel|>analysis": "<|channel|>final",  # gpt-oss
}
# One pattern for each first character, to which the regex engine can then skip quickly.
_PATTERNS = {
    first: re.compile(
        "|".join(re.escape(m) for m in (*MARKERS, *MARKERS.values()) if m[0] == first)
    )
    for first in {marker[0] for marker in MARKERS}
}
_MESSAGE = "<|message|>"  # ends the header of a gpt-oss channel
_HEADER = re.compile(  # what some formats put between the reasoning and the answer
    rf"[^<]{{0,20}}(?:<\|constrain\|>[^<]{{0,20}})?{re.escape(_MESSAGE)}"
    r"|\s*<\|(?:begin_of_solution|START_RESPONSE)\|>"
)

# What is left of the markers once another program has skipped special tokens.
_BARE_GPT_OSS = re.compile(r"analysis(?=[^\sa-z.,:;-])|analysis(?=.*assistantfinal)", re.DOTALL)
_BARE_GEMMA = "thought\n"

SPECIAL_TOKEN = (
    r"<[|｜](?!(?:begin|end)_of_box|message\|)[^<>\s]{1,40}[|｜]>"  # noqa: RUF001
    r"|</?s>|<\|turn>|<turn\|>|\[\|endofturn\|\]"
    r"|<(?:bos|eos|pad|seed:eos|(?:start|end)_of_(?:turn|utterance))>|\[EOS\]|\[/?INST\]"
)
_LAST_TOKEN = re.compile(rf"(?:{SPECIAL_TOKEN})\Z")
_MAX_TOKEN_CHARS = 44


def strip_reasoning(text: str, cut: bool = False) -> str:
    """The reply without its reasoning and end tokens. It is empty if the reasoning never ended.

    `cut` says that the output budget ended the reply.
    """
    text = strip_end_tokens(text).strip()
    markers = _markers(text)
    if not markers:
        return _after_bare_markers(text, cut)
    if markers[-1][0] in MARKERS:
        return ""
    after = text[markers[-1].end() :]
    if header := _HEADER.match(after):
        after = after[header.end() :]
    # Some prompts ask for the answer first, and the reasoning after it.
    return after.strip() or (text[: markers[0].start()].strip() if markers[0][0] in MARKERS else "")


def unstripped_answer(text: str, cut: bool = False) -> str:
    """Like `strip_reasoning`, but a reply with no reasoning keeps the whitespace around it."""
    answer, text = strip_reasoning(text, cut), strip_end_tokens(text)
    return text if answer == text.strip() else answer


def strip_end_tokens(text: str) -> str:
    """The text without the special tokens at its end, such as `<|im_end|>`."""
    end = position = len(text)
    while position:
        if text[position - 1].isspace():
            position -= 1
        elif text[position - 1] in ">]" and (
            token := _LAST_TOKEN.search(text, max(0, position - _MAX_TOKEN_CHARS), position)
        ):
            end = position = token.start()
        else:
            break
    return text[:end]


def effort_options(effort: str) -> dict[str, str | bool]:
    """The chat template's options for a reasoning effort. A template reads one or the other."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


def has_markers(text: str) -> bool:
    """Whether the text opens or closes reasoning anywhere."""
    return bool(_markers(text))


def opens_reasoning(prompt: str) -> bool:
    """Whether a prompt ends with an opening marker, so that its reply begins inside reasoning."""
    return prompt.rstrip().removesuffix(_MESSAGE).endswith(tuple(MARKERS))


def with_opening(text: str) -> str:
    """A reply that began inside reasoning, with an opening marker if it has no marker at all."""
    return text if has_markers(text) else OPEN + text


def after_prompt(prompt: str, text: str) -> str:
    """A reply, with an opening marker if its prompt opened reasoning that it never closed."""
    return with_opening(text) if opens_reasoning(prompt) else text


def is_marker_token(token: str) -> bool:
    """Whether a special token is part of a marker, so that a reply's text must keep it."""
    markers = (*MARKERS, *MARKERS.values(), _MESSAGE)
    return token.endswith((">", "]")) and any(marker.startswith(token) for marker in markers)


def _markers(text: str) -> list[re.Match[str]]:
    found: list[re.Match[str]] = []
    for first in _PATTERNS:
        if first in text:
            found += _PATTERNS[first].finditer(text)
    return sorted(found, key=re.Match.start) if found else found


def _after_bare_markers(text: str, cut: bool) -> str:
    if text.startswith("analysis") and _BARE_GPT_OSS.match(text):
        _, closed, answer = text.rpartition("assistantfinal")
        return answer.strip() if closed else ""
    if text.startswith(_BARE_GEMMA):  # nothing shows where its reasoning ends
        return "" if cut else text.removeprefix(_BARE_GEMMA).strip()
    return text
