"""Do some work in a forked process, and kill it just before or just after one of its commits."""

import multiprocessing
import os
import signal

import apsw

_FORK = multiprocessing.get_context("fork")
_PATIENCE_SECONDS = 120


def count_commits(work):
    """Let the work run to its end."""
    watch = _Watch(fatal=None)
    assert _exit_code(work, watch) == 0
    return watch.commits.value


def kill_at(work, commit, side):
    """Commits count from 1, and `side` is "before" or "after".

    Returns the number of the last entry that the process committed, or 0.
    """
    watch = _Watch(fatal=(commit, side))
    assert _exit_code(work, watch) == -signal.SIGKILL
    return watch.newest_entry.value


def _exit_code(work, watch):
    def watched_work():
        apsw.connection_hooks.append(watch.attach)
        work()

    process = _FORK.Process(target=watched_work, daemon=True)
    process.start()
    process.join(_PATIENCE_SECONDS)
    return process.exitcode


class _Watch:
    """Follows commits through SQLite's own hooks, so that the product needs none."""

    def __init__(self, fatal):
        self.commits = _FORK.RawValue("q", 0)  # in shared memory, which outlives the kill
        self.newest_entry = _FORK.RawValue("q", 0)
        self._fatal = fatal
        self._committing = False
        self._inserted = 0

    def attach(self, connection):
        connection.set_update_hook(self._row_changed)
        connection.set_commit_hook(self._before_commit)
        connection.trace_v2(apsw.SQLITE_TRACE_STMT, self._statement_began, id="began")
        connection.trace_v2(apsw.SQLITE_TRACE_PROFILE, self._statement_ended, id="ended")

    def _row_changed(self, operation, database, table, rowid):
        if table == "entries":
            self._inserted = rowid

    def _statement_began(self, event):
        if event["sql"].startswith("VACUUM"):  # it commits without calling the commit hook
            self._before_commit()

    def _before_commit(self):
        self.commits.value += 1
        self._committing = True
        self._reached("before")
        return False  # True would turn the commit into a rollback

    def _statement_ended(self, event):
        if self._committing:
            self._committing = False
            self.newest_entry.value = self._inserted
            self._reached("after")

    def _reached(self, side):
        if (self.commits.value, side) == self._fatal:
            os.kill(os.getpid(), signal.SIGKILL)
