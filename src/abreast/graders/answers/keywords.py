"""A quick test for words, which spares most text a search with a slow pattern."""

from string import ascii_letters

from abreast.graders.answers.normalize import has_other_letters

# Puts letters in lower case, and a space in the place of anything else.
_ONLY_LETTERS = bytes(byte | 32 if chr(byte) in ascii_letters else 32 for byte in range(256))


def keywords(*phrases: str) -> frozenset[bytes]:
    """The words of those phrases that are in ASCII, in the form that `may_have` takes."""
    return frozenset(_words(" ".join(filter(str.isascii, phrases))))


def may_have(text: str, wanted: frozenset[bytes]) -> bool:
    """False if the text surely has none of the words. Text in another alphabet may have any."""
    return not wanted.isdisjoint(_words(text)) or has_other_letters(text)


def _words(text: str) -> list[bytes]:
    return text.encode(errors="replace").translate(_ONLY_LETTERS).split()
