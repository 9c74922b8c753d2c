"""Every exception that agentdb raises on purpose. Messages name the cause and the fix."""


class AgentDBError(Exception):
    """The root of the tree."""

    exit_code = 1


class UsageError(AgentDBError):
    """An argument or an input cannot be used."""

    exit_code = 2


class ConfigError(UsageError):
    """The config, a key or an agent's definition is wrong or missing."""


class MissingExtraError(ConfigError):
    """An optional dependency is not installed."""


class NotFoundError(UsageError):
    """No run, agent or other thing goes by that name."""


class RunLockedError(UsageError):
    """Another process is executing the run."""


class InvalidFileError(UsageError):
    """The path does not hold an agentdb file that this version can open."""


class StoreError(AgentDBError):
    """The file could not be read or written. Whatever was committed before is intact."""


class AlteredSchemaError(StoreError):
    """The file's tables or views are not the ones that agentdb made."""


class ModelUnavailableError(AgentDBError):
    """An embedder or a reranker could not be loaded, or gave unusable output."""


class MismatchError(AgentDBError):
    """A program did not make the calls that its recording holds."""


class PublishError(AgentDBError):
    """The findings endpoint refused a request or could not be reached."""
