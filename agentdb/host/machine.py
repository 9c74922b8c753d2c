"""The machine that agentdb runs on. All authority comes from here, and none from the file."""

import io
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec

from agentdb.base.compat import lazy
from agentdb.base.files import read_text
from agentdb.base.records import Attached, as_list, nested_too_deeply, to_json
from agentdb.errors import ConfigError, UsageError
from agentdb.host.key import KeyFile
from agentdb.host.listener import Listener
from agentdb.host.settings import (
    Config,
    EmbedderSettings,
    ProviderEntry,
    convert_known,
    read_config,
)
from agentdb.redact import Redactor
from agentdb.redact.known import secrets_in
from agentdb.redact.personal import personal_rules
from agentdb.redact.redactor import without_surrogates

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
# A server's are filled in when it starts. In the others, ${...} may be meant as it stands.
_FILLED_LATER = ("mcp_servers", "rules", "stop")

T = TypeVar("T")


def find_root(start: Path) -> Path:
    """The nearest folder upward that has `.agentdb/`, else `start`."""
    return next((p for p in (start, *start.parents) if (p / ".agentdb").is_dir()), start)


class Host:
    """Settings load on first use, so that reading a file needs no valid config."""

    def __init__(
        self,
        config: ConfigSource = None,
        listener: Listener | None = None,
        root: str | os.PathLike[str] | None = None,
    ) -> None:
        self.root = find_root(Path.cwd()) if root is None else Path(root).expanduser().resolve()
        if not self.root.is_dir():
            raise UsageError(f"The root {self.root} is no folder.")
        self.listener = listener or Listener()
        self._source = config if config is None or isinstance(config, Mapping) else Path(config)
        self._noticed: set[str] = set()
        self.key_file = KeyFile()  # `Core` replaces it with that of the file
        self.given_key: bytes | None = None  # on a cluster's worker, the caller's
        self._hidden_key: bytes | None = None

    def notice_once(self, message: str) -> None:
        if message not in self._noticed:
            self._noticed.add(message)
            self.listener.notice(message)

    @lazy
    def env(self) -> Mapping[str, str]:
        """The environment over the project's `.env`. The process's own is left as it is."""
        return {**dotenv_in(self.root), **os.environ}

    def path(self, setting: str) -> Path:
        """A path in the config counts from the project's root."""
        return self.root / Path(setting).expanduser()

    def variable(self, name: str) -> str | None:
        return self.env.get(name, "").strip() or None

    def expand(self, text: str) -> str:
        """Fill in ${NAME} and ${NAME:-default}."""

        def value(match: re.Match[str]) -> str:
            if (found := self.variable(match[1]) or match[2]) is None:
                raise ConfigError(f"{match[1]} is not set.")
            return found

        return _VARIABLE.sub(value, text)

    @property
    def default_db(self) -> Path:
        if named := self.variable("AGENTDB_DB"):
            return Path(named) if "AGENTDB_DB" in os.environ else self.root / named
        return self.root / ".agentdb" / "agent.db"

    @lazy
    def config_path(self) -> Path | None:
        if self._source is not None:
            return self._source.absolute() if isinstance(self._source, Path) else None
        paths = (self.root / folder / "config.json" for folder in (".agentdb", ".agenthood"))
        return next((path for path in paths if path.exists()), None)

    @lazy
    def config(self) -> Config:
        if isinstance(self._source, Mapping):
            return self._filled_in(convert_known(self._source, Config, "config", self.notice_once))
        if self.config_path is None:
            return Config()
        return self._filled_in(read_config(self.config_path, self.notice_once))

    def _filled_in(self, setting: T) -> T:
        """With each ${NAME}. A key or an address that lacks its variable fails when it is used."""
        result: Any = setting
        if isinstance(setting, str):
            try:
                result = self.expand(setting)
            except ConfigError as error:
                self.notice_once(f"The config names a variable, and {error}")
        elif isinstance(setting, msgspec.Struct):
            fields = msgspec.structs.asdict(setting).items()
            filled = {name: self._filled_in(v) for name, v in fields if name not in _FILLED_LATER}
            result = msgspec.structs.replace(setting, **filled)
        elif isinstance(setting, list | tuple):
            result = type(setting)(map(self._filled_in, setting))
        elif isinstance(setting, dict):
            result = {name: self._filled_in(value) for name, value in setting.items()}
        return cast(T, result)

    @lazy
    def cache_folder(self) -> Path:
        """Beside the model hub's downloads, so that one folder holds all of a model's files."""
        if named := self.variable("AGENTDB_CACHE_DIR"):
            return Path(named).expanduser()
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        hub_home = os.environ.get("HF_HOME") or f"{caches}/huggingface"
        return Path(hub_home, "assets", "agentdb").expanduser()

    def key(self) -> bytes:
        """The redaction key."""
        if not self.given_key and (named := self.variable("AGENTDB_REDACTION_KEY")):
            return named.encode()
        key = self.given_key or self.key_file()
        if key != self._hidden_key:  # the shell tool can read its file
            self._hidden_key = key
            self.redactor.add_secrets(key.decode(errors="replace"))
        return key

    @lazy
    def redactor(self) -> Redactor:
        config = self.config
        keyed: list[ProviderEntry | EmbedderSettings] = [*config.chain, config.embedder]
        named = [entry.api_key_env for entry in keyed] + [config.publish.api_key_env]
        secrets = [config.api_key, config.sentry.dsn, *(entry.api_key for entry in keyed)]
        secrets += [self.variable(name) for name in named if name]
        for name, value in self.env.items():
            secrets += secrets_in(name, value.strip())
        for server in config.mcp_servers.values():
            settings = [*server.env.items()]
            for name, value in server.headers.items():  # "Bearer abc" holds the key abc
                name = name.lower().replace("authorization", "token").replace("-", "_")
                settings.append((name, value.rpartition(" ")[2]))
            for name, value in settings:
                with suppress(ConfigError):  # that is reported when the server is started
                    secrets += secrets_in(name, self.expand(value))
        rules = []
        if (personal := config.observability.redaction).enabled:
            rules = personal_rules(personal.rules, personal.paths)
        known = (secret.strip() for secret in secrets if secret)
        return Redactor(self.key, known, rules, lambda: self.key_file.spare())

    def accept_text(self, text: str, what: str) -> str:
        """Check a caller's text against the limit."""
        if not isinstance(text, str) or not text.strip():
            raise UsageError(f"The {what} must be text, and not empty.")
        self.require_within_limit({what: text})
        return without_surrogates(text)

    def require_within_limit(self, fields: Mapping[str, Any]) -> None:
        """A caller's texts and data, by what an error calls them. Data counts as its JSON."""
        limit = self.config.limits.text_bytes
        for what, value in fields.items():
            if value and _bytes_in(value, limit) > limit:
                raise UsageError(
                    f"The {what} is over the limit of {limit:,} bytes (limits.textBytes)."
                )

    def accept_attachments(self, given: Any) -> list[tuple[Attached, bytes]]:
        """Check a caller's paths and attachments against the limits, and read them."""
        if not given:
            return []
        from agentdb.base.attachments import Attachment, attach

        limits = self.config.limits
        items = [given] if isinstance(given, Attachment | bytes) else as_list(given)
        attached = [attach(item, limits.attachment_bytes) for item in items]
        for item, _ in attached:
            if item.text is not None and item.size > limits.text_bytes:
                raise UsageError(
                    f"The text of {item.label} is over the limit of {limits.text_bytes:,} bytes "
                    "(limits.textBytes). Index it as a source."
                )
        return attached


def _bytes_in(value: Any, enough: int) -> int:
    if isinstance(value, str):
        return len(value[: enough + 1].encode(errors="replace"))
    try:
        return len(to_json(value))
    except (TypeError, ValueError, RecursionError):  # whoever stores it mends it, or says why not
        return 0 if nested_too_deeply(value) else len(ascii(value))


def dotenv_in(folder: Path) -> dict[str, str]:
    if not (path := folder / ".env").is_file():
        return {}
    from dotenv import dotenv_values

    values = dotenv_values(stream=io.StringIO(read_text(path, ConfigError)))
    return {name: value for name, value in values.items() if value is not None}
