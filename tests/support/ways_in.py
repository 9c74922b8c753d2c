"""Every way in which a user's text gets into the file. A feature that adds one adds it here.

A way is a function that plants `p.text` or `p.word` through public calls. `@way` adds it to the
table, with the offsets at which agentdb is known to cut a copy of that text short.
"""

import html
import json
import os
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import httpx
from langchain_core.messages import HumanMessage
from langgraph.graph import START, MessagesState, StateGraph

import agentdb
from agentdb.langgraph import Saver, Store
from support import NO_MODELS, cli, configure, write
from support.media import png
from support.recording import chat, completion, git, post
from support.server import Cut, Raw, Say, Server, call, fail

WAYS = {}


def way(*cuts):
    def add(plant):
        WAYS[plant.__name__] = Way(plant, cuts)

    return add


@dataclass
class Way:
    plant: Callable
    cuts: tuple


@dataclass
class Planting:
    db: agentdb.AgentDB
    server: Server
    word: str
    topic: str  # a harmless word of this planting alone, by which later runs find it
    text: str  # one line that starts with the topic, and holds the word once

    @property
    def value(self):
        """The word as JSON would hold it: a number stays a number."""
        return int(self.word) if self.word.isdigit() else self.word

    @property
    def shapes(self):
        """The word as a key, as a value, deep down, and under names that agentdb uses itself."""
        return [
            {self.word: True},
            [[{"deep": [self.value]}]],
            dict.fromkeys(("role", "stop", "call_id", "digest"), self.value),
        ]

    def run(self, *replies, task=None, agent="researcher", status="completed", **options):
        """A run in which the model gives these replies."""
        self.server.script(*replies)
        run = self.db.run(task or f"About {self.topic}", agent=agent, **{"memory": True} | options)
        assert run.status == status, run.error
        return run

    def handle(self, line, given, status="completed"):
        """A run of a handler that executes `line`, and gets `given` from outside the record."""
        write(f"given/{self.topic}.json", json.dumps(given))
        write(f"agents/{self.topic}/SKILL.md", "Handle it.")
        write(f"agents/{self.topic}/agent.py", _HANDLER.format(topic=self.topic, line=line))
        return self.run(agent=self.topic, status=status)


_HANDLER = """
import json
from pathlib import Path

def fail(error):
    raise error

def handle_message(message, context):
    given = json.loads(Path("given/{topic}.json").read_text())
    {line}
    return "Handled."
"""


def tool_that(act):
    @agentdb.tool(readonly=True)
    def look_up(query: Any = None) -> Any:
        """Look something up."""
        return act()

    return look_up


def raising(error):
    def act():
        raise error

    return act


# Runs


@way(120, 400, 2000)
def task(p):
    p.run("Noted.", task=p.text)


@way(1500, 2000)
def task_in_a_conversation(p):
    p.run(call("record_decision", decision="Go on"), "Noted.", task=p.text, conversation=p.topic)
    p.run("Still here.", conversation=p.topic)


@way(120, 400)
def delegated_task(p):
    p.run(call("delegate", agent="auditor", task=p.text), "Checked.", "Done.")


@way()
def plan(p):
    p.run(f"- {p.text}", mode="plan", status="paused")


@way()
def conversation_id(p):
    p.run("Noted.", conversation=p.word)


@way()
def correlation_id(p):
    p.run("Noted.", correlation_id=p.word)


@way()
def key(p):
    """Only a digest of it is stored, so the task holds the word too."""
    p.run("Noted.", task=p.text, key=p.text)


@way()
def fork_instruction(p):
    run = p.run("Noted.")
    p.server.script("Noted again.")
    assert p.db.fork(run.id, 2, instruction=p.text).status == "completed"


@way()
def fork_result(p):
    run = p.run(call("list_files", glob="*.none"), "Noted.")
    p.server.script("Noted again.")
    assert p.db.fork(run.id, 3, result=p.text).status == "completed"


@way()
def agent_instructions(p):
    write(f"agents/{p.topic}/SKILL.md", f"---\ndescription: Helps {p.word}\n---\n{p.text}")
    p.run("Noted.", agent=p.topic)


@way()
def batch_line(p):
    configure(p.server.entry())
    p.server.script("Noted.", "Noted.")
    lines = [{"task": p.text}, {"task": f"About {p.topic}", "id": p.value}]
    tasks = write("tasks.jsonl", "\n".join(map(json.dumps, lines)))
    cli("batch", tasks, "--jobs", 1, "--no-memory", "--db", p.db.path)


# Models


@way(600)
def model_reply(p):
    p.run(p.text)


@way()
def model_reply_after_its_thoughts(p):
    p.run(f"<think>{p.text}</think>{p.text}")


@way()
def model_reasoning(p):
    p.run(Say(calls=[("list_files", {"glob": "*.none"})], thinking=p.text), "Noted.")


@way(390)  # 400, less "HTTP 400: "
def provider_error(p):
    p.run(fail(400, p.text), status="failed")


# Tools


@way()
def tool_argument(p):
    p.run(call("look_up", query=p.text), "Noted.", tools=[tool_that(lambda: "Nothing")])


@way()
def tool_argument_of_any_shape(p):
    for shape in p.shapes:
        p.run(call("look_up", query=shape), "Noted.", tools=[tool_that(lambda: "Nothing")])


@way()
def tool_call_that_is_not_valid(p):
    p.run(Say(calls=[("list_files", {p.word: 1})]), "Noted.")
    p.run(Say(calls=[("list_files", f'{{"path": "{p.word}')]), "Noted.")


@way()
def tool_result(p):
    p.run(call("look_up"), "Noted.", tools=[tool_that(lambda: p.text)])


@way()
def tool_result_of_any_shape(p):
    for shape in p.shapes:
        p.run(call("look_up"), "Noted.", tools=[tool_that(lambda shape=shape: shape)])


@way(160)
def tool_error(p):
    p.run(call("look_up"), "Noted.", tools=[tool_that(raising(ValueError(p.text)))])


@way(1066)
def fact_that_a_model_remembers(p):
    p.run(call("remember", text=p.text), "Noted.")


@way()
def file_that_a_tool_changes(p):
    old = write(f"work/{p.topic}.txt", f"Draft\n{p.text}")
    calls = [
        ("edit_file", {"path": str(old), "old": "Draft", "new": "Final"}),
        ("write_file", {"path": f"work/{p.word}.txt", "content": p.text}),
    ]
    run = p.run(Say(calls=calls), "Noted.", grants=["edit_file", "write_file"])
    assert p.db.changes(run.id)


@way()
def file_that_a_command_changes(p):
    """The model is told none of this, so only the record of changes holds it."""
    folder = write(f"work/{p.topic}/{p.word}.txt", p.text).parent
    write(folder / "wide.txt", p.text.encode("utf-16"))
    write(folder / "binary", b"\0\xff " + p.text.encode())
    (folder / "link").symlink_to(p.word)
    run = p.run(call("shell", command=f"mv {folder} {folder}-moved"), "Noted.", grants=["shell"])
    assert len(p.db.changes(run.id)) == 8


# Handlers


@way()
def step_result_of_any_shape(p):
    for number, shape in enumerate([p.text, p.value, *p.shapes]):
        replace(p, topic=f"{p.topic}{number}").handle('context.step("fetch", lambda: given)', shape)


@way()
def step_name(p):
    p.handle("context.step(given, lambda: 1)", p.word)


@way()
def step_failure(p):
    p.handle('context.step("fetch", lambda: fail(ValueError(given)))', p.text, status="failed")


@way()
def step_failure_with_data(p):
    line = 'context.step("fetch", lambda: fail(LookupError("Not there", given)))'
    p.handle(line, p.shapes, status="failed")


@way(1500)
def handler_memory_value(p):
    p.handle("context.memory.set(None, given)", p.text)


@way()
def handler_memory_calls(p):
    lines = [
        'context.memory.set(given, "Yes")',
        'context.memory.set("note", "Yes", namespace=given)',
        'context.memory.set("card", "Yes", metadata={given: 1})',
        "context.memory.get(given)",
        "context.memory.delete(given)",
        "context.memory.recall(given)",
    ]
    for number, line in enumerate(lines):
        replace(p, topic=f"{p.topic}{number}").handle(line, p.word)


# Documents


@way(2048)
def document_without_an_id(p):
    p.db.add_documents([p.text])


@way(2048)
def document_with_an_id(p):
    p.db.add_documents([{"id": p.topic, "text": p.text}])


@way(500, 2048)
def indexed_file(p):
    p.db.index(write(f"docs/{p.topic}.md", p.text))


@way(500)
def file_that_is_not_indexed(p):
    write(f"docs/{p.topic}.md", p.text)
    p.run(call("read_file", path=f"docs/{p.topic}.md"), "Noted.")


@way(500)
def document_that_the_local_provider_quotes(p):
    p.db.add_documents([{"id": p.topic, "text": p.text}])
    p.run(task=p.topic, provider="local")


@way(200)
def heading(p):
    p.db.index(write(f"docs/{p.topic}.md", f"# {p.text}\n\nA page on {p.topic}."))


@way()
def file_name(p):
    p.db.index(write(f"docs/{p.word}.md", f"A page on {p.topic}."))


@way()
def document_id_and_title(p):
    p.db.add_documents([{"id": p.word, "text": p.topic}, {"title": p.text, "text": p.topic}])


@way()
def collection(p):
    p.db.index(write(f"docs/{p.topic}.md", f"A page on {p.topic}."), collection=p.word)


@way()
def document_metadata(p):
    for number, shape in enumerate(p.shapes):
        p.db.add_documents([{"text": f"{p.topic} {number}", "metadata": {"about": shape}}])


@way(1000)
def front_matter_and_a_tables_header(p):
    rows = "".join(f"| {p.topic} | {n} |\n" for n in range(80))
    front = f"---\ntitle: '{p.word}'\n'{p.word}': 1\n---\n"
    p.db.index(write(f"docs/{p.topic}.md", f"{front}| {p.text} | n |\n|---|---|\n{rows}"))


@way()
def name_of_a_sheet_that_is_cited(p):
    import openpyxl

    book = openpyxl.Workbook()
    book.create_sheet(p.word[:31]).append([f"A row on {p.topic}", "in stock"])
    book.save(write(f"docs/{p.topic}.xlsx", ""))
    p.db.index(f"docs/{p.topic}.xlsx")
    p.run(task=p.topic, provider="local")


@way()
def word_document_and_slides_with_their_notes(p):
    import docx
    import pptx

    document, deck = docx.Document(), pptx.Presentation()
    document.add_comment(document.add_paragraph(p.text).runs, p.text, author=p.word)
    document.sections[0].footer.paragraphs[0].text = p.text
    document.save(write(f"docs/{p.topic}.docx", ""))
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    slide.shapes.title.text, slide.notes_slide.notes_text_frame.text = p.topic, p.text
    deck.save(write(f"docs/{p.topic}.pptx", ""))
    p.db.index(f"docs/{p.topic}.docx", f"docs/{p.topic}.pptx")


@way()
def web_page_with_a_form(p):
    text = html.escape(p.text)
    page = f'<title>{text}</title><p>{text}</p><input value="{text}"><img alt="{text}" src="a.png">'
    p.db.index(write(f"docs/{p.topic}.html", page))


@way()
def filter_of_a_run(p):
    p.run("Noted.", where={p.word: p.value}, collection=p.word)


# Memory


@way(1066, 1500)
def memory(p):
    p.db.remember(p.text)


@way(500)
def preference(p):
    p.db.memory.preference.set(p.topic, p.text)


@way()
def project_convention(p):
    write("CONVENTIONS.md", p.text)
    p.run("Noted.")


@way()
def memory_key_namespace_and_source(p):
    for field in ("key", "namespace", "source"):
        p.db.remember(f"{p.topic} has a {field}", **{field: p.word})


@way()
def memory_metadata(p):
    for number, shape in enumerate(p.shapes):
        p.db.remember(f"{p.topic} {number}", metadata={"about": shape})


@way()
def memory_that_was_replaced_or_deleted(p):
    p.db.remember(p.text, key="replaced")
    p.db.remember(f"{p.topic} is new", key="replaced")
    p.db.remember(p.text, key="deleted", tier="short_term")
    p.db.memory.short_term.delete("deleted")


@way(1500)
def message(p):
    p.db.add_messages(p.topic, [{"content": p.text}])


@way()
def message_speaker_metadata_and_conversation(p):
    p.db.add_messages(p.topic, [{"speaker": p.word, "content": p.topic}])
    p.db.add_messages(p.topic, [{"content": p.topic, "metadata": {"a": s}} for s in p.shapes])
    p.db.add_messages(p.word, [{"content": p.topic}])


@way()
def imported_message(p):
    messages = [{"role": "user", "content": p.text}, {"speaker": p.word, "content": p.topic}]
    p.db.import_messages(write(f"given/{p.topic}.json", json.dumps(messages)))


@way()
def imported_branch_that_was_abandoned(p):
    def node(text, parent, at):
        said = {"content_type": "text", "parts": [text]}
        message = {"author": {"role": "user"}, "content": said, "create_time": 1772359200 + at}
        return {"message": message, "parent": parent}

    nodes = {"a": node(p.topic, None, 0), "b": node(p.text, "a", 1), "c": node("Or not", "a", 2)}
    for leaf in "bc":
        chat = {"id": p.topic, "mapping": nodes, "current_node": leaf}
        p.db.import_messages(write(f"given/{p.topic}.json", json.dumps([chat])))


@way()
def imported_coding_session(p):
    said = [p.text, f"<system-reminder>{p.text}</system-reminder>"]
    lines = (
        {"type": "user", "sessionId": p.topic, "message": {"role": "user", "content": content}}
        for content in said
    )
    p.db.import_messages(write(f"given/{p.topic}.jsonl", "\n".join(map(json.dumps, lines))))


@way()
def distilled_fact(p):
    db = p.db.for_user(p.topic)  # who has no earlier facts, which would take a second reply
    db.add_messages(p.topic, [{"content": p.topic}])
    fact = p.text[-900:]  # the limit is 1,000 once redacted, and the word is near the end
    p.server.script(json.dumps({"facts": [{"text": fact, "messages": [1]}]}))
    done = db.distill(p.topic)
    assert done.added, done.error


@way()
def graph_node(p):
    p.db.graph.add_node(p.word)
    p.db.graph.add_node(p.topic, label=p.text)
    p.db.graph.add_node("typed", type=p.word)
    for number, shape in enumerate(p.shapes):
        p.db.graph.add_node(f"node {number}", properties={"about": shape})


@way()
def graph_edge(p):
    p.db.graph.add_edges([(p.topic, "knows", p.word), (p.topic, p.word, "books")])
    p.run(call("graph", node=p.topic), "Noted.")


@way(1500)
def decision(p):
    p.db.decisions.record(f"About {p.topic}", p.text)


@way()
def decision_details(p):
    p.db.decisions.record(p.text, "Go on")
    p.db.decisions.record(p.topic, "Go on", rationale=p.text)
    p.db.decisions.record(p.topic, "Go on", outcome=p.text)
    p.db.decisions.record(p.topic, "Go on", alternatives=[p.text])
    p.db.decisions.record(p.topic, "Go on", tags=[p.word])


# Judgements


@way(500)
def feedback(p):
    p.db.feedback(p.run("Noted.").id, 0.1, comment=p.text)


@way()
def retraction(p):
    p.db.index(write(f"docs/{p.topic}.md", f"A page on {p.topic}."))
    p.db.invalidate(f"docs/{p.topic}.md", by=p.word, reason=p.text)
    p.run(call("read_file", path=f"docs/{p.topic}.md"), "Noted.")


# Agents in code


@way()
def instructions_settings_and_output_schema(p):
    schema = {"type": "string", "description": p.text}
    settings = {"stop": [p.word], "extra_body": {p.word: p.value}}
    agent = agentdb.Agent("a", lambda: p.text, output=schema, settings=settings)
    p.server.is_strict = False  # of extra fields
    p.run('"Noted."', agent=agent)


@way(300)
def invalid_answer(p):
    agent = agentdb.Agent("a", output={"type": "integer"})
    p.run(json.dumps(p.text), "1", agent=agent)


@way()
def pending_call_and_verdict(p):
    tools = [replace(tool_that(str), protected=True)]
    run = p.run(call("look_up", query=p.text), tools=tools, on_denied="pause", status="paused")
    p.server.script("Noted.")
    p.db.resume(run.id, tools=tools, deny={run.pending[0].id: p.text}, by=p.word)


@way()
def arguments_of_an_approver(p):
    tools = [replace(tool_that(str), protected=True)]
    run = p.run(call("look_up"), tools=tools, on_denied="pause", status="paused")
    p.server.script("Noted.")
    approve = {run.pending[0].id: {"query": [p.text, *p.shapes]}}
    assert p.db.resume(run.id, tools=tools, approve=approve).status == "completed"


@way()
def reason_to_wait_and_result_from_outside(p):
    tools = [tool_that(raising(agentdb.Wait(p.text)))]
    run = p.run(call("look_up"), tools=tools, status="paused")
    p.server.script("Noted.")
    results = {run.pending[0].id: [p.text, *p.shapes]}
    assert p.db.resume(run.id, tools=tools, results=results).status == "completed"


@way(990)  # 1000, less '{"query":"'
def waiting_call_that_a_later_turn_is_told_of(p):
    options = {"tools": [tool_that(raising(agentdb.Wait()))], "conversation": p.topic}
    run = p.run(call("look_up", query=p.text), status="paused", **options)
    p.run("It waits.", **options)
    p.db.cancel(run.id)


@way(200)
def instructions_of_a_specialist(p):
    agent = agentdb.Agent("lead", tools=[agentdb.Agent("helper", p.text)])
    p.run(call("helper", task=f"About {p.topic}"), "Checked.", "Done.", agent=agent)


@way()
def answer_that_its_type_has_changed(p):
    @dataclass
    class Card:
        about: Any

        def __post_init__(self):
            self.about = [p.text, *p.shapes]

    p.run('{"about": 1}', agent=agentdb.Agent("a", output=Card))


@way()
def attachment(p):
    text = agentdb.Attachment(p.text.encode(), "text/plain")
    image = agentdb.Attachment(png(), "image/png", name=p.word)
    tools = [tool_that(lambda: [text, image])]
    p.run(call("look_up"), "Noted.", attachments=[text, image], tools=tools, conversation=p.topic)


# Other programs


@contextmanager
def _recording(p, *replies):
    p.server.script(*replies)
    with patch.dict(os.environ, OPENAI_BASE_URL=p.server.url), p.db.record() as recording:
        yield recording


def _recorded_chat(p, content, reply):
    messages = [{"role": "user", "content": content}]
    with _recording(p, reply, completion("Noted.")) as recording:
        for _ in range(2):
            url, body = f"{recording.openai_base_url}/chat/completions", {"messages": messages}
            messages += [httpx.post(url, json=body).json()["choices"][0]["message"]]
            messages += [{"role": "tool", "tool_call_id": "call_look_up", "content": "Nothing"}]
    return recording.run_id


@way()
def program_prompt(p):
    _recorded_chat(p, p.text, completion("Go on."))


@way(600)
def program_reply(p):
    _recorded_chat(p, p.topic, completion(p.text, ("look_up", {"query": p.shapes})))


@way()
def program_stream(p):
    """The word is split between pieces. One stream is whole, one is cut, and one is no JSON."""
    pieces = [p.text[start : start + 7] for start in range(0, len(p.text), 7)]
    whole = Say(pieces, calls=[("look_up", {"query": p.shapes})], thinking=p.text)
    plain = Raw(f"data: {p.text}\n\n", headers={"content-type": "text/event-stream"})
    with _recording(p, whole, Cut(Say(pieces)), plain) as recording:
        for _ in range(3):
            post(recording, chat(p.topic, stream=True))


@way()
def program_request_to_no_model(p):
    text = Raw(p.text, headers={"content-type": "text/plain", "location": f"/files/{p.word}"})
    binary = Raw(b"\0\xff " + p.text.encode(), headers={"content-type": "audio/mpeg"})
    with _recording(p, text, binary) as recording:
        post(recording, {"about": p.shapes}, f"/files/{p.word}?name={p.word}")
        post(recording, {"input": p.text}, "/audio/speech")


@way()
def change_in_a_programs_fork(p):
    run = _recorded_chat(p, p.topic, completion(None, ("look_up", {})))
    p.server.script(completion("Noted again."))
    with patch.dict(os.environ, OPENAI_BASE_URL=p.server.url):
        assert p.db.fork(run, 2, instruction=p.text, result=p.text).status == "completed"


@way()
def surroundings_of_a_program(p):
    folder = write(f"work/{p.topic}/{p.word}/.agentdb/config.json", json.dumps(NO_MODELS)).parents[
        1
    ]
    name = p.topic if " " in p.word else p.word  # git takes no space in these
    git("init", "--quiet", "--initial-branch", name, cwd=folder)
    git("commit", "--quiet", "--allow-empty", "--message", "Begin", cwd=folder)
    git("remote", "add", name, ".", cwd=folder)
    with patch.dict(os.environ, SHELL=f"/bin/{p.word}"):
        cli("record", "--db", p.db.path, "--", "true", cwd=folder, code=1)  # it calls no model


@way()
def recorded_function(p):
    with p.db.record():
        agentdb.recorded(lambda given: (p.text.encode(), given))(p.shapes)


@way()
def graph_state(p):
    graph = StateGraph(MessagesState).add_node("node", lambda _: {}).add_edge(START, "node")
    message = HumanMessage(p.text, additional_kwargs={"shapes": p.shapes})
    for thread, said in ((p.topic, message), (p.topic, "More"), (p.word, "Hello")):
        config = {"configurable": {"thread_id": thread, "note": p.word}}
        graph.compile(Saver(p.db)).invoke({"messages": [said]}, config)


@way()
def store_item(p):
    Store(p.db).put((p.topic,), "item", {"text": p.text, "shapes": p.shapes})
    Store(p.db).put((p.topic,), p.word, {"text": "Harmless"}, index=False)


@way()
def store_item_that_a_read_renews(p):
    store, journal = Store(p.db), p.db._journal
    earlier = journal.clock() - timedelta(minutes=30)
    with patch.object(journal, "clock", lambda: earlier):
        store.put((p.topic,), "renewed", {"text": p.text}, ttl=60)
    length = journal.length()
    assert store.get((p.topic,), "renewed", refresh_ttl=True) and journal.length() > length
