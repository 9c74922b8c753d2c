"""Fonts that show signs in the place of letters: in Symbol, "mg" reads as micrograms."""

from string import ascii_letters

from agentdb.search.formats.shown import box

_GREEK = "αβχδεφγηιϕκλμνοπθρστυϖωξψζΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ"
_SIGNS = {
    "Symbol": {
        **{sign: sign for sign in "0123456789!#%&()*+,-./:;<=>?[]_{|}"},
        **dict(zip(ascii_letters, _GREEK, strict=True)),
        **dict(zip("£¥®°±³´·¸¹»", "≤∞→°±≥×•÷≠≈", strict=True)),  # noqa: RUF001
    },
    "Wingdings": {
        **dict.fromkeys("\xa8opqr", box(is_ticked=False)),
        **dict.fromkeys("\xfe\xfdx", box(is_ticked=True)),
        "\xfc": "\u2713",
        "\xfb": "\u2717",
        "\xe0": "\u2192",
    },
}


def in_font(text: str, font: str | None) -> str:
    """A sign that is unknown becomes U+FFFD. Each is stored as a byte, or as that plus 0xF000."""
    if not font or not (font == "Symbol" or font.startswith(("Wingdings", "Webdings"))):
        return text
    signs = _SIGNS.get(font, {})
    stored = (chr(ord(sign) - 0xF000) if "\uf000" <= sign <= "\uf0ff" else sign for sign in text)
    return "".join(s if s.isspace() or s > "\xff" else signs.get(s, "\ufffd") for s in stored)
