"""Tell whether two texts can be compared word by word."""

import re
import unicodedata
from collections import Counter

from agentdb.base.words import content_words, words

_SAMPLE_CHARS = 2000
_ENOUGH_WORDS = 5  # with fewer, statistics on letters take much English for something else
# Words with which people speak of themselves in Latin script, and which are rare in English.
_NOT_ENGLISH = frozenset(
    re.findall(
        r"\w+",
        "ich bin habe ein eine einen mein meine ist und nicht der das wir gern "
        "je suis ai mon une le les des du est et pas nous aime "
        "yo soy estoy tengo mi mis un una el la los las de del que es por para con muy gusta "
        "eu sou estou tenho meu minha um uma em gosto io sono ho mio mia il di che piace "
        "ik heb een mijn het niet jag jeg har och og inte ikke en ett "
        "jestem nie jest jsem olen sunt sam bir benim saya aku punya dan tidak ako ang",
    )
)


def in_other_languages(first: str, second: str) -> bool:
    """A guess, which takes a text for English until it gives a sign of another language."""
    one, other = (_language_of(text[:_SAMPLE_CHARS]) for text in (first, second))
    return bool(one and other) and one != other


def _language_of(text: str) -> str | None:
    """Or else its script, which tells more of a short text."""
    names = (unicodedata.name(sign, " ").split(" ")[0] for sign in text if sign.isalpha())
    scripts = Counter(
        "CJK" if name.startswith(("HIRAGANA", "KATAKANA")) else name for name in names
    )
    if not scripts:
        return None
    if others := [(count, script) for script, count in scripts.items() if script != "LATIN"]:
        count, script = max(others)
        if 4 * count > scripts["LATIN"]:
            return script
    found = words(text)
    english = len(found) - len(content_words(text))
    foreign = sum(word in _NOT_ENGLISH or not word.isascii() for word in found)
    if not (foreign >= max(english, 1) or (len(found) >= _ENOUGH_WORDS and not english)):
        return "en"
    import chardet

    return "en" if chardet.detect(text.encode())["language"] == "en" else "LATIN"
