"""Plant a random word through each way in. `forget` takes it and no more, and a key never lands.

Each way gets one kind of word, at its known cuts. With AGENTDB_TEST_PLANTING_SEED set to any
text, it gets every kind at every cut, which takes some minutes.
"""

import os
import random
import re
import shutil

import pytest
from support import assert_sound, bytes_on_disk, column, results
from support.erasure import assert_only_listed_changed, payloads_of
from support.media import png
from support.server import Say
from support.ways_in import WAYS, Planting

from agentdb import Attachment

pytestmark = pytest.mark.untraced

THOROUGH = "AGENTDB_TEST_PLANTING_SEED" in os.environ
SEED = os.environ.get("AGENTDB_TEST_PLANTING_SEED", "1")
# Where agentdb cuts text short. A prompt's memory ends at 1066, and a chunk at 2048.
CUTS = (120, 160, 200, 400, 500, 600, 800, 1066, 1500, 2000, 2048)
KINDS = ("word", "name", "number")


def letters(chance, count):
    """No vowels and no hex digits, so that no real word or hash has a run of them."""
    return "".join(chance.choices("ghjklmnpqrstvwxz", k=count))


def make_word(kind, chance):
    if kind == "word":
        return letters(chance, 18).title()
    if kind == "name":
        return f"{letters(chance, 9)} {letters(chance, 9)}".title()
    return str(chance.randrange(10**17, 10**18))


def pieces_on_disk(word, path):
    """Runs of its characters that the file holds. Hashes have short runs of digits by chance."""
    size = 9 if word.isdigit() else 6
    pieces = [word[start : start + size].lower() for start in range(len(word) - size + 1)]
    data = bytes_on_disk(path)
    return [piece for piece in pieces if piece.encode() in data]


def entries_holding(db, pieces):
    """For the message of a failure."""
    query = "SELECT kind FROM entries JOIN payloads USING (seq) WHERE instr(lower(body), ?)"
    return sorted({kind for piece in pieces for kind in column(db, query, piece)}) or "no payload"


def make_planting(db, server, word, offset, chance):
    topic = "topic" + letters(chance, 5)
    filler = " ".join(letters(chance, 4) + "o" for _ in range(offset // 6 + 1))
    before = f"{topic} {filler}"[: offset - 1]
    return Planting(db, server, word, topic, f"{before} {word} {topic} again.")


def offsets_for(way, word, chance):
    """One anywhere, and for each cut one that leaves most of the word before that cut."""
    cuts = sorted({*CUTS, *WAYS[way].cuts}) if THOROUGH else WAYS[way].cuts
    return [chance.randrange(12, 300), *(cut - chance.randrange(10, len(word)) for cut in cuts)]


def kinds_for(way):
    if THOROUGH:
        return KINDS
    if WAYS[way].cuts:
        return ["name"]  # only a name is split by a cut between words too
    if "shape" in way or "data" in way:
        return ["number"]  # only a number can be JSON other than a string
    return [random.Random(f"{SEED} {way}").choice(KINDS)]


def look_it_up(planting):
    """A later run. The tools that show least come first, so a whole copy hides no cut one."""
    topic = planting.topic
    calls = [("grep", {"pattern": topic, "glob": "*.md"})]
    calls += [("recall", {"query": topic}), ("search", {"query": topic})]
    planting.run(Say(calls=calls), "Found.", task=topic, conversation=topic)


def plant(way, db, server, word, offsets, chance):
    for offset in offsets:
        planting = make_planting(db, server, word, offset, chance)
        WAYS[way].plant(planting)
        look_it_up(planting)


@pytest.mark.parametrize(("way", "kind"), [(w, kind) for w in WAYS for kind in kinds_for(w)])
def test_forget_leaves_no_piece_of_it(way, kind, db, server):
    chance = random.Random(f"{SEED} {way} {kind}")
    word = make_word(kind, chance)
    offsets = offsets_for(way, word, chance)
    plant(way, db, server, word, offsets, chance)
    server.script("Blue.")
    unrelated = db.run("Name a colour", agent="architect", memory=False).id
    assert pieces_on_disk(word, db.path), "this way planted nothing"

    before, preview = payloads_of(db), db.forget(matching=word, dry_run=True)

    erasure = db.forget(matching=word)

    assert_only_listed_changed(db, before, preview)
    assert erasure.shown_to == preview.shown_to and erasure.complete == (not erasure.shown_to)
    left = pieces_on_disk(word, db.path)
    assert not left, f"left in {entries_holding(db, left)}, from the offsets {offsets}"
    assert db.verify().valid
    replayed = results(db)
    assert replayed[unrelated] == "identical"
    assert set(replayed.values()) <= {"identical", "unavailable"}
    assert db.forget(matching=word).shown_to == erasure.shown_to
    assert db.forget(matching=word, derived=True).complete
    assert results(db)[unrelated] == "identical" and db.verify().valid


@pytest.mark.parametrize("kind", ["word", "number"])
def test_forget_spares_what_only_looks_like_it(kind, db, server):
    chance = random.Random(f"{SEED} {kind} look-alikes")
    word = make_word(kind, chance)[:8]
    forms = ("{}{}", "{1}{0}", "{1}{0}{1}")
    for way in WAYS.values():
        more = str(chance.randrange(1, 9999)) if word.isdigit() else letters(chance, 3)
        way.plant(make_planting(db, server, chance.choice(forms).format(word, more), 40, chance))
    image = png() + b"".join(chance.randbytes(99) + f" {word} ".encode() for _ in range(9))
    db.add_messages(
        "photos", [{"content": "Look", "attachments": [Attachment(image, "image/png")]}]
    )
    before = payloads_of(db)

    erasure = db.forget(matching=word)

    assert erasure.complete and not erasure.erased and payloads_of(db) == before
    assert db.forget(matching=word, whole_words=False, dry_run=True).erased > len(WAYS)


@pytest.mark.parametrize("way", WAYS)
def test_a_credential_never_reaches_the_bytes(way, db, server):
    chance = random.Random(f"{SEED} {way} credential")
    secret = letters(chance, 24).title()
    key = "sk-" + secret
    offsets = offsets_for(way, key, chance)
    plant(way, db, server, key, offsets, chance)

    left = pieces_on_disk(secret, db.path)
    assert not left, f"stored in {entries_holding(db, left)}, from the offsets {offsets}"
    assert_sound(db)


def digests_in(db):
    tables = column(db, "SELECT name FROM sqlite_schema WHERE type = 'table' AND rootpage > 0")
    rows = [row for table in tables for row in db.sql(f'SELECT * FROM "{table}"')]
    texts = [value for row in rows for value in row.values() if isinstance(value, str)]
    return set(re.findall(r"\b[0-9a-f]{12,}\b", " ".join(texts)))


def test_forget_leaves_no_digest_that_a_guess_could_match(open_db, server, project, monkeypatch):
    """Someone who guesses the word can repeat every call, but lacks the redaction key.

    So a digest gives the word away if a right guess yields it too, and a wrong guess does not.
    """

    def file_with(word, name):
        monkeypatch.setenv("AGENTDB_REDACTION_KEY", f"the key of {name}")
        shutil.rmtree(project)  # the same folder each time, since some digests cover its path
        (project / ".agentdb").mkdir(parents=True)
        monkeypatch.chdir(project)
        db, chance = (
            open_db(server.entry(), path=project.parent / f"{name}.db"),
            random.Random(SEED),
        )
        for way in WAYS.values():
            way.plant(make_planting(db, server, word, 40, chance))
        return db

    chance = random.Random(f"{SEED} digests")
    word, other_word = make_word("word", chance), make_word("word", chance)
    wrong_guess = digests_in(file_with(other_word, "wrong"))
    right_guess = digests_in(file_with(word, "right"))
    db = file_with(word, "real")
    telling = (digests_in(db) & right_guess) - wrong_guess
    assert telling, "no digest depends on the word, so this test has nothing to look for"

    db.forget(matching=word)

    data = bytes_on_disk(db.path)
    left = [digest for digest in telling if digest.encode() in data]
    assert not left, {digest: entries_holding(db, [digest]) for digest in left}
