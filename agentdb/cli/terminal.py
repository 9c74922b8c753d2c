"""The listener behind the command line: notices and progress on stderr, the answer on stdout."""

import re
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from agentdb.cli.output import err, out, safe
from agentdb.host.listener import Listener

if TYPE_CHECKING:
    from rich.progress import Progress

    from agentdb.cli.markdown import MarkdownStream

_QUIET_SECONDS = 0.4  # quick work shows no progress
_LINE_EVERY_SECONDS = 5  # off a terminal
_HOW = "Answer yes for this call, always for this tool from now on, or no, perhaps with a reason."
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


class Terminal(Listener):
    _preview = ""

    def __init__(self, *, streams: bool) -> None:
        self.last_streamed = ""
        self._streams = streams
        self._streaming = ""
        self._said: set[str] = set()
        self._next_shown: float | None = None
        self._bar: Progress | None = None
        self._markdown: MarkdownStream | None = None
        self._shows_activity = sys.stderr.isatty()

    def mute(self) -> None:
        """Stream no answers, as for a command that makes many runs."""
        self._streams = self._shows_activity = False

    def notice(self, message: str) -> None:
        err(message)

    def info(self, message: str) -> None:
        if message not in self._said:  # a chat would repeat them at every turn
            self._said.add(message)
            err(message)

    def exception(self, message: str) -> None:
        """`activity` has a line for it."""

    def activity(self, message: str) -> None:
        if self._shows_activity:
            click.secho(safe(message), dim=True, err=True)

    def show_answer(self, answer: str) -> None:
        self._write(answer, is_first=True)
        self._end_reply(answer)

    def progress(self, label: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        if done == total:
            self.close()
        elif self._next_shown is None:
            self._next_shown = now + _QUIET_SECONDS
        elif now >= self._next_shown and sys.stderr.isatty():
            bar = self._bar = self._bar or _start_bar()
            bar.update(bar.task_ids[0], description=safe(label), completed=done, total=total)
        elif now >= self._next_shown:
            self._next_shown = now + _LINE_EVERY_SECONDS
            err(f"{label}: {done:,}" + (f" of {total:,}" if total else ""))

    def text(self, delta: str) -> None:
        if self._streams:
            is_first, self._streaming = not self._streaming, self._streaming + delta
            try:
                self._write(delta, is_first=is_first)
            except BrokenPipeError:  # as after `| head`; that must not fail the run
                self._streams, self._streaming = False, ""

    def end_text(self, *, dropped: bool) -> None:
        if self._streaming:
            self._end_reply(self._streaming)
        if dropped:
            err("That reply broke off; its partial text was dropped.")
        self.last_streamed, self._streaming = "" if dropped else self._streaming, ""

    def preview(self, text: str) -> None:
        self._preview = text

    def ask(self, question: str, choices: Sequence[str]) -> str | None:
        preview, self._preview = self._preview, ""
        if not (sys.stdin.isatty() and sys.stderr.isatty()):
            return None
        if preview:  # it stands for the arguments
            question = f"{preview}\n{_HOW}\n{question.partition(' {')[0]}?"
        elif "always" in choices:
            question = f"{_HOW}\n{question}"
        *shown, last = safe(question).split("\n")
        for line in shown:
            click.secho(line, fg=_DIFF_COLOURS.get(line[:1]), err=True)
        try:
            return str(click.prompt(last, type=_Initials(choices), err=True))
        except click.Abort:
            raise KeyboardInterrupt from None

    def close(self) -> None:
        if self._markdown:
            self._end_reply("")
        if self._bar:
            self._bar.stop()
        self._bar = self._next_shown = None

    def _write(self, text: str, *, is_first: bool) -> None:
        """As Markdown on a terminal, unless it is JSON."""
        if is_first and sys.stdout.isatty() and text.lstrip()[:1] not in ("{", "["):
            from agentdb.cli.markdown import MarkdownStream

            self._markdown = MarkdownStream()
        if self._markdown:
            self._markdown.add(text)
        else:
            out(text, end="")

    def _end_reply(self, whole: str) -> None:
        markdown, self._markdown = self._markdown, None
        if markdown:
            markdown.close()
        elif not whole.endswith("\n"):
            out()


class _Initials(click.Choice[str]):
    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        first, *reason = re.split(r"[\s,:]+", value.strip(), maxsplit=1)
        if "no" in self.choices and first.lower() in ("n", "no") and any(reason):
            return f"no: {reason[0]}"
        meant = [choice for choice in self.choices if choice.startswith(value.strip().lower())]
        return super().convert(meant[0] if len(meant) == 1 else value, param, ctx)


def _start_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        MofNCompleteColumn,
        Progress,
        TextColumn,
        TimeRemainingColumn,
    )

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("")
    bar.start()
    return bar
