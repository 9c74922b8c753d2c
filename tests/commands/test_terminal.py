"""The command on a real terminal."""

import contextlib
import os
import pty
import subprocess

from support import COMMAND, bytes_on_disk, cli, configure, write


def on_a_terminal(*arguments, typed=""):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    env, shown = os.environ | {"TERM": "xterm"}, b""
    with subprocess.Popen([COMMAND, *arguments], env=env, **streams) as process:
        os.close(theirs)
        os.write(ours, typed.encode())
        with contextlib.suppress(OSError):  # how Linux tells that the other end has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return process.returncode, shown.decode()


def test_forget_shows_what_would_go_and_asks():
    configure()
    cli("remember", "The aardvark is called Bert")
    code, shown = on_a_terminal("forget", "--matching", "aardvark", typed="n\n")
    assert code == 2 and "is called Bert" in shown and b"aardvark" in bytes_on_disk()
    assert on_a_terminal("forget", "--matching", "aardvark", typed="y\n")[0] == 0
    assert b"aardvark" not in bytes_on_disk()


def test_chat_prompts_and_helps_and_ends():
    configure()
    code, shown = on_a_terminal("chat", typed="/help\nHello\n/exit\n")
    assert code == 0 and shown.count("> ") == 3 and shown.count("completed") == 1


def test_long_work_shows_a_bar():
    for number in range(15):
        write(f"docs/{number}.txt", " ".join(f"word{number}x{n}" for n in range(2500)))
    code, shown = on_a_terminal("index", "docs")
    assert code == 0 and "Embedding" in shown and "\x1b[" in shown
