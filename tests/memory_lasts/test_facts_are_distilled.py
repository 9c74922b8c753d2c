"""Facts that are drawn from conversations."""

import json
import re

import pytest
from support import assert_sound, bytes_on_disk, cli, cli_json, column, configure, write

from agentdb.errors import NotFoundError, UsageError


def respond(request):
    """A model that knows cities, and otherwise answers with the last one that it was shown."""
    prompt = request.body["messages"][-1]["content"]
    if "numbered messages" in prompt:
        said = re.findall(r"^(\d+)\. .*(Paris|Berlin|Rome)", prompt, re.M)
        facts = [{"text": f"The user lives in {city}.", "messages": [int(n)]} for n, city in said]
        return json.dumps({"facts": facts})
    if "numbered facts" in prompt:
        lines = re.findall(r"^(\d+)\. .*lives in (\w+)", prompt, re.M)
        new = re.findall(r"^(\d+)\. ", prompt.partition("New:")[2], re.M)
        changes = {}
        for number, city in (line for line in lines if line[0] in new):
            old = [(int(n), other) for n, other in lines if int(n) < int(number)]
            action = "add" if not old else "skip" if old[-1][1] == city else "replace"
            changes[number] = {"action": action, "old": [n for n, _ in old]}
        return json.dumps(changes)
    return "You live in " + (re.findall("Paris|Berlin", request.text) or ["a city"])[-1]


def say(db, *texts):
    return db.add_messages("c", [{"content": text} for text in texts])


def facts(db, **options):
    return [item.content for item in db.memory.long_term.items(**options)]


@pytest.fixture(autouse=True)
def model(server):
    server.respond = respond


def test_after_moving_one_city_is_current_and_the_other_is_history(open_db, server, clock):
    db = open_db(server.entry(), memory={"distill": True}, clock=clock)
    ann = db.for_user("ann")
    ann.run("I live in Paris", conversation="c")
    ann.run("Where do I live?", conversation="d")
    assert facts(ann) == ["The user lives in Paris."] and facts(db) == []
    then = clock()
    clock.advance(days=7)
    moved = ann.run("I moved to Berlin", conversation="e")
    assert facts(ann) == ["The user lives in Berlin."]
    assert facts(ann, as_of=then) == ["The user lives in Paris."]
    ann.run("Where do I live?", memory=True)
    assert "Berlin" in server.seen[-1].system and "Paris" not in server.seen[-1].system
    assert len(ann.recall("live Paris", as_of=then, tiers=["episodic"])) == 2
    (said, _) = ann.why(ann.memory.long_term.items()[0].id).because
    assert (said.kind, said.text) == ("message", "I moved to Berlin")
    assert ann.run("Hello", conversation="e").id == db.result("last").id != moved.id
    assert_sound(db)
    assert db.replay(current=True).identical


def test_a_stated_fact_is_replaced_and_twice_adds_nothing(db, server):
    db.remember("The customer lives in Paris", key="home")
    say(db, "I moved to Rome", "No, Berlin it is", "Berlin is lovely")
    done = db.distill("c")
    assert (done.messages, done.added, done.replaced, done.skipped) == (3, 0, 2, 1)
    assert db.memory.long_term.get("home") == "The user lives in Berlin." and len(facts(db)) == 1
    head, calls = db.verify().head, len(server.seen)
    assert db.distill("c").run_id is None and (db.verify().head, len(server.seen)) == (head, calls)


def test_what_the_assistant_says_or_the_model_makes_up_is_no_fact(db, server):
    db.add_messages("c", [{"role": "assistant", "content": "You live in Rome?"}, {"content": "Hm"}])
    server.respond = lambda _: '{"facts": [{"text": "The user lives in Rome.", "messages": [1]}]}'
    assert db.distill("c").skipped == 1 and facts(db) == []
    assert "Rome" not in server.seen[0].text


@pytest.mark.parametrize(
    "replies",
    [
        ["Paris, I think."],
        ['{"facts": [{"text": "Lives in Paris", "messages": [9]}]}'],
        ['{"facts": [{"text": " ", "messages": [1]}]}'],
        [None, "{}"],
        [None, '{"2": {"action": "replace", "old": [2]}}'],
    ],
)
def test_an_unusable_reply_stores_nothing_and_it_can_be_tried_again(replies, db, server):
    db.remember("The customer lives in Rome")
    say(db, "I moved to Paris")
    replies = iter(replies)
    server.respond = lambda request: next(replies, None) or respond(request)
    done = db.distill("c")
    assert (done.status, facts(db)) == ("failed", ["The customer lives in Rome"])
    assert "unusable" in done.error and db.distill("c").replaced == 1
    assert db.resume(done.run_id).status == "completed" and len(facts(db)) == 1
    assert_sound(db)


def test_it_stops_at_its_budget_and_goes_on_from_there(db, server):
    say(db, "I live in Paris", *(f"Small talk {n}" for n in range(24)))
    first = db.distill("c", budget_turns=1)
    assert (first.status, first.messages, first.added) == ("paused", 20, 1)
    assert db.distill("c").messages == 5 and "Paris" not in server.seen[-1].text


@pytest.mark.parametrize("how", ["id", "conversation", "retract"])
def test_a_fact_goes_with_its_message(how, db, server):
    reply = [
        {"text": "The user is a vegetarian.", "messages": [1]},
        {"text": "The user owns a cat.", "messages": [2]},
    ]
    changes = {number: {"action": "add"} for number in (1, 2)}
    replies = iter([json.dumps({"facts": reply}), json.dumps(changes), "No meat."])
    server.respond = lambda _: next(replies)
    first, _ = say(db, "Vegetables only for Zorblat", "My cat is asleep")
    db.distill("c")
    db.run("What does the user eat?")
    assert "vegetarian" in server.seen[-1].system
    if how == "retract":
        db.invalidate(first.id, by="ops", reason="A joke")
    else:
        db.forget(**{how: {"id": first.id, "conversation": "c"}[how]})
        assert b"vegetarian" not in bytes_on_disk()
    assert facts(db) == ([] if how == "conversation" else ["The user owns a cat."])
    assert db.verify().valid


def test_a_fact_that_cites_the_wrong_message_goes_with_the_right_one_too(db, server):
    server.respond = lambda _: '{"facts": [{"text": "The user owns a cat.", "messages": [1]}]}'
    _, second = say(db, "Hello there", "My cat is asleep")
    assert db.distill("c").added == 1
    db.forget(second.id)
    assert facts(db) == []


def test_it_is_off_unless_asked_for_and_needs_a_model(db, server):
    db.run("I live in Paris", conversation="c")
    assert column(db, "SELECT agent FROM runs") == ["researcher"]
    with pytest.raises(UsageError, match="needs a language model"):
        db.distill("c", provider="local")
    with pytest.raises(NotFoundError):
        db.distill("absent")
    configure(server.entry())
    assert cli_json("memory", "distill", "c")["added"] == 1
    assert "Messages read: 0." in cli("memory", "distill", "c").stdout


def test_a_fact_that_goes_with_a_matching_message_leaves_no_copy(db):
    say(db, "I live in Paris")
    db.distill("c")
    db.add_messages("e", [{"content": "I moved to Berlin"}])
    db.distill("e")
    assert db.forget(matching="I live in Paris", derived=True).complete
    assert b"paris" not in bytes_on_disk()
    db.distill("e")  # the run that drew this fact had been shown the other
    assert facts(db) == ["The user lives in Berlin."]


def test_the_old_fact_ends_though_the_new_one_is_known(db):
    for city in ("Berlin", "Paris"):
        db.remember(f"The user lives in {city}.")
    say(db, "I moved to Berlin")
    assert db.distill("c").replaced == 1 and facts(db) == ["The user lives in Berlin."]


def test_messages_are_read_again_once_their_distilling_is_retracted(db):
    say(db, "I moved to Berlin")
    db.invalidate(db.distill("c").run_id, by="ops", reason="A weak model")
    assert facts(db) == [] and db.distill("c").added == 1


def test_a_turn_without_memory_is_never_read(db):
    db.run("I live in Paris", conversation="c", memory=False)
    db.run("Hello", conversation="c")
    assert db.distill("c").messages == 1 and facts(db) == []


def test_what_was_said_earlier_never_ends_what_was_said_later(db):
    def distil(conversation, city, at):
        db.add_messages(conversation, [{"content": f"I live in {city}", "at": at}])
        db.distill(conversation)
        return facts(db)

    assert distil("a", "Berlin", "2026-03-01T10:00") == ["The user lives in Berlin."]
    assert distil("b", "Paris", "2021-03-01") == ["The user lives in Berlin."]
    assert distil("c", "Paris", "2026-03-01T09:00") == ["The user lives in Berlin."]
    assert distil("d", "Rome", "2026-03-01T11:00") == ["The user lives in Rome."]


@pytest.mark.parametrize("text", ["我养了一只猫", "Я люблю свою кошку", "Tengo un gato"])
def test_a_fact_in_another_language_is_kept_and_goes_with_its_message(text, db, server):
    server.respond = lambda _: '{"facts": [{"text": "The user owns a cat.", "messages": [1]}]}'
    (message,) = say(db, text)
    assert db.distill("c").added == 1
    db.forget(message.id)
    say(db, "Thanks, that sounds good")
    assert db.distill("c").skipped == 1 and facts(db) == []


@pytest.mark.parametrize(
    "text", ["Go on", "Do it again", "No idea", "Hm", "👍", "Café time, is it?"]
)
def test_short_english_is_no_other_language(text, db, server):
    server.respond = lambda _: '{"facts": [{"text": "Owns a cat.", "messages": [1]}]}'
    say(db, text)
    assert db.distill("c").skipped == 1 and facts(db) == []


@pytest.mark.parametrize("is_one_batch", [False, True])
@pytest.mark.parametrize("again", ["The user lives in Paris.", "The user's home is Paris."])
def test_a_fact_is_as_new_as_the_last_time_it_was_said(again, is_one_batch, db, server):
    steps = [
        ("2020-03-01", "The user lives in Paris.", {"action": "add"}),
        ("2026-03-01", again, {"action": "skip"}),
        ("2021-03-01", "The user lives in Rome.", {"action": "replace", "old": [1]}),
    ]

    def distil(steps):
        db.add_messages("c", [{"content": text, "at": at} for at, text, _ in steps])
        found = [{"text": text, "messages": [n]} for n, (_, text, _) in enumerate(steps, 1)]
        changes = {n: step[2] for n, step in enumerate(steps, len(facts(db)) + 1)}
        replies = iter([{"facts": found}, changes])
        server.respond = lambda _: json.dumps(next(replies))
        assert db.distill("c").status == "completed"

    for batch in [steps] if is_one_batch else [[step] for step in steps]:
        distil(batch)
    assert facts(db) == ["The user lives in Paris."]
    db.invalidate(db.memory.messages("c")[1].id, by="ops", reason="A joke")
    distil([("2022-03-01", *steps[2][1:])])
    assert facts(db) == ["The user lives in Rome."]


def test_a_fact_ends_with_a_message_that_was_taken_back(open_db, server):
    db, said = open_db(server.entry()), {"type": "message", "role": "user", "content": "In Paris"}
    back = {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}}
    db.import_messages(
        write("c.json", json.dumps([line := {"type": "response_item", "payload": said}]))
    )
    db.distill("c")
    assert facts(db) == ["The user lives in Paris."]
    db.import_messages(write("c.json", json.dumps([line, back])))
    assert facts(db) == []
