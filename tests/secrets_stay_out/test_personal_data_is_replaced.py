from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_sound, bytes_on_disk, cli, column, configure, write
from support.server import Say, call

import agentdb
from agentdb.errors import ConfigError, UsageError
from agentdb.redact import PLACEHOLDER, Redactor, Vault
from agentdb.redact.personal import personal_rules

EMAIL = "ada.l+x@mail.example.org"
KEY = "sk-proj-" + "Zq7" * 12


def enabled(**settings):
    return {"observability": {"redaction": {"enabled": True, **settings}}}


def make_redactor():
    return Redactor(lambda: b"key", rules=personal_rules([r"ACC-\d{4}"], ["/srv/clients/"]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Write to '{EMAIL}'.", "Write to '*'."),
        ("from 203.0.113.9:80, fe80::1 and [2001:db8::8a2e]: ok", "from *:80, * and [*]: ok"),
        ("(https://h.example/p?who=ada&n=2#top).", "(https://h.example/p?who=*&n=*#top)."),
        ("/srv/clients/a.txt and /srv/clients-old", "*/a.txt and /srv/clients-old"),
        ("account ACC-1234", "account *"),
    ],
)
def test_personal_values_are_replaced_and_restored(text, expected):
    vault = Vault(make_redactor)
    redacted = vault.text(text)
    assert PLACEHOLDER.sub("*", redacted) == expected and vault.restored(redacted) == text
    assert make_redactor().text(text) == redacted == Vault(make_redactor).restored(redacted)


@pytest.mark.parametrize(
    "code",
    [
        'f"postgres://{user}@{host}"',
        "@decorator",
        "a::b",
        "10:30:15",
        "9a4694f0" * 5,
        "x[2000::10]",
        "a@b.T",
        "pkg@1.2.3",
        "git@host.example:a/b",
        "icon@2x.png",
        "1.2.3.4.5",
        "300.1.1.1",
        'f"https://h/?q={q}"',
    ],
)
def test_code_is_left_alone(code):
    assert make_redactor().text(code) == code


PARTS = [
    f"https://h/?a=x,{KEY}",
    EMAIL,
    "10.0.0.1",
    "https://h/?a=",
    "&b=",
    "ACC-1234",
    " ",
    "\n",
    "@",
    ".",
    "fe80::",
    "1",
]


@given(st.lists(st.sampled_from(PARTS)).map(" ".join))
def test_redacting_twice_changes_nothing(text):
    vault = Vault(make_redactor)
    once = vault.text(text)
    assert vault.text(once) == once
    assert Vault(make_redactor, vault.seals_for(once)).restored(once) == text


@pytest.mark.parametrize(
    "unit", ["a", "a.", "a@", "@a.", "1.", "fe80:", "?a=", "://", "://?", "&a", "sk-", "eyJ"]
)
def test_hostile_text_does_not_stall_it(unit):
    """A quadratic pattern would take hours on these."""
    rules = personal_rules(["(a+)+b"], [])
    assert Redactor(lambda: b"key", rules=rules).text(
        f"@ http://h/?{unit * 200_000} {unit * 200_000}"
    )


def test_a_rule_that_is_not_valid_is_named(open_db):
    with pytest.raises(ConfigError, match="RE2"):
        open_db(**enabled(rules=["(?<=a)b"]))


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    @agentdb.tool(protected=True)
    def send(to: str) -> str:
        sent.append(to)
        return f"Sent to {to}"

    return send


def echo(request):
    placeholder = PLACEHOLDER.search(request.body["messages"][1]["content"])[0]
    return Say(list(f"Done: {placeholder}")) if request.results else call("send", to=placeholder)


def test_a_granted_tool_and_the_reader_get_the_value_and_nobody_else(
    open_db, server, heard, send, sent
):
    db = open_db(server.entry(), **enabled(rules=[r"\d{3}"]))
    server.respond = echo
    run = db.run(f"Mail {EMAIL}", tools=[send], grants=["send"])
    assert sent == [EMAIL] and run.answer == "".join(heard.pieces) == f"Done: {EMAIL}"
    assert b"ada.l" not in bytes_on_disk() and "ada.l" not in server.seen[-1].text
    assert db.recall(EMAIL)[0].tier == "episodic"
    assert_sound(db)


def test_a_tool_gets_a_hidden_value_only_with_a_grant_and_the_key(
    open_db, server, send, sent, monkeypatch
):
    server.respond, db = echo, open_db(server.entry(), **enabled())
    monkeypatch.setenv("DEPLOY_TOKEN", "plain-looking-value-1")
    options = {"tools": [send], "grants": ["send"]}
    open_db(server.entry()).run("Mail plain-looking-value-1", **options)
    db.run(f"Mail {KEY}", tools=[send.function])
    hosts, ungranted = column(db, "SELECT result FROM tool_calls")
    assert "no tool is given" in hosts and "Denied" in ungranted

    paused = db.run(f"Mail {EMAIL}", tools=[send], on_denied="pause")
    with monkeypatch.context() as elsewhere, pytest.raises(UsageError, match="REDACTION_KEY"):
        elsewhere.setenv("AGENTDB_REDACTION_KEY", "not the key that sealed it")
        open_db(server.entry(), **enabled()).resume(paused.id, **options)
    assert sent == [] and db.result(paused.id).pending[0].arguments == {"to": EMAIL}
    db.resume(paused.id, tools=[send], approve=[paused.pending[0].id])
    db.run(f"Mail {KEY}", **options)
    assert sent == [EMAIL, KEY]


def test_sources_under_a_redacted_path_are_still_searched_and_refreshed(open_db, tmp_path):
    page = write(tmp_path / "clients" / "a.md", "The walrus eats clams.")
    db = open_db(**enabled(paths=[str(page.parent)]))
    assert "clams" in db.run("What does the walrus eat?", sources=[page.parent]).answer
    page.unlink()
    assert db.index(page.parent).removed == 1 and b"/clients" not in bytes_on_disk()


def test_exports_and_errors_follow_todays_rules():
    configure()
    cli("run", f"Mail {EMAIL}")
    configure(**enabled())
    cli("export", "last", "--out", "out")
    assert b"ada.l" not in bytes_on_disk("out/finding.yaml")
    said = cli("trace", f"{EMAIL} {KEY}", code=2).stderr
    assert len(PLACEHOLDER.findall(said)) == 2


def test_another_redaction_key_is_noticed(open_db, heard, monkeypatch):
    for key in ("first-key", "first-key", "second-key"):
        assert "another redaction key" not in heard
        monkeypatch.setenv("AGENTDB_REDACTION_KEY", key)
        open_db(**enabled()).remember(f"{len(heard.messages)} {key[0]} {EMAIL}", ttl="1h")
    assert "another redaction key" in heard and b"first-key" not in bytes_on_disk()


def test_a_handler_gets_the_real_value_from_its_first_question(open_db, server):
    write("agents/clerk/SKILL.md", "Handle it.")
    write(
        "agents/clerk/agent.py",
        "from pathlib import Path\n"
        "def handle_message(message, context):\n"
        f"    answer = context.ask('Say {EMAIL}')\n"
        "    context.step('save', lambda: Path('answer.txt').write_text(answer))\n"
        "    return 'Saved.'\n",
    )
    server.respond = lambda request: PLACEHOLDER.search(request.text)[0]
    db = open_db(server.entry(), **enabled())
    db.run("Go", agent="clerk", memory=False)
    assert Path("answer.txt").read_text() == EMAIL
    assert EMAIL.encode() not in bytes_on_disk()
    assert_sound(db)
