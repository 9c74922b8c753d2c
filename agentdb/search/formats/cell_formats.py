"""Write a cell's value by its number format, as in ECMA-376, part 1, 18.8.31."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|.',
    re.IGNORECASE | re.DOTALL,
)
_OF_THE_READERS_COUNTRY = ("mm-dd-yy", "m/d/yy h:mm")  # built in, and shown in the local order
_DIGITS = ("0", "#", "?")
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)
_OF_A_DAY = {"yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "dddd": "%A", "ddd": "%a"}


def as_shown(value: object, code: str) -> str:
    """Raises ValueError for a format that it does not know."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, date | time | timedelta):
        is_local = code in _OF_THE_READERS_COUNTRY or code == "General" or "[$-F" in code.upper()
        return _in_iso(value) if is_local else _moment(value, _sections_of(code)[0])
    if not isinstance(value, int | float):
        return _as_text(str(value), _sections_of(code))
    sections, number = _sections_of(code), Decimal(f"{value:.15g}")
    if not number.is_finite() or re.search(r"\[[<>=]", code):
        raise ValueError(code)
    place = 1 if number < 0 and sections[1:] else 2 if number == 0 and sections[2:] else 0
    text = _number(abs(number), sections[place]).strip()
    return f"-{text}" if number < 0 and place == 0 and re.search("[1-9]", text) else text


@lru_cache(maxsize=256)
def _sections_of(code: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    if token[0] == "[":  # a currency, or else a colour or a language
        return token[2:-1].partition("-")[0] if token[1] == "$" else ""
    return {'"': token[1:-1], "\\": token[1:], "_": " ", "*": ""}.get(token[0], token)


def _as_text(text: str, sections: list[list[str]]) -> str:
    if not ("@" in sections[-1] or sections[3:]) or text.startswith("#"):  # as an error does
        return text
    return "".join(text if token == "@" else _literal(token) for token in sections[-1]).strip()


def _number(number: Decimal, tokens: list[str]) -> str:
    places = [at for at, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        plain = f"{number.normalize():f}" if abs(number.adjusted()) < 16 else f"{float(number):g}"
        return "".join(plain if t.lower() in ("general", "@") else _literal(t) for t in tokens)
    first, end = places[0] - (tokens[places[0] - 1 : places[0]] == ["."]), places[-1] + 1
    number *= 100 ** tokens.count("%")
    while tokens[end : end + 1] == [","]:  # in thousands
        number, tokens = number / 1000, tokens[:end] + tokens[end + 1 :]
    while "." in tokens[first + 1 : end] and tokens[(at := tokens.index(".", first) - 1)] == ",":
        number, tokens, end = number / 1000, tokens[:at] + tokens[at + 1 :], end - 1
    body = tokens[first:end]
    lead, trail = ("".join(map(_literal, side)) for side in (tokens[:first], tokens[end:]))
    if tokens[end : end + 1] == ["/"]:  # a fixed denominator
        raise ValueError(tokens)
    if "/" in body and "?" in body:
        return lead + _fraction(number, body) + trail
    if sign := next((at for at, token in enumerate(body) if token.lower() in ("e+", "e-")), 0):
        return lead + _scientific(number, body[:sign], body[sign + 1 :]) + trail
    return lead + _digits(number, body) + trail


def _scientific(number: Decimal, body: list[str], exponent: list[str]) -> str:
    """With three places before the point, the power is a multiple of three."""
    before, _, after = "".join(token for token in body if token != ",").partition(".")
    step = max(len(before), 1)
    power = number.adjusted() // step * step if number else 0
    if _EXACT.quantize(number.scaleb(-power), Decimal(1).scaleb(-len(after))) >= 10**step:
        power += step
    return f"{_digits(number.scaleb(-power), body)}E{power:+0{len(exponent) + 1}}"


def _digits(number: Decimal, body: list[str]) -> str:
    point = body.index(".") if "." in body else len(body)
    before, after = body[:point], [token for token in body[point:] if token in _DIGITS]
    rounded = _EXACT.quantize(number, Decimal(1).scaleb(-len(after)))
    whole, _, part = f"{rounded:f}".partition(".")
    whole, part = whole.lstrip("0").zfill(before.count("0")), part.rstrip("0")
    if "," in before:
        written = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    else:  # signs may stand between the digits, as in a telephone number
        left, written = list(whole), ""
        for token in reversed(before):
            written = (
                (left.pop() if left else "") if token in _DIGITS else _literal(token)
            ) + written
        written = "".join(left) + written
    part = part.ljust(after.count("0"), "0")
    return f"{written}.{part}" if part else written


def _fraction(number: Decimal, body: list[str]) -> str:
    whole = int(number) if {" ", "\\ "} & set(body) else 0
    most = 10 ** len(body[body.index("/") + 1 :]) - 1
    rest = Fraction(number - whole).limit_denominator(most)
    return str(whole + rest) if rest.denominator == 1 or not whole else f"{whole} {rest}"


def _in_iso(value: date | time | timedelta) -> str:
    return str(value.date() if isinstance(value, datetime) and value.time() == time() else value)


def _moment(value: date | time | timedelta, tokens: list[str]) -> str:
    day = datetime(1899, 12, 30)  # noqa: DTZ001 - a sheet knows no zones
    if isinstance(value, timedelta):
        moment = day + value
    else:
        moment = (
            datetime.combine(day, value)
            if isinstance(value, time)
            else datetime.fromisoformat(str(value))
        )
    seconds, names = round((moment - day).total_seconds()), [token.lower() for token in tokens]
    is_half_day = not {"am/pm", "a/p"}.isdisjoint(names)
    units = [
        (at, name.strip("[")[0]) for at, name in enumerate(names) if re.match(r"\[?[ymdhs]", name)
    ]
    beside = {at: {u for _, u in units[max(n - 1, 0) : n + 2]} for n, (at, _) in enumerate(units)}
    fields = {"d": moment.day, "h": (moment.hour % 12 or 12) if is_half_day else moment.hour}

    def written(at: int, name: str) -> str:
        if name in _OF_A_DAY:
            return moment.strftime(_OF_A_DAY[name])
        if re.fullmatch(r"\[(h+|m+|s+)\]", name):
            return str(seconds // {"h": 3600, "m": 60, "s": 1}[name[1]])
        if re.fullmatch(r"dd?|hh?|mm?|ss?", name):
            month_or_minute = moment.minute if beside[at] & {"h", "s"} else moment.month
            return str((fields | {"m": month_or_minute, "s": moment.second})[name[0]]).zfill(
                len(name)
            )
        if name in ("am/pm", "a/p"):
            return "AM" if moment.hour < 12 else "PM"
        if name == "0":
            return f"{moment.microsecond:06}"[min(names[:at].count("0"), 5)]
        if name.isascii() and name.isalpha():
            raise ValueError(name)
        return _literal(tokens[at])

    return "".join(written(at, name) for at, name in enumerate(names))
