"""A citation leads to the very text that its run was shown, or is marked as never read."""

import random
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import cli, write
from support.browser import viewer, visit
from support.recording import aim_at, completion, post
from support.server import Say, call

from agentdb.base.passages import Span
from agentdb.journal.kinds.steps import Reading
from agentdb.runs.findings import build_finding
from agentdb.web import run_routes
from agentdb.web.request import ApiCall

FILES = ("notes/a.txt", "notes/b.txt")


class Researcher:
    """A model that takes random steps while its sources change, and notes what it is sent."""

    def __init__(self, db, seed):
        self.db, self.random, self.edits = db, random.Random(seed), 0
        self.shown = {}  # by task: the latest text of each (file, line)
        self.cited = {}
        for file in FILES:
            self.rewrite(file)

    def rewrite(self, file):
        self.edits += 1
        lines = range(1, self.random.randint(4, 7))
        write(file, "".join(f"apple {file} edition {self.edits} line {n}\n" for n in lines))

    def __call__(self, request):
        task = next(m["content"] for m in request.body["messages"] if m["role"] == "user")
        shown = self.shown.setdefault(task, {})
        for result in request.results[-1:]:
            shown |= self.lines_in(result)
        file, first = self.random.choice(FILES), self.random.randint(1, 3)
        if self.random.random() < 0.5:
            self.rewrite(file)
        if self.random.random() < 0.3:
            self.db.index("notes")
        if len(request.results) >= 4:
            return Say(self.answer(task))
        old = Path(file).read_text().split("\n")[first - 1]
        self.edits += 1
        steps = [
            call("search", query=f"apple {self.edits}"),
            call("read_file", path=file, start_line=first, end_line=first + 1),
            call("grep", pattern=f"line {first}|{self.edits}x"),
            call("edit_file", path=file, old=old, new=f"apple edit {self.edits}"),
            call("delegate", agent="auditor", task=f"Part {self.edits}"),
        ]
        return self.random.choice(steps[:3] if task.startswith("Part") else steps)

    def lines_in(self, result):
        if child := re.match(r"Of (Part \d+):", result):
            theirs = self.shown[child[1]]
            wholly_read = [c for c in self.cited[child[1]] if theirs.keys() >= set(c)]
            return {line: theirs[line] for cited in wholly_read for line in cited}
        lines, file = {}, None
        for line in result.split("\n"):
            if header := re.match(r"\[(notes/.+?):", line):
                file = header[1]
            elif numbered := re.fullmatch(r"(\d+)\| (.*)", line):
                lines[file, int(numbered[1])] = numbered[2]
        return lines

    def answer(self, task):
        starts = [(file, n) for file in (*FILES, "invented.md") for n in range(1, 6)]
        spans = [(f, n, n + self.random.randint(0, 1)) for f, n in self.random.sample(starts, 8)]
        self.cited[task] = [[(f, n) for n in range(first, last + 1)] for f, first, last in spans]
        joint = self.random.choice([", ", "; ", "] [", "]["])
        return f"Of {task}: so [{joint.join(f'{f}:{first}-{last}' for f, first, last in spans)}]."


@pytest.mark.parametrize("seed", range(20))
def test_each_citation_leads_to_the_text_that_was_sent_or_is_never_read(db, server, seed):
    server.respond = model = Researcher(db, seed)
    run = db.run("Research", sources=["notes"], grants=["edit_file"])
    view = run_routes.run(ApiCall(db, {"id": run.id}))
    for tree in run_routes.trees_in(view["trace"]):
        result = db.result(tree["run_id"])
        task = result.answer.removeprefix("Of ").split(":")[0]
        shown = model.shown[task]
        assert len(tree["sources"]) == len(result.sources) == len(model.cited[task])
        for lines, source, found in zip(
            model.cited[task], tree["sources"], result.sources, strict=True
        ):
            assert source["verified"] == found.verified == (shown.keys() >= set(lines))
            opened = {}
            for passage in (tree["passages"][at] for at in reversed(source["passages"])):
                for n, text in enumerate(passage["text"].split("\n"), passage["start_line"]):
                    opened[passage["source"], n] = text
            wanted = [shown[line] for line in lines] if found.verified else []
            assert [opened[line] for line in lines if line in opened] == wanted
            if found.entry:
                query = "SELECT body ->> 'text' AS text FROM payloads WHERE seq = ?"
                indexed = db.sql(query, [found.entry])[0]["text"].split("\n")
                assert indexed[found.start_line - 1 : found.end_line] == wanted


@pytest.mark.parametrize(
    "cited",
    [
        "[notes.txt:3, invented.md:12]",
        "[notes.txt:3; invented.md:12]",
        "[notes.txt:3 and invented.md:12]",
        "[notes.txt:3][invented.md:12]",
        "[`notes.txt:3`, `invented.md:12`]",
        "[notes.txt:3, page 2; invented.md:12, sheet Q1, Q2]",
        "[Sources: notes.txt:3, invented.md:12]",
        "[see notes.txt:3, invented.md:12, and others]",
        "(notes.txt:3, invented.md:12)",
        "[notes.txt:3] 保留[invented.md:12]",
        "[notes.txt:3] too[invented.md:12]",
    ],
)
def test_each_member_of_a_group_is_checked(cited):
    finding = build_finding("Task", f"It is so {cited}.", [Reading(Span("notes.txt", 1, 5))])
    (claim,) = finding.claims
    checked = [(source.span.citation, source.verified) for source in claim.sources]
    assert checked == [("[notes.txt:3]", True), ("[invented.md:12]", False)]
    assert finding.confidence == 0


def test_more_lines_of_one_source_are_checked_and_other_brackets_are_no_citations():
    read = [Reading(Span("https://a.test:8/b", 1, 5))]
    answer = "At [10:30] rows[n:3] on a.test:80 held [https://a.test:8/b:2, 4-5, 9]."
    (claim,) = build_finding("Task", answer, read).claims
    assert [(s.start_line, s.verified) for s in claim.sources] == [(2, True), (4, True), (9, False)]
    assert claim.text == "At [10:30] rows[n:3] on a.test:80 held."


def test_an_earlier_run_that_was_recalled_may_be_cited(db, server):
    server.script("Deploys freeze on Fridays.")
    db.run("When do deploys freeze?", memory=True)
    server.respond = lambda request: Say(re.search(r"\[memory/\w+:1\]", request.text)[0])
    run = db.run("When do deploys freeze?", memory=True)
    assert [source.verified for source in run.sources] == [True]
    (passage,) = run_routes.run(ApiCall(db, {"id": run.id}))["trace"]["passages"]
    assert "Deploys freeze on Fridays." in passage["text"]


def test_the_viewer_and_the_page_open_what_was_shown(page, db, server, tmp_path):
    write("notes/a.txt", "Pets are banned.\n")
    write("notes/b.txt", "Rent is due on Monday.\n")
    db.index("notes")
    write("notes/a.txt", "Pets are allowed.\n")
    server.script(
        call("read_file", path="notes/a.txt"),
        call("edit_file", path="notes/a.txt", old="allowed", new="welcome"),
        call("read_file", path="notes/a.txt"),
        call("delegate", agent="auditor", task="Check the rent"),
        call("read_file", path="notes/b.txt"),
        "On Monday [notes/b.txt:1].",
        "So it is [notes/a.txt:1, invented.md:12; notes/b.txt:1].",
    )
    run = db.run("Go", grants=["edit_file"])
    cli("trace", run.id, "--html", "run.html")
    with viewer() as url:
        for address in (url, Path("run.html").resolve().as_uri()):
            visit(page, address, f"run?id={run.id}")
            answer = page.locator(".card", has_text="1 of 3 citations names lines")
            expect(answer.locator(".markdown")).to_have_text(
                "So it is [notes/a.txt:1, invented.md:12 never read; notes/b.txt:1]."
            )
            expect(answer).to_contain_text("0% with citations that the run read")
            answer.get_by_role("button", name="notes/a.txt:1").click()
            expect(page.locator("dialog mark")).to_have_text(
                ["Pets are welcome.", "Pets are allowed."]
            )
            expect(page.locator("dialog")).to_contain_text("Before that, it read otherwise")
            page.keyboard.press("Escape")
            answer.get_by_role("button", name="notes/b.txt:1").click()
            expect(page.locator("dialog mark")).to_have_text(["Rent is due on Monday."])
            expect(page.locator("dialog")).to_contain_text("of run")


def opened(page, url, run):
    visit(page, url, f"run?id={run.id}").locator(".cite button").first.click()
    return page.locator("dialog")


def test_an_earlier_reading_does_not_pass_for_a_later_one_that_was_erased(page, db, server):
    write("a.txt", "Pets are banned.\n")
    replies = iter([*[call("read_file", path="a.txt")] * 2, Say("So it is said [a.txt:1].")])

    def respond(request):
        if request.results:
            write("a.txt", "Pets are allowed, says Zelda Quux.\n")
        return next(replies)

    server.respond = respond
    run = db.run("Go")
    with viewer() as url:
        expect(opened(page, url, run)).not_to_contain_text("has been removed")
        db.forget(matching="Zelda Quux")
        expect(opened(page, url, run).locator("mark")).to_have_text(["Pets are banned."])
        expect(page.locator("dialog")).to_contain_text("may have read otherwise there")


def test_a_shared_turn_cites_what_an_earlier_turn_read(page, db, open_db, server):
    write("notes/a.txt", "Pets are banned.\n")
    db.index("notes")
    server.script(call("read_file", path="notes/a.txt"), *["They are [notes/a.txt:1]."] * 2)
    first, second = (db.run(task, conversation="c") for task in ("Banned?", "Sure?"))
    cli("snapshot", "turn.db", "--run", second.id)
    with viewer("turn.db") as url:
        section = opened(page, url, second).locator("section")
        expect(section).to_have_text("As it was shown in an earlier turn1Pets are banned.")
    open_db(path="other.db").merge(".agentdb/agent.db")
    with viewer("other.db") as url:
        expect(opened(page, url, first)).to_contain_text("came from another file as history")


def test_a_source_may_have_brackets_or_a_placeholder_in_its_name(page, open_db, server):
    redaction = {"enabled": True, "rules": [r"CUST-\d{6}"]}
    db = open_db(server.entry(), observability={"redaction": redaction})
    write("notes/CUST-123456.txt", "Pets are banned.\n")
    write("notes/[id]/page.txt", "Pets are cats.\n")

    def respond(request):
        if not request.results:
            return call("search", query="pets")
        names = sorted(re.findall(r"(?m)^\[(.*):1-1\]", request.results[0]))
        return Say(f"It is so [{names[0]}:1, {names[1]}:1] [app/[slug]/made-up.txt:2].")

    server.respond = respond
    run = db.run("Go", sources=["notes"])
    assert [source.verified for source in run.sources] == [True, True, False]
    with viewer() as url:
        expect(opened(page, url, run).locator("mark")).to_have_text("Pets are banned.")
        expect(page.locator(".markdown").first.locator(".cite")).to_have_count(3)


def test_a_programs_citation_is_not_called_unread(page, db, server, monkeypatch):
    aim_at(monkeypatch, server.origin)
    server.script(completion("Pets are banned here [a.txt:1]."))
    with db.record() as recording:
        told = {"role": "user", "content": "Line 1 of a.txt: Pets are banned."}
        post(recording, {"model": "m", "messages": [told]})
    with viewer() as url:
        main = visit(page, url, f"run?id={recording.run_id}")
        expect(main).to_contain_text("Pets are banned here [a.txt:1].")
        expect(main).not_to_contain_text(re.compile("never read|0% with"))
