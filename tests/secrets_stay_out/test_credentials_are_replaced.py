import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_sound, write
from support.server import Say, call, fail

from agentdb.redact import PLACEHOLDER, Matcher, Redactor

# Put together here, so that no scanner takes this file for a leak.
KEY = "sk-" + "proj-A1b2C3d4E5f6G7h8I9j0K1l2"
PEM = (
    "-----BEGIN RSA "
    + "PRIVATE KEY-----\n"
    + "MIIEow" * 10
    + "\n"
    + "Zm9vYmFy" * 4
    + "\n-----END RSA PRIVATE KEY-----"
)
SECRETS = [
    (f"key={KEY}", KEY),
    (f"line\\n{KEY}", KEY),
    ("gh" + "p_" + "a1" * 18, "a1" * 18),
    ("AK" + "IA" + "ABCDEFGH12345678", "ABCDEFGH12345678"),
    ("aws_secret_access_key = " + "aB3/" * 10, "aB3/" * 10),
    ("Authorization: Bearer abcdef0123456789.xyz", "abcdef0123456789"),
    ("Authorization: Basic dXNlcjpodW50ZXIy", "dXNlcjpodW50ZXIy"),
    ("ey" + "JhbGciOiJIUzI1.eyJzdWIiOiIxMjM0.c2lnbmF0dXJl", "c2lnbmF0dXJl"),
    ("postgres://app:hunter2@db.internal/x", "hunter2"),
    ("redis://:p@ss\u00e9w0rd@cache", "w0rd"),
    (PEM, "MIIEow"),
    (PEM[:80], "MIIEow"),
    ("the phrase is open sesame now", "open sesame now"),
]


def redactor():
    return Redactor(lambda: b"test key", ["open sesame now"])


@pytest.mark.parametrize(("text", "secret"), SECRETS)
def test_credentials_are_replaced_and_lines_kept(text, secret):
    redacted = redactor().text(f"before {text} after")
    assert secret not in redacted
    assert PLACEHOLDER.search(redacted)
    assert redacted.startswith("before ") and redacted.endswith(" after")
    assert redacted.count("\n") == text.count("\n")


@pytest.mark.parametrize(
    "text",
    [
        'f"postgres://{user}:{password}@{host}"',
        "postgres://app:$PASSWORD@db and https://host:8080/a@b",
        "@decorator a::b at 10:30:15",
        "commit 9a4694f0c1d2e3f4a5b6c7d8e9f00112233445566",
        "the task-specific-configuration-values-2024 of sk-learn-cheat-sheet-for-all",
        "Bearer authentication uses a Bearer {token} or Bearer YOUR_TOKEN_HERE",
        'if line == "-----BEGIN PRIVATE KEY-----":',
    ],
)
def test_code_and_prose_are_left_alone(text):
    assert redactor().text(text) == text


def test_placeholders_are_stable_distinct_and_keyed():
    first, again, other = redactor().text(f"{KEY} {KEY} {KEY}x").split()
    assert first == again != other
    assert Redactor(lambda: b"another key").text(KEY) != first


texts = st.lists(
    st.sampled_from(
        [text for text, _ in SECRETS] + ["word", "Bearer", "open", "\u65e5\u672c\u8a9e", "a://b"]
    ),
    max_size=6,
).flatmap(lambda parts: st.sampled_from([" ", "\n", ", "]).map(lambda gap: gap.join(parts)))


@given(texts)
def test_redacting_twice_changes_nothing_and_still_matches(text):
    once = redactor().text(text)
    assert redactor().text(once) == once
    for keyed in ((redactor(), True), (None, False)):
        assert Matcher(lambda keyed=keyed: keyed).same({"a": [once]}, {"a": [text]})
        assert not Matcher(lambda keyed=keyed: keyed).same(f"x {once}", f"y {text}")


def test_no_credential_reaches_the_model_a_notice_or_the_file(open_db, server, heard, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "plain-looking-value-1")
    write("docs/notes.md", f"The deploy key is {KEY} or plain-looking-value-1.\n{PEM}")
    write("long.txt", "x" * 180 + f" {KEY} " + "y" * 100)
    server.script(
        fail(500, f"upstream https://x/?key={KEY} said no to configured-key-123"),
        call("search", query="deploy key"),
        call("read_file", path="docs/notes.md", start_line=3, end_line=3),
        call("read_file", path="long.txt"),
        Say(["It is ", KEY[:9], KEY[9:], " indeed."]),
    )
    db = open_db(server.entry(apiKey="configured-key-123"), limits={"toolResultBytes": 215})
    run = db.run(f"Is {KEY} the key?", sources=["docs"])
    assert "".join(heard.pieces) == run.answer
    assert run.answer == f"It is {KEY} indeed."
    seen = "".join([*(r.text for r in server.seen), *heard.messages]).encode()
    for secret in (KEY[:12], KEY[-12:], "MIIEow", "plain-looking-value-1", "configured-key-123"):
        assert secret.lower().encode() not in (seen + db.path.read_bytes()).lower()
    assert_sound(db)
