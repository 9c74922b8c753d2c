"""Find credentials in text, in linear time.

One pass of RE2 looks for every shape's hint, so most text meets no pattern at all.
"""

import re
import string
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from agentdb.redact.placeholders import PLACEHOLDER
from agentdb.redact.values import (
    NAME_ENDING,
    compiled,
    is_example,
    is_path,
    kind_of_name,
    looks_random,
)


class Found(NamedTuple):
    label: str
    start: int
    end: int


def _is_real(match: re.Match[str]) -> bool:
    return not is_example(match["secret"])


def _is_random(match: re.Match[str]) -> bool:
    return looks_random(match["secret"]) and _is_real(match)


def _is_no_slug(match: re.Match[str]) -> bool:
    """A digit or an odd capital tells a key from sk-learn-cheat-sheet or sk-SK-LukasNeural-v."""
    if compiled(_WORDS_IN_A_NAME).fullmatch(match["secret"]):
        return False
    return bool(compiled("[A-Z0-9]").search(match["secret"], 0, 44)) and _is_real(match)


def _is_bearer_token(match: re.Match[str]) -> bool:
    """Not the prose of "bearer token/OAuth2"."""
    token = match["secret"]
    return _is_real(match) and (looks_random(token) or sum(map(str.isdigit, token)) >= 6)


def _is_private_key(match: re.Match[str]) -> bool:
    return bool(compiled(r"(?![xX]{6})[A-Za-z0-9+/=]{16}").search(match["secret"]))


def _is_url_password(match: re.Match[str]) -> bool:
    user, password = match["user"], match["secret"]
    if password == user or user.startswith("git@") or is_example(password):
        return False
    if compiled(r"(?:[0-9]{0,5}|(?i:port)|\$\w+)[/?#]|[0-9]{1,5}[,;|)]").match(password):
        # That reads as a port and a path too, as in https://host:8080/@scope/name.
        is_web = _word_before(match).lower().endswith(("http", "https", "file", "ws", "wss"))
        return not is_web and "." not in user and looks_random(password)
    return True


def _is_assigned_secret(match: re.Match[str]) -> bool:
    """Whether `name = value` gives a credential, where most such text is code or prose."""
    value = match["secret"]
    name = _word_before(match) + match["name"]
    is_password = match["name"].lower().startswith(("pass", "pwd"))
    if not (is_password or len(value) >= 12) or not (kind := kind_of_name(name)):
        return False
    if is_example(value) or is_path(value) or "://" in value:
        return False
    if not match["quote"] and match.string.startswith(("(", "["), match.end()):
        return False  # a call or a lookup
    if kind == "password":
        return _is_assigned_password(name, match)
    if not compiled(r"[\w+/=.~:|%!@#$^&*-]+").fullmatch(value) or not looks_random(value):
        return False
    if not match["quote"] and compiled(_NAME_IN_CODE).search(value):
        return False
    # A bare "key" is usually a table's, unless it is in the environment or a URL.
    is_in_url = match.string.endswith(("?", "&"), 0, match.end("name") - len(name))
    is_basic_auth = name.lower().endswith("auth") and bool(match["quote"] or name[0] == "_")
    return kind == "key" or name.isupper() or is_in_url or is_basic_auth


def _is_assigned_password(name: str, match: re.Match[str]) -> bool:
    value, sign = match["secret"], match["sign"]
    if compiled(_ABOUT_A_PASSWORD).search(value) and not looks_random(value):
        return False
    if sign.isspace():  # --password value, SQL's PASSWORD 'value' and .netrc
        is_argument = name.startswith("--") or (name.isupper() and bool(match["quote"]))
        return (is_argument and not value.isupper() and value[0] != "-") or looks_random(value)
    if name.lower().endswith("pass") and not name.isupper():  # as often a compiler's or a test's
        return not compiled(rf"[A-Za-z_. -]+|{_AMOUNT}").fullmatch(value) and " " not in value
    if match["quote"]:
        return True
    if compiled(r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)+|[A-Za-z]*(?:_[A-Za-z]+\d?)+").fullmatch(value):
        return looks_random(value)  # else a name in code
    if sign == "=" and (name.isupper() or name.startswith("--")):
        return True
    is_word = compiled(r"[A-Za-z]+(?:[-/|][A-Za-z]+)?[*!?]*").fullmatch(value)
    return len(value) >= 6 and (not is_word or looks_random(value))


def _is_named_secret(match: re.Match[str]) -> bool:
    """Words stand beside such names all the time, so the value must look random."""
    name, value = _word_before(match) + match["name"], match["secret"]
    if match["gap"] == " " and not (name.isupper() and "_" in name):
        return False
    if match["gap"].endswith(", ") and not match.string.startswith((")", "]"), match.end() + 1):
        return False  # a longer list, and no pair
    return kind_of_name(name) in ("password", "key") and _is_random(match) and not is_path(value)


def _word_before(match: re.Match[str]) -> str:
    before = match.string[max(0, match.start() - 64) : match.start()]
    return before[len(before.rstrip(string.ascii_letters + string.digits + "_.-")) :]


class CredentialShape(NamedTuple):
    label: str
    hint: str  # in RE2's syntax; a text without it has no match of the pattern
    pattern: str  # its group "secret" is replaced
    accepts: Callable[[re.Match[str]], bool] = _is_real


# The name of a password's field, a sentence about it or a hash of it.
_ABOUT_A_PASSWORD = (
    r"(?i:pass(?:word|wd|phrase)(?![0-9!@#$])|\b(?:the|is|an?|to|of|for|not|be|or|in) )"
    r"|^[A-Z][a-z]+ [a-z]|^ |[ :]$|^\$(?:2[aby]|argon2|[156]\$)"
)
_WORDS_IN_A_NAME = r"sk(?:-(?:[A-Z]{2}|[a-z]{1,12}|(?:[A-Z][a-z]{2,12}){1,4}))+"
_AMOUNT = r"[^\w\s]?\d+(?:[.,]\d+)+[^\w\s]?|[$\u00a3\u00a5\u20ac]\d+"
_NAME_IN_CODE = r"^(?:self|cls|this)\.|(?:Key|Token|Secret|Credentials?|Type)s?$"
# A key follows no letter, unless that letter ends an escape such as \n or %20, or a colour code.
_EDGE = (
    r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{2})|(?<=\\u00[0-9A-Fa-f]{2})"
    r"|(?<=\[[mK])|(?<=[\[;][0-9][mKG])|(?<=[\[;][0-9]{2}m)|(?<=[\[;][0-9]{3}m))"
)
_COLOUR = r"(?>(?:(?:\x1b|\\{1,2}(?:x1[bB]|u001[bB]|033|e)|\^\[)\[[0-9;]{0,20}[mK]){0,4})"
_QUOTE = r"\\?[\"'`]"
_AFTER_NAME = rf"{_COLOUR}(?:{_QUOTE}\]?)?{_COLOUR}"
# A bare value ends at punctuation, unless that has more of the value after it and no next field.
_BARE = r"[^\s\x1b\"'`\\,;&<>(){}\[\]]|[,;&](?=[\w!@#$%^*])(?![A-Za-z_.-]{1,32} ?[=:])"
_BARE += r"|\\(?=[1-9A-Z!@#$%^*])"  # a backslash that starts no escape
_VALUE = (  # only its start may hold spaces or other scripts, so that a stream can look ahead
    rf"(?:[bru]?(?P<quote>{_QUOTE}))?{_COLOUR}(?P<secret>(?(quote)"
    r"(?>(?:(?!(?P=quote)|\\(?:x1b|u001b))(?:\\[^\n]|[^\n\x1b\\])){4,128})[A-Za-z0-9_+/=.~-]*+"
    rf"|(?![=:])(?:{_BARE}){{4,128}}[A-Za-z0-9_+/=.~-]*(?<![.:])))"
    rf"(?(quote){_COLOUR}(?P=quote))"
)
_SIGN = (
    rf"(?P<sign>(?:: (?:str|string))?[ \t]{{0,32}}(?::=|=>|[=:]){_COLOUR}[ \t]{{0,32}}"
    r"|>(?=[^\s<]{4,128}</)|(?<=[A-Z][\"']), (?=[\"'][^\s\"']{4,128}[\"']\))"
    r"|(?:(?<=word|WORD|-key)|(?<=-token)|(?<=-secret)) (?![a-z]*+[\s.,]))"
)
_PASSWORD_NAME = "pass(?:word|wd|phrase)?|pwd"
_SECRET_NAME = "key|token|secret|credentials?|auth"

_CREDENTIAL_NAME = rf"(?i:(?:{_PASSWORD_NAME}|{_SECRET_NAME}){NAME_ENDING}?)"
_GAPS = (  # between a name and its value, where there is no sign of assignment
    r"""["']?,?\s{0,40}["']?value["']?: {0,4}""",  # a Kubernetes `env` list
    r": [|>][+-]?\r?\n {1,40}",  # a YAML block
    r":?\*\*:? ",  # a bold label
    r"[`*]{0,2} {1,40}\| {1,40}",  # a table's row
    r"""["'], """,  # a pair, such as a header's
    r"%3[Dd]",  # inside a URL's parameter
    r" ",  # a Dockerfile's ENV
)
_APART_HINT = (
    rf"""{_CREDENTIAL_NAME}(?:["']?,?\s*["']?value["']?:|: [|>]|:?\*\*|[`*]* +\||["'], |%3[Dd])"""
    r"|(?:KEY|TOKEN|SECRET|CREDENTIALS?|PASS[A-Z]*|PWD)[A-Z0-9_-]* \S{12}"
)


def _assigned(label: str, names: str, shortest: str) -> CredentialShape:
    """As in NAME=value, "name": "value", <name>value</name> and --name value."""
    name = rf"(?i:(?:{names}){NAME_ENDING}?)"
    sign = r"""[ \t]*(?:: str(?:ing)?[ \t]*)?[=:>]+[ \t]*|["'], """
    colour = r"\x1b|\\[xu0e]|\^\["
    hint = rf"""{name}[\\"'`\]]*(?:{colour}|(?:{sign})(?:{colour}|{shortest}))"""
    hint += rf"|(?i:password|-(?:{names})) {shortest}"
    pattern = rf"(?P<name>{name}){_AFTER_NAME}{_SIGN}{_COLOUR}{_VALUE}"
    return CredentialShape(label, hint, pattern, _is_assigned_secret)


def _keys(
    label: str, *forms: str, accepts: Callable[[re.Match[str]], bool] = _is_real, edge: str = _EDGE
) -> CredentialShape:
    """Keys that can be told without a name. RE2 reads the forms too, so they cannot look around."""
    either = "|".join(forms)
    return CredentialShape(label, either, rf"(?a){edge}(?P<secret>{either})", accepts)


_PEM_BEGIN = r"-----BEGIN [A-Z ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
_PEM_END = r"-----END [A-Z ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
_URL_HINT = r"://[^\s:/]*:\S+@"
_URL_USER = r"://(?P<user>[^\s:/?#\[\]\"']{0,256}+):"
_URL_HOST = (
    r"@(?=[\w\[{$])(?!sha(?:256|512):)"  # not the digest of docker://node:20@sha256:
    # An @ belongs to the password if another follows before any dotted host.
    r"(?![^\s/?#\"'\[@]{0,64}+@|[\w!$%^&*+-]{0,64}+[/?#][^\s@=\"']{0,64}+@[A-Za-z])"
)
_WEBHOOK = r"hooks(?:\.slack\.com/(?:services|workflows)(?:/[A-Z0-9]+){2,3}|/[0-9]{17,20})/"

# Where two finds overlap, the earlier wins: these shapes, then known secrets, then `_SECOND`.
# The order decides a placeholder's label, and recorded runs rely on it, so new shapes go last.
_FIRST = (
    CredentialShape(  # up to the end mark or, in a key that was cut, as far as the base64 goes
        "private-key",
        "PRIVATE KEY",
        rf"(?P<secret>{_PEM_BEGIN}(?:(?>(?:(?!-----)[\s\S]){{32,16384}}){_PEM_END}"
        r"|(?>(?:(?>(?:\s++|\\[nr])*)[A-Za-z0-9+/=]{16,}+)+)))",
        _is_private_key,
    ),
    _keys("api-key", r"sk-[\w-]{20,}", accepts=_is_no_slug),
    _keys(
        "api-key",
        r"(?:gsk|hf|npm|gh[pousr]|[sr]k_live|[sr]k_test)_[A-Za-z0-9]{20,}",
        r"(?:github_pat_|glpat-|xox[abeprs]-|AIza|pypi-AgE)[\w-]{20,}",
    ),
    CredentialShape(
        "aws-key", "A[KS]IA", rf"{_EDGE}(?P<secret>A[KS]IA[A-Z0-9]{{16}})(?![A-Za-z0-9])"
    ),
    CredentialShape(
        "aws-key",
        "(?i:secret_?access_?key)",
        r"(?i:secret_?access_?key)[\"']? {0,4}[=:] {0,4}[\"']?(?P<secret>[A-Za-z0-9/+]{40})",
    ),
    _keys("token", r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}", edge=rf"(?<![_-]){_EDGE}"),
    CredentialShape(
        "token",
        "(?i:bearer)",
        rf"{_EDGE}(?i:bearer){_COLOUR} {{1,4}}{_COLOUR}"
        r"(?P<secret>[A-Za-z0-9_.~+/-]{11,}[A-Za-z0-9_~+/-]=*)",
        _is_bearer_token,
    ),
    CredentialShape(
        "password",
        "[Bb]asic [A-Za-z0-9+/]{8}",
        r"(?i:authorization)[\"']?: {0,4}[\"']?[Bb]asic (?P<secret>[A-Za-z0-9+/]{8,}=*)",
        lambda match: _is_real(match) and not match["secret"].islower(),
    ),
    CredentialShape(
        "password",
        _URL_HINT,
        rf"{_URL_USER}(?![{{$<\[*]|%[s(])(?P<secret>[^\s/?#\"'\[]{{1,256}}){_URL_HOST}",
        _is_url_password,
    ),
)

# Prefixes that vendors put before a random part, so that scanners can tell their keys.
_VENDOR_PREFIXES = (
    # Models and search
    r"xai-|pplx-|nvapi-|csk-|tvly-|r8_|fw_|tgp_v1_|pcsk_|jina_|lsv2_(?:pt|sk)_|ABSK",
    # Code, packages and builds
    r"gl(?:dt|rt|ptt|oas|cbt|soat|agent|imt|ft)-|dckr_(?:pat|oat)_|rubygems_|bk[au]a_|CCIPAT_|AKCp",
    r"sq[apu]_|ATATT3|ATBB|pul-|PMAK-",
    # Clouds and databases
    r"do[opr]_v1_|dapi|GOCSPX-|sbp_|sb_secret_|pscale_(?:tkn|pw|oauth)_|nfp_|rnd_|HRKU-|fo1_|LTAI",
    r"tskey-|AGE-SECRET-KEY-1|ops_eyJ",
    # Monitoring, mail, chat, commerce and offices
    r"glsa_|glc_|sntry[su]_|NRAK-|phx_|xapp-|xox[cd]-|xkeysib-|whsec_|shp(?:at|ca|pa|ss)_",
    r"sq0(?:atp|csp)-|lin_api_|ntn_|figd_|pat-(?:na|eu)1-",
)
_SECOND = (
    _keys(
        "api-key",
        rf"(?:{'|'.join(_VENDOR_PREFIXES)})[\w-]{{20,}}=*",
        r"(?:sk_|secret_|key-|fc-|re_[A-Za-z0-9]{8}_)[A-Za-z0-9]{24,}",  # these start names too
        r"(?:hv[sbr]|ya29|SG|dp\.(?:pt|st|sa|ct))(?:\.[\w-]{20,}){1,3}",
        r"pat[A-Za-z0-9]{14}\.[0-9a-f]{64}",  # Airtable
        r"SK[0-9a-f]{32}\b",  # Twilio
        accepts=_is_random,
        edge=rf"(?<![_/+-]){_EDGE}",
    ),
    CredentialShape(  # keys whose mark is in the middle
        "api-key",
        r"\.atlasv1\.|[0-9]:AA|[78]Q~|[0-9a-f]-us[0-9]",
        rf"(?a){_EDGE}(?P<secret>[A-Za-z0-9]{{14}}\.atlasv1\.[\w-]{{40,}}"  # Terraform
        r"|(?:bot)?[0-9]{8,10}:AA[\w-]{33}"  # Telegram
        r"|[\w.~-]{3}[78]Q~[\w.~-]{31,34}"  # Microsoft Entra
        r"|[0-9a-f]{32}-us[0-9]{1,2}\b)",  # Mailchimp
        _is_random,
    ),
    CredentialShape(  # a password that should have been percent-encoded
        "password",
        _URL_HINT,
        rf"{_URL_USER}(?![{{<]|\$[{{(]|%[s(])(?P<secret>[^\s\"']{{1,256}}?){_URL_HOST}",
        _is_url_password,
    ),
    CredentialShape(  # a token in place of the user
        "token", r"://[\w-]{20,}@", r"(?a)://(?P<secret>[\w-]{20,256}+)@(?!ssh)", _is_random
    ),
    CredentialShape("token", _WEBHOOK, rf"(?a){_WEBHOOK}(?P<secret>[\w-]{{20,}})", _is_random),
    CredentialShape(
        "token",
        r"(?i:authorization)(?:[^\w\s.,]| [=:])",
        rf"(?i:authorization){_AFTER_NAME}(?: ?[=:]|(?<=[\"']),)"
        rf"{_COLOUR} {{0,4}}{_COLOUR}(?:{_QUOTE})?"
        r"(?:[A-Za-z-]{3,16} )?(?P<secret>[A-Za-z0-9_.~+/:-]{11,}[A-Za-z0-9_~+/-]=*)",
        _is_bearer_token,
    ),
    _assigned("password", _PASSWORD_NAME, shortest=r"[^\n]{4}"),
    _assigned("secret", _SECRET_NAME, shortest=r"[^\s,(]{12}"),
    CredentialShape(  # signed addresses, and the cookies of a login
        "token",
        r"(?i:sig|signature|sess(?:ion)?(?:id)?)=[\w%.+/-]{16}",
        r"(?:(?<=[?&])sig|(?<=-)Signature|(?i:sess(?:ion)?(?:id)?))="
        r"(?P<secret>[A-Za-z0-9%_.+/-]{16,}=*)",
        _is_random,
    ),
    CredentialShape(  # curl -u name:password
        "password",
        r"-u(?:ser)? \S+:",
        r"(?<![!-~])(?:-u|--user) [\"']?(?P<user>[A-Za-z0-9_.@-]{1,64}+):(?![0-9]+\b|/)"
        r"(?P<secret>[^\s\"'`\\]{6,128})",
        _is_url_password,
    ),
    CredentialShape(
        "secret",
        _APART_HINT,
        rf"""(?a)(?P<name>{_CREDENTIAL_NAME})(?P<gap>{"|".join(_GAPS)})["'`]?"""
        r"(?P<secret>[\w+/=.~!@#$^*-]{11,256}[\w+/=!])",
        _is_named_secret,
    ),
    CredentialShape(
        "password",
        "jdbc:oracle:",
        r"jdbc:oracle:\w{1,8}:\w{1,64}/(?P<secret>[^\s@/\"']{4,128})@",
    ),
)
_SHAPES = (*_FIRST, *_SECOND)
_SHORT_HINT = re.compile("pass|pwd|@|-u")  # in all that fits into 15 characters


def find_credentials(text: str, known: Sequence[str] = ()) -> list[Found]:
    """The credentials and `known` secrets outside placeholders, in order and without overlap."""
    hinted = None if _is_too_short(text) else _hints()(text.encode("utf-8", "replace"))
    exact: list[Found] = []
    for secret in known:
        if secret in text:
            exact += find_exact(secret, text)
    if not (hinted or exact):
        return []
    first: list[Found] = []
    second: list[Found] = []
    for number in sorted(hinted or ()):
        (first if number < len(_FIRST) else second).extend(_find(_SHAPES[number], text))
    return without_overlap(text, first + exact + second)


def _is_too_short(text: str) -> bool:
    """Most short texts, such as the keys of a dict, are not worth a call of RE2."""
    if len(text) < 16:
        return not _SHORT_HINT.search(text.lower())
    return len(text) < 20 and text.isidentifier()


@cache
def _hints() -> Callable[[bytes], list[int] | None]:
    """A function that gives the numbers of the shapes whose hint is in a text."""
    import re2

    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1  # bytes make the smallest automaton
    hints = re2.Set.SearchSet(options)
    for shape in _SHAPES:
        hints.Add(shape.hint.encode())
    hints.Compile()
    match: Callable[[bytes], list[int] | None] = hints.Match
    return match


def find_exact(secret: str, text: str, label: str = "secret") -> Iterator[Found]:
    at = text.find(secret)
    while at >= 0:
        yield Found(label, at, at + len(secret))
        at = text.find(secret, at + len(secret))


def _find(shape: CredentialShape, text: str) -> Iterator[Found]:
    at = 0
    while match := compiled(shape.pattern).search(text, at):
        if shape.accepts(match):
            yield Found(shape.label, *match.span("secret"))
            at = match.end()
        else:  # it may hold a credential, but to read all of it again would be quadratic
            at = max(match.start() + 1, match.end() - 128)


def without_overlap(text: str, candidates: list[Found]) -> list[Found]:
    if not candidates:
        return []
    taken = bytearray(len(text))
    for held in PLACEHOLDER.finditer(text):
        taken[held.start() : held.end()] = b"\1" * len(held[0])
    kept = []
    for found in candidates:
        if taken.find(1, found.start, found.end) < 0:
            taken[found.start : found.end] = b"\1" * (found.end - found.start)
            kept.append(found)
    return sorted(kept, key=lambda found: found.start)
