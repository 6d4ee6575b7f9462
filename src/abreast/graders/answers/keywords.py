"""A quick test for words, which spares most text a search with a slow pattern."""

from string import ascii_letters

from abreast.graders.answers.normalize import has_other_letters

# Puts letters in lower case, and a space in the place of anything else.
_ONLY_LETTERS = bytes(byte | 32 if chr(byte) in ascii_letters else 32 for byte in range(256))


class Keywords:
    """Phrases that a text may have if it has all the words of one, in any order.

    Only those in ASCII are kept, because text in another alphabet is taken to have any.
    """

    def __init__(self, *phrases: str) -> None:
        self._by_last_word: dict[bytes, list[set[bytes]]] = {}
        for words in map(_words, filter(str.isascii, phrases)):
            self._by_last_word.setdefault(words[-1], []).append(set(words))
        self._last_words = frozenset(self._by_last_word)

    def may_be_in(self, text: str) -> bool:
        """False if the text surely has none of the phrases."""
        words = _words(text)
        if not self._last_words.isdisjoint(words):
            for last in self._last_words.intersection(present := set(words)):
                if any(map(present.issuperset, self._by_last_word[last])):
                    return True
        return not text.isascii() and has_other_letters(text)


def _words(text: str) -> list[bytes]:
    return text.encode("ascii", "replace").translate(_ONLY_LETTERS).split()
