"""The words around an answer, in the languages of MMMLU and MGSM. English is in the code too."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from abreast.graders.answers.normalize import normalize


class Language(NamedTuple):
    """Each field lists its words with `|` between them."""

    answer: str
    verb: str  # between that word and the answer. Empty where the verb comes last.
    or_: str
    and_: str
    maybe: str
    correction: str  # takes back what was said before
    not_: str = ""  # denies the value after it
    is_not: str = ""  # denies the value before it
    bound: str = ""  # makes the number after it a limit, as "at least" does
    or_more: str = ""  # makes the number before it a limit
    filler: str = ""  # may stand before an option's letter, as "therefore" and "option" do
    decimal_comma: bool = False


LANGUAGES = {
    "Arabic": Language(
        "إجابة|الإجابة|الاجابة|جواب|الجواب", "هي|هو", "أو|او", "و", "ربما", "خطأ",
        not_="ليس|ليست", filler="الخيار", bound="أكثر من|أقل من",
        or_more="أو أكثر|أو أقل|على الأقل",
    ),
    "Bengali": Language("উত্তর", "", "বা|অথবা", "এবং|ও", "হয়তো", "ভুল", is_not="নয়"),
    "Chinese": Language(
        "答案|答复|答曰|答|正确选项|正確選項|正确的选项|正確的選項",
        "是|为|為|应该是|應該是|应为|應為|应是|选|選", "或者|或|还是|還是", "和|与|與|及|以及",
        "可能|也许|也許|或许|或許", "不对|不對|错了|錯了|有误|有誤|更正|纠正|等等",
        not_="不是|不为|不為|不选|不選|排除", bound="至少|至多|最多|大于|小于|大於|小於|超过|不到",
        or_more="以上|以下|或更多|或以上",
    ),
    "French": Language(
        "réponse|option correcte|bonne option", "est|sont", "ou", "et", "peut-être",
        "erreur|en fait", not_="est pas", filler="donc|alors|la lettre", decimal_comma=True,
        bound="au moins|au plus|plus de|moins de", or_more="ou plus|ou moins",
    ),
    "German": Language(
        "antwort|richtige option", "ist|lautet|sind|beträgt", "oder", "und", "vielleicht",
        "falsch|fehler|nein", not_="nicht", filler="also|daher|somit|folglich", decimal_comma=True,
        bound="mindestens|höchstens|mehr als|weniger als", or_more="oder mehr|oder weniger",
    ),
    "Hindi": Language(
        "उत्तर|जवाब", "", "या|अथवा", "और", "शायद", "गलत", is_not="नहीं", filler="विकल्प",
        bound="कम से कम", or_more="या अधिक|से अधिक|से कम",
    ),
    "Indonesian": Language(
        "jawaban|jawabannya", "adalah|yaitu", "atau", "dan", "mungkin", "salah",
        not_="bukan", filler="pilihan|opsi", decimal_comma=True,
        bound="setidaknya|lebih dari|kurang dari", or_more="atau lebih|atau kurang",
    ),
    "Italian": Language(
        "risposta|opzione corretta", "è", "o|oppure", "e", "forse", "errore|sbagliato",
        not_="non è", filler="quindi|dunque|la lettera", decimal_comma=True,
        bound="almeno|al massimo|più di|meno di", or_more="o più|o meno",
    ),
    "Japanese": Language(
        "答え|回答|解答|正解", "は", "または|あるいは|もしくは|か", "と", "たぶん", "間違|訂正",
        is_not="ではありません|ではない", bound="少なくとも", or_more="以上|以下|未満",
    ),
    "Korean": Language(
        "정답|답변|답", "은|는", "또는|혹은|이나", "와|과|및", "아마", "틀렸|정정",
        is_not="가 아닙니다|이 아닙니다|가 아니다|이 아니다", or_more="이상|이하|미만",
    ),
    "Portuguese": Language(
        "resposta|alternativa correta|opção correta", "é", "ou", "e", "talvez", "errado|na verdade",
        not_="não é", filler="portanto|letra|a letra|alternativa|a alternativa", decimal_comma=True,
        bound="pelo menos|no máximo|mais de|menos de", or_more="ou mais|ou menos",
    ),
    "Russian": Language(
        "ответ", "это", "или|либо", "и", "возможно|может быть", "ошибка|нет",
        not_="не", filler="вариант", decimal_comma=True,
        bound="не менее|не более|больше|меньше|более|менее", or_more="или больше|или меньше",
    ),
    "Spanish": Language(
        "respuesta|opción correcta", "es", "o|u", "y", "quizás|quizá|tal vez", "perdón",
        not_="no es", filler="entonces|la letra", decimal_comma=True,
        bound="al menos|como máximo|más de|menos de", or_more="o más|o menos",
    ),
    "Swahili": Language("jibu", "ni", "au", "na", "labda", "kosa", not_="sio", filler="chaguo"),
    "Telugu": Language("సమాధానం|జవాబు", "", "లేదా", "మరియు", "బహుశా", "తప్పు", is_not="కాదు"),
    "Thai": Language("คำตอบ", "คือ", "หรือ", "และ", "อาจจะ", "ผิด", not_="ไม่ใช่", filler="ข้อ"),
    "Yoruba": Language(
        "ìdáhùn|idáhùn|idahun|àdáhùn", "ni", "tàbí|tabi", "àti|ati", "bóyá", "àṣìṣe",
        not_="kì í ṣe",
    ),
}  # fmt: skip

# The first options' letters in other scripts. Cyrillic has both look-alikes and its own.
OTHER_LETTERS = {
    mark: letter
    for marks in ("أبجد", "কখগঘ", "অবডঢ", "กขคง", "АВСД", "АБСГ")
    for mark, letter in zip(marks, "ABCD", strict=True)
}


def words(field: str, languages: Iterable[Language] = LANGUAGES.values()) -> list[str]:
    """A field's words in all these languages, normalized as replies are, the longest first."""
    found = {normalize(word) for one in languages for word in getattr(one, field).split("|")}
    return sorted(found - {""}, key=lambda word: (-len(word), word))


def any_word(field: str) -> str:
    """A regular expression for any of a field's words, whole where the script has spaces."""
    spaced = "|".join(re.escape(word) for word in words(field) if is_spaced(word))
    unspaced = "|".join(word for word in words(field) if not is_spaced(word))
    return rf"(?:(?<![^\W\d_])(?:{spaced})(?![^\W\d_])|{unspaced or '(?!)'})"


def is_spaced(word: str) -> bool:
    """Whether the word is set off by spaces. Thai and East Asian words need not be."""
    return word[0] < "\u0e00"
