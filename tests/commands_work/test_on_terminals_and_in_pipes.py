"""The command on a real terminal, and in pipes."""

import os
import shutil
import subprocess
import threading
from pathlib import Path

from support import COMMAND, HANDBOOK, bytes_on_disk, cli, cli_json, configure, write
from support.screen import CTRL_C, CTRL_D, UP, Screen
from support.server import Raw, Stalling, call

MARKDOWN = "# Steps\n\nUse **care** with <b> tags.\n\n```sh\nls *x*\n\ndate\n```\n\n- one\n- two"


def test_forget_shows_what_would_go_and_asks():
    configure()
    cli("remember", "The aardvark is called Bert")
    for answer, code in (("n", 2), ("y", 0)):
        with Screen("forget", "--matching", "aardvark") as screen:
            screen.type(f"{answer}\n")
            assert screen.exit_code() == code and "is called Bert" in screen.text
        assert (b"aardvark" in bytes_on_disk()) == (answer == "n")


def test_chat_takes_a_paste_recalls_it_stops_a_turn_and_asks_with_a_diff(server):
    configure(server.entry(price={"input": 30, "output": 150}))
    write("calc.py", "def add(a, b):\n    return a - b\n")
    stalling = Stalling("Thinking it over")
    editing = call("edit_file", path="calc.py", old="a - b", new="a + b")
    server.script("Got them.", Raw(stalling), editing, "Mended.")
    with Screen("chat") as screen:
        screen.wait_for(">")
        screen.paste("one\ntwo\nthree")
        screen.type("\r")
        screen.wait_to_see("Got them.")
        screen.wait_for("\n>")
        screen.type(UP)
        screen.wait_for("> one\ntwo\nthree")
        screen.type("\r")
        screen.wait_to_see("Thinking it")
        screen.type(CTRL_C)
        screen.wait_for("\n>")
        assert stalling.hung_up.wait(10)
        screen.type("/model other\r")
        screen.wait_for("The model is other, of custom-local.\n>")
        screen.type("Mend calc.py\r")
        screen.wait_for("(no, yes, always):")
        assert "-    return a - b\n+    return a + b" in screen.text
        assert screen.style_of("+    return").fg == "green"
        screen.type("y\r")
        screen.wait_to_see("Mended.")
        assert "* edit_file calc.py" in screen.text and "$0.0060 so far" in screen.text
        screen.wait_for("\n>")
        screen.type(CTRL_D)
        assert screen.exit_code() == 0
    assert "a + b" in Path("calc.py").read_text() and server.seen[-1].body["model"] == "other"
    runs = cli_json("sql", "SELECT task, status FROM runs ORDER BY started_at")
    assert [tuple(run.values()) for run in runs] == [
        ("one\ntwo\nthree", "completed"),
        ("one\ntwo\nthree", "paused"),
        ("Mend calc.py", "completed"),
    ]


def test_a_mistyped_command_is_not_sent_and_history_outlasts_a_chat(server):
    configure(server.entry())
    server.script("Hello.")
    cli("chat", stdin="An earlier message\n")
    with Screen("chat") as screen:
        screen.wait_for(">")
        screen.type(UP)
        screen.wait_for("> An earlier message")
        screen.type(CTRL_C)
        screen.wait_for("\n>")
        screen.type("/modle\r")
        screen.wait_to_see("/modle is no command")
    assert len(server.seen) == 1


def test_an_answer_is_markdown_on_a_terminal_and_plain_in_a_pipe(server):
    configure(server.entry())
    server.respond = lambda _: MARKDOWN
    assert cli("run", "Go").stdout == f"{MARKDOWN}\n"
    with Screen("run", "Go") as screen:
        assert screen.exit_code() == 0
        assert screen.text.count("Use care with <b> tags.") == 1 and screen.style_of("care").bold
        assert "ls *x*" in screen.text and "```" not in screen.text


def test_long_work_shows_a_bar(server):
    shown = threading.Event()

    def embed_slowly(request):
        shown.wait(0.5)
        return Raw({"embeddings": [[1, 0]] * len(request.body["input"])})

    server.respond = embed_slowly
    configure(embedder={"provider": "ollama", "model": "m", "baseUrl": server.origin})
    for number in range(15):
        write(f"docs/{number}.txt", " ".join(f"word{number}x{n}" for n in range(2500)))
    with Screen("index", "docs") as screen:
        screen.wait_to_see("Embedding")
        shown.set()
        assert screen.exit_code() == 0


def test_piped_input_is_named_and_left_unread_unless_attached(server):
    configure(server.entry())
    server.respond = lambda _: "Done."
    script = 'printf "one\\ntwo\\n" | while read task; do "$0" run "$task"; done'
    done = subprocess.run(["sh", "-c", script, COMMAND], capture_output=True, text=True)
    assert done.stdout == "Done.\nDone.\n" and done.stderr.count("--attach -") == 1
    assert "--attach" not in cli("run", "Explain", "--attach", "-", stdin="x = 4711").stderr
    assert "x = 4711" in server.seen[-1].text


def test_search_takes_a_source_and_an_include_without_a_match_is_named():
    configure()
    shutil.copytree(HANDBOOK, "docs")
    write("notes/a.md", "Backups are dull.")
    said = cli("index", "docs", "notes", "--include", "*.md", "--include", "*.rst").stderr
    assert '"*.rst" matches no file' in said and "*.md" not in said
    assert [hit["source"] for hit in cli_json("search", "backups", "--source", "notes")] == [
        "notes/a.md"
    ]


def test_one_entry_an_empty_file_in_a_folder_and_csv_in_an_ascii_locale():
    configure()
    cli("remember", "Zo\u00eb", "--db", "all/one.db")
    assert (
        "of 1 entry:"
        in cli("forget", "--matching", "Zo\u00eb", "--db", "all/one.db", code=2).stderr
    )
    write("all/empty.db", "")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = cli("sql", "SELECT content FROM memories", "--db", "all", "--csv", env=ascii_only)
    assert "Zo\u00eb" in done.stdout and "empty.db" in done.stderr
