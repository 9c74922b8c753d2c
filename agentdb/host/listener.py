"""How the core talks to whoever is watching, without knowing about terminals."""

import logging
from collections.abc import Sequence

_log = logging.getLogger("agentdb")


class Listener:
    """Override what you need. By default messages go to the `agentdb` logger and nobody is asked.

    Child runs call these methods from their own threads.
    """

    def notice(self, message: str) -> None:
        """Something went less well than it might, such as a skipped file or a failover."""
        _log.warning(message)

    def info(self, message: str) -> None:
        """Something routine, such as the provider that was chosen."""
        _log.info(message)

    def exception(self, message: str) -> None:
        """A tool has raised, and the model is told. The message has the traceback."""
        _log.error(message)

    def activity(self, message: str) -> None:
        """A tool is about to run, or has failed. With what the run has used so far."""

    def progress(self, label: str, done: int, total: int | None) -> None:
        """Long work has advanced. It is over when `done` equals `total`."""

    def text(self, delta: str) -> None:
        """The next piece of a model's reply, as the answer will read."""

    def end_text(self, *, dropped: bool) -> None:
        """That reply is over. If `dropped`, it broke off and is no part of the answer."""

    def preview(self, text: str) -> None:
        """The diff or the command of the call about which `ask` is called next."""

    def ask(self, question: str, choices: Sequence[str]) -> str | None:
        """Return one of `choices`, or None if there is nobody to ask.

        A denial may give its reason, as in "no: use the staging database".
        """
        return None
