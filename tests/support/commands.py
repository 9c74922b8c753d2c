"""Call the `agentdb` command without paying for a new interpreter and its models each time."""

import logging
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, chdir, contextmanager
from unittest import mock


def call_here(command, stdin, cwd=None):
    """Like `subprocess.run`. The standard streams are real files, which its children inherit."""
    from agentdb.cli import cli

    caller = os.getpid()
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(3)]
        files[0].write(stdin)
        files[0].seek(0)
        with (
            chdir(cwd or "."),
            mock.patch.object(sys, "argv", command),
            mock.patch.object(logging.root, "handlers", []),  # pytest's would keep logs off stderr
            _redirected("stdin", 0, files[0], "r"),
            _redirected("stdout", 1, files[1], "w"),
            _redirected("stderr", 2, files[2], "w"),
        ):
            try:
                cli(prog_name="agentdb")
            except SystemExit as end:
                code = end.code or 0
        if os.getpid() != caller:  # a child that the command forked must not go on as pytest
            os._exit(code)
        for file in files:
            file.seek(0)
        return subprocess.CompletedProcess(command, code, files[1].read(), files[2].read())


@contextmanager
def _redirected(name, descriptor, file, mode):
    earlier = os.dup(descriptor)
    os.dup2(file.fileno(), descriptor)
    try:
        with open(descriptor, mode, closefd=False) as stream, mock.patch.object(sys, name, stream):
            yield
    finally:
        os.dup2(earlier, descriptor)
        os.close(earlier)
