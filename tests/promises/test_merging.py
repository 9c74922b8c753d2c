"""Files merge in any order, and twice. Runs replay, users stay apart, erased text stays out."""

import os
import random
import re
import shutil

import pytest
from support import assert_sound, bytes_on_disk, cli, cli_json, column, configure, results, write
from support.server import call

import agentdb
from agentdb.errors import StoreError, UsageError

SEED = os.environ.get("AGENTDB_TEST_PLANTING_SEED", "1")
USERS = (None, "ann", "bob")
OWNED = re.compile(r"(ann|bob)word")


@agentdb.tool(protected=True)
def pay(cents: int) -> str:
    return f"Paid {cents}"


def respond(request):
    task = next(m["content"] for m in reversed(request.body["messages"]) if m["role"] == "user")
    if request.body["messages"][-1]["role"] == "tool" or task == "Help":
        return f"Done: {task}"
    tool, arguments = {
        "Find": ("search", {"query": "note"}),
        "Recall": ("recall", {"query": "note"}),
        "Keep": ("remember", {"text": task, "key": "kept"}),
        "Share": ("delegate", {"agent": "auditor", "task": "Help"}),
        "Pay": ("pay", {"cents": 5}),
    }[task.split()[0]]
    return call(tool, **arguments)


def work(db, chance, count):
    """Each text names its owner, and has a number that no other has."""
    for _ in range(count):
        user = chance.choice(USERS)
        own, text = db.for_user(user) if user else db, f"note {user}word n{chance.getrandbits(48)}n"
        action = chance.choice(["remember", "document", "messages", "fork", "score", *["run"] * 5])
        ended = [run for run in own.runs(status="completed") if not run["parent_run"]]
        if action == "remember":
            own.remember(text, key=chance.choice(["a", "b", None]))
        elif action == "document":
            own.add_documents([{"id": chance.choice("xy"), "text": text}])
        elif action == "messages":
            own.add_messages("c", [{"content": text}])
        elif action == "run":
            verb = chance.choice(["Find", "Recall", "Keep", "Share", "Pay"])
            options = {"conversation": "c"} if chance.random() < 0.5 else {}
            own.run(
                f"{verb} {text}",
                agent="researcher",
                tools=[pay],
                on_denied="pause",
                memory=True,
                **options,
            )
        elif ended and action == "fork":
            own.fork(chance.choice(ended)["id"], 2, tools=[pay], on_denied="pause")
        elif ended:
            own.feedback(chance.choice(ended)["id"], chance.random())


def current(db):
    return [
        sorted(db.sql(f"SELECT user, {columns}"), key=str)
        for columns in (
            "key, content FROM memories WHERE tier = 'long_term'",
            "source, text FROM documents",
            "content FROM messages",
        )
    ]


def files_of(open_db, server, chance):
    """Two unrelated files, a copy of one that has gone its own way, and parts of each."""
    server.respond = respond
    files = [open_db(server.entry(), path=f"{name}.db") for name in "ab"]
    for db in files:
        work(db, chance, 15)
    files.append(open_db(server.entry(), path=shutil.copy("a.db", "c.db")))
    for db in files:
        work(db, chance, 10)
    parts = []
    for number, db in enumerate(files):
        for run in chance.sample(db.runs(limit=99), 2):
            db.snapshot(name := f"part-{number}-{run['id']}.db", run=run["id"])
            parts.append(name)
        db.snapshot(name := f"user-{number}.db", user=column(db, "SELECT name FROM users")[0])
        parts.append(name)
    return files, [*parts, *(db.path for db in files)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.untraced
def test_files_merge_in_any_order_and_twice(seed, open_db, server):
    chance = random.Random(f"{SEED} {seed}")
    files, paths = files_of(open_db, server, chance)
    columns = "id, user, task, answer, status, cost_usd, started_at, ended_at, quality"
    wanted = {row["id"]: row for db in files for row in db.sql(f"SELECT {columns} FROM runs")}
    states = []
    for name in ("one", "two"):
        target, heads = open_db(server.entry(), path=f"{name}.db"), []
        target.for_user("ann").remember("note annword of this file", key="own")
        before = current(target)
        for path in chance.sample(paths, len(paths)):
            assert not target.merge(path).diverged
            heads.append(target.verify().head)
        assert [target.merge(path).entries for path in paths] == [0] * len(paths)
        assert current(target) == before and len(target.for_user("ann").recall("note")) == 1
        rows = {row["id"]: row for row in target.sql(f"SELECT {columns} FROM runs")}
        assert {id: row | {"quality": 0} for id, row in rows.items()} == {
            id: row | {"quality": 0} for id, row in wanted.items()
        }
        assert_sound(target)
        assert all(target.verify(head=head, strict=True).valid for head in heads)
        for db in chance.sample(files, 3):
            target.merge(db.path, knowledge=True)
        assert [target.merge(db.path, knowledge=True).entries for db in files] == [0] * 3
        assert_sound(target)
        assert (found := target.verify(against=files[1].path)).valid, found.reason
        states.append(current(target))
        for user in USERS:
            own = target.for_user(user) if user else target
            texts = [hit.content for hit in (*own.recall("note", 99), *own.search("note", 99))]
            assert texts and {*OWNED.findall(" ".join(texts))} <= {user}
        work(target, chance, 8)
        assert_sound(target)
        target.reindex()
    assert states[0] == states[1]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.untraced
def test_what_was_erased_stays_erased(seed, open_db, server):
    chance = random.Random(f"{SEED} {seed} erased")
    files, paths = files_of(open_db, server, chance)
    target = files[0] if seed % 2 else open_db(server.entry(), path="new.db")
    paths = [path for path in paths if path != target.path]
    target.merge(files[1].path, knowledge=True)
    gone = ["annword"]
    target.forget(user="ann")
    stated = "SELECT id, content FROM memories WHERE tier = 'long_term' UNION ALL "
    stated += "SELECT id, text FROM documents UNION ALL SELECT id, content FROM messages"
    for row in chance.sample(target.sql(stated), 3):
        gone.append(number := re.search(r"n\d+n", row["content"])[0])
        if chance.random() < 0.5:
            target.forget(row["id"], derived=True)
        target.forget(matching=number, derived=True)
    for path in chance.sample(paths * 2, 2 * len(paths)):
        target.merge(path, knowledge=chance.random() < 0.5)
        data = bytes_on_disk(target.path)
        assert [word for word in gone if word.encode() in data] == [], path
    assert target.verify().valid and "ann" not in column(target, "SELECT name FROM users")
    assert set(results(target).values()) == {"identical", "unavailable"}


def test_a_run_that_has_gone_on_is_extended_and_one_that_went_another_way_is_left_out(
    db, server, open_db
):
    server.respond = respond
    configure()
    run = db.run("Pay now", tools=[pay], on_denied="pause")
    paid, refused = (open_db(server.entry(), path=shutil.copy(db.path, f"{n}.db")) for n in "ab")
    paid.resume(run.id, tools=[pay], approve=[run.pending[0].id])
    refused.resume(run.id, tools=[pay], deny=[run.pending[0].id])
    later = refused.run("Recall Pay now")
    refused.fork(run.id, 4, tools=[pay])
    assert db.merge(paid.path).runs == [run.id] and db.result(run.id).status == "completed"
    said = cli("merge", refused.path, code=1).stdout
    assert f"gone another way in this file: {run.id[:8]}" in said
    assert column(db, "SELECT result FROM tool_calls WHERE tool = 'pay'") == ["Paid 5"]
    assert results(db) == {run.id: "identical", later.id: "identical"} and db.verify().valid


def test_the_later_value_of_a_key_is_current_in_either_order(open_db):
    early, late = open_db(path="early.db"), open_db(path="late.db")
    for db, city in ((early, "Leeds"), (late, "York")):
        db.for_user("ann").remember(city, key="home")
        db.index(write("guide.md", f"# Guide\n\nAll about {city}. See [more](more.md)."))
    shutil.copy("late.db", "copy.db")
    assert early.merge("late.db").entries == 0
    late.merge("early.db", knowledge=True)
    early.merge("copy.db", knowledge=True)
    for db in (early, late):
        assert db.for_user("ann").memory.long_term.get("home") == "York"
        assert ["York" in hit.content for hit in db.search("all about Leeds")] == [True]
        assert len(db.graph.neighbours("guide.md").edges) == 1 and db.verify().valid


def test_history_is_not_recalled_as_of_any_time(db, open_db):
    other = open_db(path="other.db")
    other.remember("The gate code is 4711", key="gate")
    other.run("What is the gate code?")
    other.remember("The gate code is 9", key="gate")
    (then,) = column(other, "SELECT started_at FROM runs")
    db.merge(other.path)
    assert other.recall("gate", as_of=then) and not db.recall("gate", as_of=then)
    assert "4711" in db.why("last").text


def test_a_bad_file_is_refused_and_nothing_is_merged(db, open_db):
    import apsw

    configure()
    other = open_db(path="other.db")
    other.run("Name a colour")
    other.close()
    connection = apsw.Connection("other.db")
    connection.execute("UPDATE payloads SET body = replace(body, 'colour', 'flower')")
    connection.close()
    with pytest.raises(StoreError, match="does not verify"):
        db.merge("other.db")
    for handle, path in (
        (db, db.path),
        (db.for_user("ann"), "other.db"),
        (db, write("x.db", "Text")),
    ):
        with pytest.raises(UsageError):
            handle.merge(path)
    assert "no file or folder" in cli("merge", "missing.db", code=2).stderr
    assert cli_json("verify")["entries"] == 0


def test_another_files_erasure_erases_nothing_here_but_is_pointed_out(db, open_db, heard):
    other = open_db(path="other.db")
    run = other.run("Name a colour")
    db.merge(other.path)
    other.forget(run.id)
    db.merge(other.path)
    assert "that this file still holds" in heard and db.trace(run.id).task == "Name a colour"
