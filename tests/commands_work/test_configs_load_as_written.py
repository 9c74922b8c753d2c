import pytest
from support import write

from agentdb.errors import ConfigError
from agentdb.host import Host
from agentdb.providers.choice import choose_routes

SAVED_BY_HAND = """{
  // the "budget" of a run
  "budget": {"usd": 2.5, /* no more */ "turns": 7,},
  "_comment_x": "ignored",
  "providers": [{"name": "custom-local", "baseUrl": "http://127.0.0.1:9/v1", "model": null},],
}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_config_and_env_load_as_people_save_them(encoding, line_end, heard, monkeypatch):
    write(".agentdb/config.json", SAVED_BY_HAND.replace("\n", line_end).encode(encoding))
    write(
        ".env",
        'A=1\nexport B="caf\u00e9" # note\nC=file\n'.replace("\n", line_end).encode(encoding),
    )
    monkeypatch.setenv("C", "real")
    host = Host(listener=heard)
    assert (host.config.budget.usd, host.config.budget.turns) == (2.5, 7)
    assert host.config.providers[0].base_url == "http://127.0.0.1:9/v1"
    assert [host.variable(name) for name in "ABC"] == ["1", "caf\u00e9", "real"]
    assert heard.messages == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n "budget": {}\n "providers": []\n}', "line 3"),
        ('{"budget": {"usd": "lots"}}', r"budget\.usd"),
        ('{"budget": {"turns": 0}}', r"budget\.turns"),
        ('{"providers": [{"model": "m"}]}', r"`name`.*providers\[0\]"),
        ('{"chunking": {"size": 32, "overlap": 32}}', "less than size"),
        ('{"budget": {"usd": 1, "usd": 2}}', '"usd" is set twice'),
        ("[1]", "Expected `object`"),
        ("[" * 101 + "]" * 101, "100 levels"),
        ("[" * 100_000, "100 levels"),
        ("\0\1\2\3" * 9, "not a text file"),
    ],
    ids=lambda value: value[:30],
)
def test_an_error_names_its_line_or_key(text, message):
    write(".agentdb/config.json", text)
    with pytest.raises(ConfigError, match=message):
        _ = Host().config


def test_an_unknown_key_gets_the_nearest_known_one(heard):
    _ = Host({"failover": {"cooldownMS": 1}, "budgte": {}}, heard).config
    assert '"failover.cooldownMS" is ignored. The nearest known one is "cooldownMs"' in heard
    assert 'nearest known one is "budget"' in heard


def test_the_project_root_is_found_from_below(project, monkeypatch):
    write(".env", "AGENTDB_DB=data/x.db")
    monkeypatch.chdir(write("a/b/file", "").parent)
    assert Host().default_db == project / "data" / "x.db"


def test_a_real_agenthood_config_loads_unchanged(data, heard, monkeypatch):
    write(".agenthood/config.json", (data / "agenthood" / "config.example.json").read_bytes())
    host = Host(listener=heard)
    assert [e.name for e in host.config.chain] == [
        "opencode",
        "opencode-go",
        "anthropic",
        "groq",
        "ollama",
    ]
    (notice,) = heard.messages
    assert "qualityGates" in notice and "does not enforce permissions or toolScoping" in notice
    monkeypatch.setenv("OPENCODE_API_KEY", "a-key-for-opencode")
    assert [route.provider for route in choose_routes(Host(listener=heard))] == [
        "opencode",
        "opencode-go",
        "ollama",
    ]
