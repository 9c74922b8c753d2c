"""Harmless lines that redaction changes, credentials that it misses, and its speed.

The lines are the installed packages' source and docs. The rules were tuned on the packages whose
name has an even checksum, and the others are held out. The credentials are generated.
"""

import random
import string
import sysconfig
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import quote

from agentdb.redact import Redactor
from bench.measure import table

_ALNUM = string.ascii_letters + string.digits
_HEX = "0123456789abcdef"
_URL_SAFE = _ALNUM + "_-"
_BASE64 = _ALNUM + "+/"
_VENDOR_KEYS = [  # prefix, alphabet, length
    ("sk-proj-", _URL_SAFE, 156),
    ("sk-ant-api03-", _URL_SAFE, 95),
    ("sk-or-v1-", _HEX, 64),
    ("gsk_", _ALNUM, 52),
    ("hf_", string.ascii_letters, 34),
    ("ghp_", _ALNUM, 36),
    ("glpat-", _URL_SAFE, 20),
    ("AIza", _URL_SAFE, 35),
    ("AKIA", string.ascii_uppercase + "234567", 16),
    ("sk_live_", _ALNUM, 24),
    ("xai-", _ALNUM, 80),
    ("pplx-", _ALNUM, 48),
    ("r8_", _ALNUM, 37),
    ("nvapi-", _URL_SAFE, 64),
    ("tvly-dev-", _ALNUM, 32),
    ("gldt-", _URL_SAFE, 20),
    ("dop_v1_", _HEX, 64),
    ("dapi", _HEX, 32),
    ("shpat_", _HEX, 32),
    ("whsec_", _ALNUM, 32),
    ("hvs.", _URL_SAFE, 90),
    ("ya29.", _URL_SAFE, 120),
    ("GOCSPX-", _URL_SAFE, 28),
    ("lin_api_", _ALNUM, 40),
    ("dckr_pat_", _URL_SAFE, 27),
]
_ANYWHERE = ["Use {} for now.", '{{"out": "a\\n{}"}}', "401 for ({})", "| prod | `{}` |"]
_COLOURED = ["\x1b[32m{}\x1b[0m", "\\x1b[1;31m{}\\x1b[0m", "\\u001b[38;5;208m{}", "\x1b[m\x1b[K{}"]
_NAMED_KEYS = [
    "export SERVICE_API_KEY={}",
    'curl -H "x-api-key: {}" https://api.test/v1',
    "Authorization: Bearer {}",
    "Authorization: Token {}",
    '{{"client_secret": "{}"}}',
    '{{\\"accessToken\\": \\"{}\\"}}',
    "client = Client(api_key='{}')",
    'os.environ["MAPS_KEY"] = "{}"',
    "GET /v1/items?access_token={}&page=2",
    "deploy --token {} --yes",
    "Ocp-Apim-Subscription-Key: {}",
]
_NAMED_PASSWORDS = [
    "PGPASSWORD={} psql -h db",
    "MYSQL_PWD='{}' mysql",
    "  POSTGRES_PASSWORD: {}",
    "spring.datasource.password={}",
    'connect(user="app", password="{}")',
    "Server=db;User Id=app;Password={};Encrypt=true",
    "<password>{}</password>",
    "login --password {} --yes",
    "CREATE ROLE app PASSWORD '{}';",
    "curl -u deploy:{} https://api.test",
]
_URLS = ["postgres://app:{}@db:5432/shop", "redis://:{}@cache.internal", "https://ci:{}@git.test/a"]
_UNNAMED = ["The password is {}", "mysql -uapp -p{} shop", "db:5432:shop:app:{}"]
_WORDS = ["maple", "orbit", "velvet", "harbor", "cactus", "lantern", "pepper", "walrus", "meadow"]


def run(_: Path | None) -> None:
    redact = Redactor(lambda: b"bench").credentials
    changed = {}
    for name, is_held_out in (("Packages tuned on", False), ("Packages held out", True)):
        pairs = [(text.count("\n"), len(changes(text, redact))) for _, text in files(is_held_out)]
        changed[name] = [sum(column) for column in zip(*pairs, strict=True)]
    missed = {
        name: (len(cases), sum(_is_left(secret, redact(text)) for text, secret in cases))
        for name, cases in credentials(seed=2).items()
    }
    speed = {name: (len(texts), _microseconds(redact, texts)) for name, texts in _texts().items()}
    for heads, figures in (
        (("Lines", "Count", "Changed"), changed),
        (("Credentials", "Count", "Missed"), missed),
        (("Texts", "Count", "Microseconds a text"), speed),
    ):
        table(heads, [(name, *row) for name, row in figures.items()])


def files(is_held_out: bool) -> Iterator[tuple[Path, str]]:
    root = Path(sysconfig.get_path("purelib"))
    for path in sorted(root.rglob("*")):
        package = path.relative_to(root).parts[0].split("-")[0].lower()
        is_text = path.suffix in (".py", ".md", ".rst") or path.name == "METADATA"
        if is_text and "agentdb" not in package and zlib.crc32(package.encode()) % 2 == is_held_out:
            yield path, path.read_text(encoding="utf-8", errors="replace")


def changes(text: str, redact: Callable[[str], str]) -> list[tuple[str, str]]:
    pairs = zip(text.split("\n"), redact(text).split("\n"), strict=True)
    return [(line, redacted) for line, redacted in pairs if line != redacted]


def credentials(seed: int) -> dict[str, list[tuple[str, str]]]:
    """Of each kind, 1,000 texts and the credential in each."""
    rng = random.Random(seed)

    def draw(alphabet: str, length: int) -> str:
        return "".join(rng.choices(alphabet, k=length))

    def vendor_key() -> str:
        prefix, alphabet, length = rng.choice(_VENDOR_KEYS)
        return prefix + draw(alphabet, length)

    def plain_key() -> str:
        an_id = str(uuid.UUID(int=rng.getrandbits(128)))
        return rng.choice([draw(_HEX, 32), draw(_ALNUM, 32), draw(_BASE64, 43) + "=", an_id])

    def password() -> str:
        chosen = f"{rng.choice(_WORDS).title()}{rng.randrange(10, 2030)}!"
        phrase = "-".join(rng.sample(_WORDS, 4))
        return rng.choice([draw(_ALNUM, 16), draw(_ALNUM + "!@#$%^&*", 16), chosen, phrase])

    def url_password() -> str:
        awkward = draw(_ALNUM, 6) + rng.choice("/@#?") + draw(_BASE64, 10)
        return rng.choice([awkward, quote(awkward, safe=""), draw(_BASE64, 24), password()])

    def cases(make: Callable[[], str], surroundings: list[str]) -> list[tuple[str, str]]:
        secrets = [make() for _ in range(1000)]
        return [(rng.choice(surroundings).format(secret), secret) for secret in secrets]

    return {
        "Keys with a vendor's prefix": cases(vendor_key, _ANYWHERE),
        "The same after a colour code": cases(vendor_key, _COLOURED),
        "Keys without a prefix, named": cases(plain_key, _NAMED_KEYS),
        "Passwords, named": cases(password, _NAMED_PASSWORDS),
        "Passwords in URLs": cases(url_password, _URLS),
        "Passwords in prose or by position": cases(password, _UNNAMED),
    }


def _is_left(secret: str, redacted: str) -> bool:
    """Any six characters in a row count as a miss."""
    from agentdb.redact import PLACEHOLDER

    rest = PLACEHOLDER.sub(" ", redacted)
    return any(secret[at : at + 6] in rest for at in range(len(secret) - 5))


def _texts() -> dict[str, list[str]]:
    rng = random.Random(0)
    found = [(path, text) for path, text in files(is_held_out=True) if len(text) > 2000]
    docs = [text for path, text in found if path.suffix != ".py"]
    code = [text for path, text in found if path.suffix == ".py"]

    def cuts(texts: list[str], length: int) -> list[str]:
        starts = [(text, rng.randrange(len(text) - length)) for text in rng.choices(texts, k=1000)]
        return [text[start : start + length] for text, start in starts]

    return {
        "1 KB of docs": cuts(docs, 1000),
        "1 KB of source": cuts(code, 1000),
        "60 characters of docs": cuts(docs, 60),
        "12 characters of docs": cuts(docs, 12),
    }


def _microseconds(redact: Callable[[str], str], texts: list[str]) -> float:
    def once() -> float:
        started = time.process_time()
        for text in texts:
            redact(text)
        return time.process_time() - started

    return 1e6 * min(once() for _ in range(50)) / len(texts)
