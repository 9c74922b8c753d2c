"""Tell whether two texts can be compared word by word."""

from agentdb.base.words import words

_SAMPLE_CHARS = 2000


def in_other_languages(first: str, second: str) -> bool:
    """A guess. A single word in ASCII, such as "Hm", is in no language."""
    import chardet

    if any(text.isascii() and len(words(text)) < 2 for text in (first, second)):
        return False
    one, other = (chardet.detect(t[:_SAMPLE_CHARS].encode())["language"] for t in (first, second))
    return one != other
