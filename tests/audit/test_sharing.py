import apsw
from support import bytes_on_disk, cli, cli_json, column, results, write
from support.server import call


def test_a_snapshot_of_one_run_holds_nothing_of_the_others(open_db, server):
    db = open_db(server.entry(), models=True)
    db.add_documents(["Quokkas smile"])
    db.graph.add_edge("quokka", "eats", "leaves")
    db.add_messages("c", [{"content": "Earlier words"}])
    server.script(call("remember", text="A quokka bit me"), "Quokka noted.")
    other = db.run("Tell me of the quokka", agent="architect", tools=[], conversation="other")
    server.script(
        call("delegate", agent="auditor", task="Count the invoices"),
        "Three.",
        "Three invoices.",
        "Trois.",
    )
    parent = db.run("How many invoices?", conversation="c", memory=False)
    fork = db.fork(parent.id, 4)
    made = cli_json("snapshot", "one.db", "--run", "last")
    assert made["valid"] and made["withheld"] > 10 and b"quokka" not in bytes_on_disk("one.db")
    copy = open_db(path="one.db", readonly=True)
    assert list(results(copy).values()) == ["unavailable", "identical", "identical", "identical"]
    assert copy.replay(fork.id).runs[0].answer == "Trois."
    assert "withheld" in cli("replay", other.id, "--db", "one.db", code=2).stderr
    assert copy.verify(head=db.verify().head).valid and db.verify().withheld == 0
    assert not column(
        copy, "SELECT 1 FROM vectors WHERE item >> 20 NOT IN (SELECT seq FROM payloads)"
    )


def test_a_path_in_a_received_file_is_never_followed(open_db, tmp_path):
    from agentdb.documents.readers import Document
    from agentdb.host.settings import Chunking

    write(tmp_path / "private.txt", "swordfish")
    write("docs/.secret", "swordfish")
    db = open_db()
    planted = [
        Document(name, "harmless", origin=name)
        for name in ("docs/../../private.txt", "docs/.secret")
    ]
    db._core.knowledge.library.put(planted, "default", Chunking())
    db.index("docs")
    assert b"swordfish" not in bytes_on_disk()


def test_text_in_a_received_file_cannot_drive_the_terminal(history):
    db, _ = history
    db.snapshot("received.db")
    connection = apsw.Connection("received.db")
    connection.execute(
        "UPDATE entries SET name = name || char(27) || '[2J' WHERE kind IN ('run', 'tool')"
    )
    connection.close()
    for command in (["runs"], ["trace", "last"], ["sql", "SELECT * FROM tool_calls"]):
        said = cli(*command, "--db", "received.db").stdout
        assert "\x1b" not in said and "\\x1b[2J" in said


def test_last_names_the_shared_run_and_withheld_ones_take_one_line(history):
    db, runs = history
    db.snapshot("one.db", run=runs["cited"].id)
    assert "Thirty days" in cli("replay", "--db", "one.db").stdout
    assert cli("replay", "--all", "--db", "one.db").stdout.splitlines()[1:] == [
        "1 identical, 6 withheld"
    ]
