"""What counts as a credential, and what does not."""

import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentdb.host.machine import Host
from agentdb.redact import PLACEHOLDER, Matcher, Redactor, Vault
from agentdb.redact.stream import StreamRestorer

# Keys are put together from these, so that no scanner takes this file for a leak.
BODY = "q7Rw2LmZ9xKd" + "4TvB8nHs3YcF" + "6gJp1WeA5uNi"
HEX = "9f3c1a7e5b2d" + "8046c3e1f7a9" + "b5d20c48"
WORD = "Tr0ub" + "4dor!x"
AWKWARD = 'it\'s "o\\dd" ' + "caf\u00e9/9"

PREFIXES = ["sk-", "xai-", "pplx-", "r8_", "gldt-", "whsec_", "hvs.", "ya29.", "GOCSPX-", "dapi"]
COLOURS = ["\x1b[32m", "\x1b[m\x1b[K", "\\x1b[1;31m", "\\033[0m", "\\u001b[38;5;208m", "\\e[1m"]
FOUND = [  # the text around it, the credential, its label
    *(("{}", prefix + BODY, "api-key") for prefix in PREFIXES),
    *((colour + "{}\x1b[0m", "gh" + "p_" + BODY, "api-key") for colour in COLOURS),
    ("{}", "SG." + BODY[:22] + "." + BODY + "abcdefg", "api-key"),
    ("{}", "123456789:AA" + BODY[:33], "api-key"),
    ("\x1b[1m{}", "AK" + "IA" + "QWERTYUIOPASDFGH", "aws-key"),
    ("\u65e5\u672c{}", "ey" + "JhbGciOiJIUzI1.eyJzdWIiOiIxMjM0.c2lnbmF0dXJl", "token"),
    ("Bearer \x1b[1m{}", BODY, "token"),
    ("Authorization: Token {}", HEX, "token"),
    ("https://hooks.slack.com/services/T01/B02/{}", BODY[:24], "token"),
    ("https://{}@git.test/a.git", HEX, "token"),
    ("https://a.test/b?sv=1&sig={}&se=2", BODY + "%3D", "token"),
    ("Cookie: a=b; sessionid={}; c=d", HEX, "token"),
    ("x-api-key: {}", HEX, "secret"),
    ("export MAPS_KEY={}", BODY, "secret"),
    ('{{\\"accessToken\\": \\"{}\\"}}', BODY, "secret"),
    ('\x1b[34m"client_secret"\x1b[0m: \x1b[32m"{}"\x1b[0m', BODY, "secret"),
    ("api_key:\x1b[0m {}", HEX, "secret"),
    ("pwd={}", "k9!Zq7", "password"),
    ("api_key: str = '{}'", HEX, "secret"),
    ("/v1?key={}&page=2", BODY, "secret"),
    ("deploy --token {} --yes", HEX, "secret"),
    ("PGPASSWORD={} psql", "sunshine", "password"),
    ("password   = {}", "p\u00e4ssw\u00f6rt-77", "password"),
    ("passphrase: '{}'", "maple orbit velvet harbor cactus lantern", "password"),
    ("Server=db;Pwd={};Encrypt=true", WORD, "password"),
    ("<password>{}</password>", WORD, "password"),
    ("CREATE ROLE app PASSWORD '{}';", WORD, "password"),
    ('os.getenv("DB_PASSWORD", "{}")', WORD, "password"),
    ("password: |\n  {}", BODY, "secret"),
    ("- name: DB_PASSWORD\n  value: {}", BODY, "secret"),
    ('{{"name":"DB_PASSWORD","value":"{}"}}', BODY, "secret"),
    ("ENV API_TOKEN {}", BODY, "secret"),
    ("**Password:** {}", BODY, "secret"),
    ("| password | {} |", BODY, "secret"),
    ("[('Authorization', 'Token {}')]", HEX, "token"),
    ("[('x-api-key', '{}')]", HEX, "secret"),
    ("?next=client_secret%3D{}%26a", BODY, "secret"),
    ("jdbc:oracle:thin:scott/{}@db:1521", WORD, "password"),
    ("curl -u deploy:{} https://a.test", WORD, "password"),
    *(
        ("postgres://app:{}@db:5432/shop", password, "password")
        for password in ("k9/Zq", "k9#Zq", "k9?Zq", "k9@Zq/w2", "k9%2FZq", "/" + BODY, "$" + WORD)
    ),
    ("git+https://ci:{}@git.test/a.git@main", WORD, "password"),
]
HARMLESS = [
    "postgres://postgres:postgres@db amqp://guest:guest@mq mysql://root:password@db/a",
    "postgres://user:mysecretpassword@db redis://:changeme@cache ftp://a:****@b",
    "docker://node:20@sha256:" + HEX * 2,
    "http://localhost:4873/@scope/name https://a.test:8080/u/me@b.test file://C:/Users/a@b",
    "git+ssh://git@git.test:team/repo.git@main",
    "a bearer token/OAuth2 flow, Bearer YOUR_ACCESS_TOKEN, Bearer authentication-scheme-v2",
    "AKIA" + "IOSFODNN7EXAMPLE",
    "aws_secret_access_key = wJalrXUtnFEMI/K7MDENG/" + "bPxRfiCYEXAMPLEKEY",
    "sk-" + "x" * 40 + " sk-" + "YOUR_API_KEY_GOES_HERE_1 gh" + "p_" + "X" * 36,
    "-----BEGIN " + "PRIVATE KEY-----\n(paste all the lines of it here)\n-----END PRIVATE KEY-----",
    "PGPASSWORD=$DB_PASS API_KEY=${KEY} password: {{ vault_pw }} x-api-key: <key>",
    "connect(password=password, pwd=self.pwd, token=get_token2(), passwd=args[0])",
    'password: str | None = None, "password": "This field is required.", "passphrase": "string?"',
    'PASSWORD_FIELD = "pw"; ENV_PASSWORD = "DB_PASSWORD"; PWD=/home/app/src',
    "private_key: MLDSA44Ed25519PrivateKey",
    f'"key": "{HEX}", cache_key="{HEX}", nextPageToken: {BODY}, PUBLIC_KEY={BODY}',
    f"| password | authentication-settings | the token {HEX} | sort_key | {HEX} |",
    "['ASAuthorizationAppleIDCredential', 'ASAuthorizationAppleIDProvider', 'More']",
    "docker run -u 1000:1000 re_compile_the_whole_pattern2 secret_manager_client_v1beta1",
]


def redactor(*known):
    return Redactor(lambda: b"test key", known)


def placeholder(label, value):
    return f"[REDACTED:{label}:{redactor().fingerprint(value)}]"


@pytest.mark.parametrize(("around", "secret", "label"), FOUND)
def test_the_credential_and_nothing_else_is_replaced(around, secret, label):
    text = around.format(secret)
    redacted = redactor().text(text)
    assert redacted == around.format(placeholder(label, secret))
    assert Matcher(lambda: (None, False)).same(redacted, text)


@pytest.mark.parametrize("text", HARMLESS)
def test_examples_templates_and_code_pass(text):
    assert redactor().text(text) == text


@pytest.mark.parametrize(
    "spell",
    [
        json.dumps,
        repr,
        quote,
        quote_plus,
        lambda text: json.dumps(text, ensure_ascii=False),
        lambda text: json.dumps(json.dumps(text)),
        lambda text: json.dumps(repr(text)),
        lambda text: repr(text.encode()),
    ],
)
def test_a_known_secret_is_found_when_escaped(spell):
    redacted = redactor(AWKWARD).text(spell(f"a{AWKWARD}z"))
    assert PLACEHOLDER.sub("-", redacted) == spell("a-z")


def test_a_known_secret_keeps_the_label_that_recorded_runs_have():
    old_shape, new_shape = "sk-" + BODY, "xai-" + BODY[::-1]
    redact = redactor(old_shape, new_shape, WORD).text
    assert redact(old_shape) == placeholder("api-key", old_shape)
    assert redact(new_shape) == placeholder("secret", new_shape)
    assert redact(f"PGPASSWORD={WORD}") == f"PGPASSWORD={placeholder('secret', WORD)}"


@pytest.mark.parametrize(
    "setting",
    [
        "SORT_KEY=cost_usd",
        "PARTITION_KEY=customer_id",
        "CACHE_KEY=user-profile",
        f"CACHE_KEY={HEX}",
        "MODEL_KEY=gpt-4o-mini",
        "MODEL_KEY=claude-3-5-sonnet-20241022",
        "GROUP_KEY=createdAt",
        "SHARD_KEY=20240101",
        "SSH_KEY=/Users/Me/.ssh/id_ed25519",
        "GOOGLE_APPLICATION_CREDENTIALS=keys/service.json",
        "SECRET_NAME=prod-database",
        "EOS_TOKEN=<|endoftext|>",
        "POSTGRES_PASSWORD=postgres",
        "OPENAI_API_KEY=your-api-key-here",
        "PWD=/home/app/src",
        "DATABASE_URL=postgres://postgres:postgres@db",
    ],
)
def test_a_plain_value_in_the_environment_is_no_secret(setting, monkeypatch):
    name, value = setting.split("=")
    monkeypatch.setenv(name, value)
    assert Host({}).redactor.text(f"see {value} there") == f"see {value} there"


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        *((name, WORD, WORD) for name in ("PGPASSWORD", "MYSQL_PWD", "DB_PASS", "SHOP_API_KEY")),
        *((name, HEX, HEX) for name in ("STRIPE_KEY", "SECRET_KEY_BASE", "API_KEY_2", "GH_PAT")),
        ("DB_PASSWORD", "maple orbit velvet", "maple orbit velvet"),
        ("DB_PASSWORD", "48291736", "48291736"),
        ("BACKUP_KEY", "maple-orbit-velvet-harbor", "maple-orbit-velvet-harbor"),
        ("SIGNING_KEY", f"/{BODY}", f"/{BODY}"),
        ("DATABASE_URL", "postgres://app:k9%2FZq-w2x@db/shop", "k9/Zq-w2x"),
        ("CONNECTION", f"Server=db;Password={WORD};Encrypt=true", WORD),
    ],
)
def test_a_secret_in_the_environment_is_redacted_anywhere(name, value, secret, monkeypatch):
    monkeypatch.setenv(name, value)
    assert PLACEHOLDER.sub("-", Host({}).redactor.text(f"see {secret} there")) == "see - there"


parts = st.sampled_from(
    [around.format(secret) for around, secret, _ in FOUND]
    + HARMLESS
    + [AWKWARD, json.dumps(AWKWARD), BODY, WORD, "password", "key", "Bearer", "=", ":", '"', "'"]
)
gaps = st.sampled_from(["", " ", "\n", ", ", "\t", "\u65e5"])
texts = st.lists(st.tuples(parts, gaps).map("".join), max_size=6).map("".join)


@given(texts)
def test_redacting_keeps_the_lines_and_is_idempotent(text):
    once = redactor(AWKWARD).text(text)
    assert once.count("\n") == text.count("\n")
    assert redactor(AWKWARD).text(once) == once


@given(texts, st.integers(1, 40))
def test_a_stream_reads_like_the_whole_answer(text, size):
    host, pieces = redactor(AWKWARD), []
    vault = Vault(lambda: host)
    text += vault.text(" ghp_" + "Zx81Lq0vTn53Kd7RbW2mYc94 [")
    stream = StreamRestorer(vault, host, pieces.append)
    for start in range(0, len(text), size):
        stream.feed(text[start : start + size])
    stream.flush()
    whole = vault.restored(text)
    assert not any(secret in "".join(pieces) for secret in host.secrets)
    assert "".join(pieces) == whole or any(secret in whole for secret in host.secrets)


def test_a_stream_goes_on_soon_after_a_word_like_key():
    pieces = []
    stream = StreamRestorer(Vault(redactor), redactor(), pieces.append)
    sentence = "The key point is that nothing waits for long. "
    for letter in sentence:
        stream.feed(letter)
    assert "".join(pieces) == sentence


@pytest.mark.parametrize(
    ("field", "is_kept"),
    [
        ({"password": "Tr0ub4dor&3x"}, False),
        ({"x-api-key": "q7Zk29fLm3Xw81pRt5Vb"}, False),
        ({"Authorization": "Bearer q7Zk29fLm3Xw81pRt5Vb"}, False),
        ({"password": "changeme"}, True),
        ({"key": "q7Zk29fLm3Xw81pRt5Vb"}, True),
        ({"next_token": "q7Zk29fLm3Xw81pRt5Vb"}, True),
    ],
)
def test_the_key_of_a_dict_names_its_value(field, is_kept):
    redactor = Redactor(lambda: b"key")
    redacted = redactor.value([field])
    assert (redacted == [field]) is is_kept
    assert redactor.value(redacted) == redacted
