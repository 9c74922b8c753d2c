"""`forget` takes what was named and its copies, leaves the rest, and says what it could not know.

Each thing holds a word of its own, and a model of the file says where that word must and must not
be. Keys, names and texts have random lengths, and things come and go in rounds, so that pages are
split and merged many times.
"""

import os
import random
import re
from dataclasses import dataclass

import pytest
from support import bytes_on_disk, column, results
from support.erasure import assert_only_listed_changed, payloads_of
from support.server import call

SEED = os.environ.get("AGENTDB_TEST_PLANTING_SEED", "1")
WORD = re.compile(rb"qq[g-z]{10}")
USERS = [None, "ann", "anna", "joanne", "104", "1042"]
ROUNDS, WRITES, ERASURES = 12, 120, 12


@dataclass
class Thing:
    kind: str
    user: str | None
    name: str  # its key, its source, its conversation, or its run's id
    id: str


class World:
    def __init__(self, db, server, chance):
        self.db, self.server, self.chance = db, server, chance
        self.things = {}  # by their word
        self.gone = set()
        self.shown = {}  # by run: the words in its prompts
        server.respond = lambda r: "So it is." if r.results else call("recall", query="order")

    def word(self):
        return "qq" + "".join(self.chance.choices("ghjklmnprstvwxz", k=10))

    def handle(self, user):
        return self.db.for_user(user) if user else self.db

    def write(self):
        chance, word = self.chance, self.word()
        user = chance.choice(USERS)
        db, name = self.handle(user), f"{word}-{'x' * chance.randrange(150)}"
        text = f"Order {chance.randrange(10**6)} of {word} " + "and so on " * chance.randrange(60)
        kind = chance.choices(["memory", "document", "message", "edge", "run"], [9, 5, 9, 4, 1])[0]
        id = ""
        if kind == "memory":
            db.remember(f"It was {word} at first", key=name)
            id = db.remember(text, key=name).id
        elif kind == "document":
            db.add_documents([{"id": name, "text": text}])
        elif kind == "message":
            id = db.add_messages(name, [{"content": text}, {"content": f"Yes, {word}"}])[0].id
        elif kind == "edge":
            db.graph.add_edge(name, "orders", f"{word} goods")
        else:
            del self.server.seen[:]
            name = id = db.run(f"Where is my order {word}?", memory=True).id
            said = "".join(request.text for request in self.server.seen).encode()
            self.shown[id] = {found.decode() for found in WORD.findall(said)}
        self.things[word] = Thing(kind, user, name, id)

    def choose(self):
        """Arguments for `forget`, and the words that it must take."""
        word, thing = self.chance.choice(list(self.things.items()))
        scope = {"user": thing.user} if thing.user else {}
        if thing.user and self.chance.random() < 0.08:
            return scope, {w for w, other in self.things.items() if other.user == thing.user}
        if thing.kind == "edge" or self.chance.random() < 0.3:
            return {"matching": word}, {word}
        if thing.kind == "message":
            return {"conversation": thing.name, **scope}, {word}
        if thing.id and self.chance.random() < 0.5:
            return {"id": thing.id[:8]}, {word}
        return {"id": thing.name, **scope}, {word}

    def forget(self):
        db, (named, words) = self.db, self.choose()
        answers = dict(
            zip(*(column(db, f"SELECT {c} FROM runs") for c in ("id", "answer")), strict=True)
        )
        before, preview = payloads_of(db), db.forget(**named, dry_run=True)
        own = {self.things[word].name for word in words} if "matching" not in named else set()
        if list(named) == ["user"]:
            own = column(db, "SELECT id FROM runs WHERE user = ?", named["user"])
        erasure = db.forget(**named)
        assert_only_listed_changed(db, before, preview)
        for row in db.sql("SELECT id, answer FROM runs"):
            assert row["answer"] == (None if row["id"] in own else answers[row["id"]])
            if row["answer"] and self.shown[row["id"]] & words:
                assert row["id"] in erasure.shown_to and not erasure.complete
        if erasure.shown_to and self.chance.random() < 0.3:
            before, preview = payloads_of(db), db.forget(**named, derived=True, dry_run=True)
            assert db.forget(**named, derived=True).complete
            assert_only_listed_changed(db, before, preview)
            assert not any(db.result(id).answer for id in erasure.shown_to)
        self.gone |= words
        self.things = {word: thing for word, thing in self.things.items() if word not in words}

    def check(self):
        found = {word.decode() for word in WORD.findall(bytes_on_disk())}
        assert not found & self.gone
        for word, thing in self.things.items():
            db = self.handle(thing.user)
            if thing.kind == "memory":
                assert word in db.memory.long_term.get(thing.name)
            elif thing.kind == "document":
                assert db.search(word, 1)[0].source == thing.name
            elif thing.kind == "message":
                assert [word in m.content for m in db.memory.messages(thing.name)] == [True] * 2
            elif thing.kind == "edge":
                assert db.graph.neighbours(thing.name).edges
            else:
                assert word in db.trace(thing.id).task


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.untraced
def test_it_takes_what_was_named_and_nothing_else(seed, db, server):
    world = World(db, server, random.Random(f"{SEED} {seed}"))
    for round in range(ROUNDS):
        for _ in range(WRITES):
            world.write()
        for _ in range(ERASURES):
            world.forget()
        if round % 4 == 3:
            world.check()
    assert db.verify().valid and set(results(db).values()) == {"identical", "unavailable"}


@pytest.mark.untraced
def test_no_page_and_no_key_of_the_index_keeps_a_word_of_thousands(db):
    """SQLite 3.51 left such words in pages that it had rearranged, and between an index's pages."""
    chance = random.Random(SEED)
    words, gone = {}, set()
    for _ in range(8):
        for user in map(str, range(20)):
            new = ["qq" + "".join(chance.choices("ghjklmnprstvwxz", k=10)) for _ in range(60)]
            words.setdefault(user, set()).update(new)
            documents = [{"id": w + "-" * chance.randrange(120), "text": w} for w in new]
            db.for_user(user).add_documents(documents)
        for user in chance.sample(sorted(words), 6):
            db.forget(user=user)
            gone |= words.pop(user)
    data = bytes_on_disk()
    assert {word.decode() for word in WORD.findall(data)} & gone == set()
    starts = {word[:size] for some in words.values() for word in some for size in range(13)}
    keys = column(db, "SELECT CAST(substr(term, 14) AS TEXT) FROM document_terms_idx")
    assert len(keys) > 10 and set(keys) <= starts


@pytest.mark.parametrize("how", ["replaced", "current"])
def test_text_that_is_too_much_to_scrub_term_by_term_leaves_the_index_too(how, db):
    chance = random.Random(SEED)
    words = ["qq" + "".join(chance.choices("ghjklmnprstvwxz", k=10)) for _ in range(40_000)]
    db.add_documents([{"id": "other", "text": "The walrus sleeps."}])
    ann = db.for_user("ann")
    ann.add_messages("c", [{"content": " ".join(words[n::400])} for n in range(400)])
    ann.add_documents({"id": str(n), "text": " ".join(words[n::40])} for n in range(40))
    if how == "replaced":
        ann.add_documents({"id": str(n), "text": "Nothing. " * 400} for n in range(40))
    assert db.forget(user="ann").complete
    assert stray(words) == []
    assert db.search("walrus") and db.verify().valid
    assert column(db, "SELECT key FROM cache_info WHERE key LIKE 'terms left%'") == []


def stray(words):
    """The index keeps only the end of a term that starts like the one before it."""
    found = set(re.findall(rb"(?=([ghjklmnprstvwxz]{7}))", bytes_on_disk()))
    return [word for word in words if word[-8:-1].encode() in found]
