"""Writers that also read through Python's `sqlite3`, fork, and are killed at random.

Each writer notes what agentdb has acknowledged in a ledger, which the file must then match.
"""

import os
import random
import signal
import sqlite3
import sys
import threading
import time
import traceback
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import agentdb
from support import NO_MODELS

LEDGER = "acknowledged"


class Quiet(agentdb.Listener):
    def notice(self, message):
        """Among so many readers, a plain copy is seldom whole."""


def read_with_sqlite3(path):
    # SQLite does not isolate this query from writes of its own process, so it may fail.
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(path)) as connection:
        connection.execute("SELECT count(*), max(hash) FROM entries").fetchall()


def keep_reading(path, chance, pause):
    while True:
        read_with_sqlite3(path)
        time.sleep(chance.uniform(0, pause))


def write(db, key):
    db.remember("written", key=key)
    with open(LEDGER, "a") as ledger:  # noqa: PTH123
        ledger.write(f"{key}\n")


def keep_writing(path, name, pause):
    chance = random.Random(name)
    db = agentdb.open(path, config=NO_MODELS, listener=Quiet())
    forks = chance.random() < 0.3
    if not forks:  # a fork would catch this thread inside its own SQLite, with a mutex held
        reader = (path, random.Random(name), pause)
        threading.Thread(target=keep_reading, args=reader, daemon=True).start()
    for number in count():
        write(db, f"{name}-{number}")
        roll = chance.random()
        if roll < 0.2:
            read_with_sqlite3(path)
        elif roll < 0.3:
            db.close()
            db = agentdb.open(path, config=NO_MODELS, listener=Quiet())
        elif roll < 0.5 and forks:
            child = spawn(write, db, f"{name}-{number}-child")
            write(db, f"{name}-{number}-parent")
            os.waitpid(child, 0)
        time.sleep(chance.uniform(0, pause))


def spawn(work, *arguments):
    if pid := os.fork():
        return pid
    try:
        work(*arguments)
    except BaseException:
        with Path("errors").open("a") as errors:
            traceback.print_exc(file=errors)
    finally:
        os._exit(0)


def main(path, writers, seconds):
    with agentdb.open(path, config=NO_MODELS) as db:
        write(db, "first")  # it also loads the modules, once for all writers
    chance, names, pause = random.Random(0), count(), writers / 1000
    readers = [spawn(keep_reading, path, chance, pause) for _ in range(2)]
    pids = [spawn(keep_writing, path, f"w{next(names)}", pause) for _ in range(writers)]
    deadline, kills = time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        time.sleep(chance.uniform(0, 0.3))
        os.kill(victim := pids.pop(chance.randrange(writers)), signal.SIGKILL)
        os.waitpid(victim, 0)
        pids.append(spawn(keep_writing, path, f"w{next(names)}", pause))
        kills += 1
    for pid in (*pids, *readers):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    print(kills)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
