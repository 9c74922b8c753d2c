"""Only routes are worked out here. No request is sent."""

import pytest

from agentdb.base.records import Usage
from agentdb.errors import ConfigError
from agentdb.host import Host
from agentdb.providers.choice import choose_routes
from agentdb.providers.prices import cost_of
from agentdb.providers.vendors import VENDORS, server_url

URL = "http://127.0.0.1:9/v1"


@pytest.fixture
def routes(heard):
    return lambda config, *names: choose_routes(Host(config, heard), *names)


def test_order_is_by_priority_then_position(routes):
    entries = [("c", None), ("b1", 2), ("a", 1), ("b2", 2)]
    providers = [
        {"name": "custom-local", "baseUrl": URL, "model": m, "priority": p} for m, p in entries
    ]
    providers[2]["models"] = ["a", "a-small"]
    assert [r.model for r in routes({"providers": providers})] == ["a", "a-small", "b1", "b2", "c"]


def test_a_named_provider_bypasses_the_chain(routes, monkeypatch):
    config = {"providers": [{"name": "anthropic"}, {"name": "groq", "model": "x", "apiKey": "k"}]}
    assert [(r.model, r.key) for r in routes(config, "groq")] == [("x", "k")]
    assert [r.model for r in routes(config, "groq", "y")] == ["y"]
    monkeypatch.setenv("AGENTDB_PROVIDER", "local")
    assert [r.provider for r in routes(config)] == ["local"]


def test_without_a_config_the_first_variable_decides_alone(routes, monkeypatch):
    assert [r.provider for r in routes({})] == ["local"]
    for variable, value, provider in [
        ("LMSTUDIO_HOST", "127.0.0.1:9", "lmstudio"),
        ("OLLAMA_HOST", "127.0.0.1:9", "ollama"),
        ("OPENCODE_API_KEY", "k", "opencode-go"),
        ("OPENROUTER_API_KEY", "k", "openrouter"),
        ("GROQ_API_KEY", "k", "groq"),
        ("ANTHROPIC_API_KEY", "k", "anthropic"),
        ("OPENAI_API_KEY", "k", "openai"),
    ]:
        monkeypatch.setenv(variable, value)
        (route,) = routes({})
        assert (route.provider, route.model) == (provider, VENDORS[provider].default_model)
        assert (cost_of(route, Usage(1000, 1000)) is not None) == bool(route.vendor.price_list)


def test_keys_come_from_the_entry_then_the_top_then_the_environment(routes, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", "environment")
    monkeypatch.setenv("OPENAI_API_KEY", "openai's")
    providers = [{"name": "groq", "apiKey": "entry"}, {"name": "groq"}, {"name": "openai"}]
    assert [r.key for r in routes({"providers": providers, "apiKey": "top"})] == [
        "entry",
        "top",
        "openai's",
    ]
    assert [r.key for r in routes({"providers": providers})] == ["entry", "environment", "openai's"]
    assert [r.key for r in routes({"providers": providers, "apiKey": "top"}, "openai")] == [
        "openai's"
    ]


def test_a_vendors_variable_goes_to_another_address_only_when_named(routes, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    entry = {"name": "openai", "baseUrl": URL}
    with pytest.raises(ConfigError, match='"apiKeyEnv": "OPENAI_API_KEY"'):
        routes({"providers": [entry]})
    assert routes({"providers": [entry | {"apiKeyEnv": "OPENAI_API_KEY"}]})[0].key == "secret"


def test_a_fallback_without_a_key_and_local_are_skipped_aloud(routes, heard):
    providers = [{"name": "custom-local", "baseUrl": URL}, {"name": "groq"}, {"name": "local"}]
    assert [r.provider for r in routes({"providers": providers})] == ["custom-local"]
    assert "Skipping a fallback: GROQ_API_KEY not set" in heard
    assert 'Skipping the fallback "local"' in heard


@pytest.mark.parametrize(
    ("provider", "message"),
    [
        (
            "opencode",
            'OPENCODE_API_KEY not set for provider "opencode". Get a key at https://opencode.ai/auth',
        ),
        ("antropic", 'nearest known one is "anthropic"'),
        ("custom-local", "needs a baseUrl"),
        ({"name": "custom-local", "baseUrl": "localhost:9"}, "not an http"),
        ({"name": "groq", "apiKey": "a\nb"}, "line break"),
    ],
)
def test_a_primary_that_cannot_work_is_refused_before_any_call(routes, provider, message):
    with pytest.raises(ConfigError) as raised:
        routes({"provider": provider})
    assert message in str(raised.value)


def test_opencode_speaks_each_models_own_format(routes):
    entry = {
        "name": "opencode-go",
        "apiKey": "k",
        "models": ["deepseek-v4-flash", "qwen3-max", "gpt-6-sol"],
    }
    assert [r.format for r in routes({"providers": [entry]})] == ["chat", "anthropic", "responses"]


@pytest.mark.parametrize(
    ("address", "url"),
    [
        ("box", "http://box:11434"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        ("::", "http://[::1]:11434"),
        ("[::1]:7", "http://[::1]:7"),
        (":1234", "http://127.0.0.1:1234"),
        ("http://box", "http://box"),
        ("https://box/ollama/v1/", "https://box/ollama"),
        ("ollama.com", "https://ollama.com"),
    ],
)
def test_host_variables_are_read_as_ollama_reads_them(address, url):
    assert server_url(address, 11434) == url
