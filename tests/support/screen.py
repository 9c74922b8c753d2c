"""The command in a real pseudo-terminal, and what a person would see there."""

import os
import time

import pexpect
import pyte

from support import COMMAND

UP, CTRL_C, CTRL_D = "\x1b[A", "\x03", "\x04"


class Screen:
    def __init__(self, *arguments):
        self._screen = pyte.Screen(100, 200)
        self._stream = pyte.Stream(self._screen)
        self._process = pexpect.spawn(
            COMMAND,
            list(arguments),
            env=os.environ | {"TERM": "xterm"},
            dimensions=(200, 100),
            encoding="utf-8",
        )
        self._screen.write_process_input = self.type  # it is asked where its cursor is

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.close(force=True)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip()

    def type(self, keys):
        self._process.send(keys)

    def paste(self, text):
        self.type(f"\x1b[200~{text}\x1b[201~")

    def style_of(self, words):
        row, line = next((n, line) for n, line in enumerate(self._screen.display) if words in line)
        return self._screen.buffer[row][line.index(words)]

    def wait_for(self, ending):
        """Until the screen ends in this, perhaps after other words on its last line."""
        self._wait(lambda: self.text.endswith(ending))

    def wait_to_see(self, words):
        self._wait(lambda: words in self.text)

    def exit_code(self):
        self._wait(self._process.eof)
        self._process.close()
        return self._process.exitstatus

    def _wait(self, is_ready):
        deadline = time.monotonic() + 60
        while not is_ready():
            assert time.monotonic() < deadline and not self._process.eof(), self.text
            try:
                self._stream.feed(self._process.read_nonblocking(65_536, 0.1))
            except (pexpect.TIMEOUT, pexpect.EOF):
                continue
