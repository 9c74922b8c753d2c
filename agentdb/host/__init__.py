"""Settings, keys and the listener: what comes from this machine, and never from the file."""

from agentdb.host.machine import ConfigSource, Host

__all__ = ["ConfigSource", "Host"]
