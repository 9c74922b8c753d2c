"""What Windows lacks is taken away here. That is no run on it."""

import subprocess
import sys

from support import assert_sound, configure
from support.server import call

WITHOUT_POSIX = """
import os, select, signal, sys
import platformdirs.unix  # which Windows would not load
for name in ("fcntl", "termios", "tty", "pty", "pwd", "grp", "resource"):
    sys.modules[name] = None
del os.fork, os.register_at_fork, os.getuid, os.fchmod, select.poll, signal.SIGHUP, signal.SIGKILL
import agentdb.cli
agentdb.cli.main()
"""


def without_posix(*arguments):
    return subprocess.run(
        [sys.executable, "-c", WITHOUT_POSIX, *arguments], capture_output=True, text=True
    )


def test_a_run_pauses_resumes_and_redacts_without_posix_modules(server, open_db):
    configure(server.entry())
    server.script(call("list_files"), "Done.")
    done = without_posix("run", "Use sk-" + "Ab1" * 12, "--budget-turns", "1")
    assert done.returncode == 3, done.stderr
    assert without_posix("resume", "last").stdout == "Done.\n"
    assert "[REDACTED" in server.seen[0].text
    assert_sound(open_db())
