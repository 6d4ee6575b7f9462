"""Gives one spelling to what replies write in many: digits, punctuation, spaces and markup."""
# ruff: noqa: RUF001

import re
import unicodedata
from functools import lru_cache

_PUNCTUATION = str.maketrans(
    dict.fromkeys("\u200b\u200c\u200d\u200e\u200f\u2060\ufeff\u00ad\ufe0f", "")
    | dict.fromkeys("−–‐‑", "-")
    | dict.fromkeys("“”„«»「」", '"')
    | dict.fromkeys("‘’", "'")
    | dict.fromkeys("。।", ". ")
    | dict.fromkeys("、،", ", ")
    | {"【": "[", "】": "]", "º": "°", "⁄": "/", "٫": ".", "٬": ",", "٪": "%"}
)
_ASCII = bytes(range(128))
_RAISED_OR_FRACTION = re.compile(r"[²³¹⁰-₟¼-¾⅐-⅞]")  # NFKC would turn 3½ into 31/2, and 5² into 52
_MARKUP = re.compile(
    r"<(?:\|(begin|end)_of_box\|>|/?(b|strong|u|em)>|/?solution>|<[\d(.-][^<>\n]{0,200}>>)"
)
EMOJI = "✅✔✓☑👉➡🎯🎉"  # with which chat models point at their answer
_TEXT_COMMAND = re.compile(
    r"\\\\?(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf|tt|bb|cal)|mbox|boldsymbol|bm|bold"
    r"|underline|emph|operatorname|(?:text)?color\{\w+\}) ?\{([^{}]*)\}"
)
_LATEX_SPACE = re.compile(r"\\(?<!\\\\)(?:[,;:! ]|q?quad\b|displaystyle\b|(?:bf|rm|it|[lL]arge)\b)")
_WRAPPED = re.compile(
    r"\$\$?([^$]+)\$\$?|\\[(\[]((?:(?!\\[)\]]).)++)\\[)\]]|__?([^_]+)__?"
    r"|\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}",
    re.DOTALL,
)


def normalize(text: str) -> str:
    r"""The text with ASCII digits and punctuation, `**` for bold, and `\boxed{}` for GLM's boxes.

    GSM8K's calculator notes, such as `<<3*4=12>>`, are dropped.
    """
    if not text.isascii():
        for character in set(non_ascii(text)):
            if (usual := _usual_spelling(character)) != character:
                text = text.replace(character, usual)
        text = unicodedata.normalize("NFC", text)
    if "[ANSWER]" in text:
        text = text.replace("[ANSWER]", "<answer>").replace("[/ANSWER]", "</answer>")
    if "\r" in text:
        text = text.replace("\r\n", "\n")
    return (_MARKUP.sub(_as_markup, text) if "<" in text else text).strip()


def non_ascii(text: str) -> str:
    """The text's characters outside ASCII. Going through bytes is far faster than a loop."""
    return text.encode(errors="ignore").translate(None, _ASCII).decode()


def has_other_letters(text: str) -> bool:
    """Whether the text has letters outside ASCII. Without any, most languages can be ruled out."""
    return not text.isascii() and any(map(str.isalpha, non_ascii(text)))


def lower_case(text: str) -> str:
    """Lower case with every position kept. Only this one letter would become two."""
    return text.replace("İ", "i").lower()


def without_latex_styles(text: str) -> str:
    r"""The text with `\text{}`, `\mathbf{}` and the like unwrapped, and with plain spaces."""
    if "\\" not in text:
        return text
    for _ in range(3):  # they may be nested
        text, count = _TEXT_COMMAND.subn(r"\1", text)
        if not count:
            break
    return _LATEX_SPACE.sub(" ", text)


def strip_markup(text: str) -> str:
    """The text without the bold marks, math delimiters and full stop around it."""
    if text.isalnum():
        return text
    text = text.strip().removesuffix(".")
    for _ in range(3):
        text = text.strip(f"*` \n{EMOJI}")
        if not (wrapped := _WRAPPED.fullmatch(text)):
            break
        text = wrapped[wrapped.lastindex or 0]
    return text.strip().removesuffix(".")


@lru_cache(maxsize=8192)
def _usual_spelling(character: str) -> str:
    if _RAISED_OR_FRACTION.match(character):
        return character
    compatible = unicodedata.normalize("NFKC", character.translate(_PUNCTUATION))
    return "".join(str(unicodedata.decimal(one, one)) for one in compatible)


def _as_markup(tag: re.Match[str]) -> str:
    if tag[1]:
        return r"\boxed{" if tag[1] == "begin" else "}"
    return "**" if tag[2] else ""
