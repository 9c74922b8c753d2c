// Any one entry: a document or a memory with its cited lines, and the runs that read it.

import { api } from "./api.js";
import { h } from "./dom.js";
import { count, counted } from "./format.js";
import {
  action,
  asText,
  block,
  card,
  clamped,
  decisionLink,
  entryLink,
  folded,
  link,
  markInWords,
  markOf,
  named,
  note,
  numberedLine,
  pill,
  runLink,
  spaced,
  table,
  tag,
  userTag,
  when,
} from "./parts.js";
import { taskOf } from "./runs.js";

function linesCard(query, passage) {
  const { lines, start, first, last } = passage;
  const end = start + lines.length - 1;
  // A memory is cited as one line, however many it has.
  const isCited = (number) =>
    query.from && (!passage.source || (number >= query.from && number <= (query.to ?? query.from)));
  const line = (text, n) => numberedLine(start + n, text, isCited(start + n));
  return card(
    passage.place ? `Text, cited at ${passage.place}` : "Text",
    h("div.lines", lines.map(line)),
    h(
      "div.pager",
      (start > first || end < last) && note(`Lines ${count(start)} to ${count(end)} of ${count(last)}.`),
      start > first && action("Earlier lines", "entry", { ...query, start: Math.max(start - 400, first) }),
      end < last && action("Later lines", "entry", { ...query, start: end + 1 }),
    ),
  );
}

function readersCard(query, { readers, reader_count: total, marks }) {
  const skipped = Number(query.readers ?? 0);
  const shown = skipped + readers.length;
  return card(
    `Read by ${counted(total, "run")}`,
    table(
      [
        ["Run", (run) => runLink(run.id)],
        ["Task", (run) => taskOf(run, marks[run.entry]), "wide"],
        ["Agent", (run) => spaced([named(run.agent), userTag(run.user)]), "faint wraps"],
        ["Started", (run) => when(run.started_at), "faint"],
      ],
      readers,
    ),
    readers.length < total &&
      h(
        "div.pager",
        note(`${count(skipped + 1)} to ${count(shown)} of ${count(total)}.`),
        shown < total && action("Older", "entry", { ...query, readers: shown }),
      ),
  );
}

const storedForm = ({ row, payload }) => [
  block("Facts", row.facts),
  block("Payload", payload),
  block("Hash", row.hash),
  block("Follows", row.prev_hash),
];

export const entryScreen = {
  async body(query, page) {
    const found = await api("entry", query, page.signal);
    const { row, passage, about = {}, marks = {}, reads = [] } = found;
    const title = passage?.source || `Entry ${row.seq}: ${row.kind}`;
    page.entitle(title);
    const heading = [
      h("h1.task", title),
      h(
        "p.byline",
        tag(row.kind),
        tag(row.name),
        entryLink(row.seq),
        row.run_id && h("span", "run ", runLink(row.run_id)),
        row.kind === "decision" && decisionLink(row.id),
        row.ends && h("span", "ends ", entryLink(row.ends)),
        tag(found.user),
        when(row.recorded_at),
        found.is_intact && pill("valid", "verifies"),
      ),
    ];
    if (!found.is_intact) {
      const warning = "This entry, or its link to a neighbour, was altered. Below is what the file holds now.";
      return [heading, h("p.problem", { role: "alert" }, warning), card(null, storedForm(found))];
    }
    const field = ([name, value]) =>
      h(
        "span",
        `${name}: `,
        name === "conversation"
          ? link("messages", { conversation: value, user: found.user }, value)
          : clamped(asText(value), 200),
      );
    return [
      heading,
      markInWords(marks[row.seq]),
      h("p.byline", Object.entries(about).map(field)),
      reads.length > 0 && note("It rests on ", spaced(reads.map((seq) => [entryLink(seq), markOf(marks[seq])]))),
      passage && linesCard(query, passage),
      (passage || found.reader_count > 0) && readersCard(query, found),
      card(null, passage ? folded("stored", "As it is stored", () => storedForm(found)) : storedForm(found)),
    ];
  },
};
