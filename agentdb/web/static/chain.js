// Whether the file verifies: a warning on every screen, and a screen of its own.

import { api, apiAside } from "./api.js";
import { fill, find, h } from "./dom.js";
import { clock, count } from "./format.js";
import {
  action,
  block,
  card,
  entryLink,
  link,
  note,
  pill,
  problem,
  runLink,
  spaced,
  table,
  tag,
  tile,
  when,
} from "./parts.js";
import { nextPoll } from "./updates.js";

const RECHECK_MS = 2000;

function warnIfBroken({ verification: v, is_current: isCurrent }) {
  const warning = v?.valid === false && [
    `This file does not verify: ${v.reason}. Do not trust what it shows. `,
    v.broken_at && link("entry", { seq: v.broken_at }, `See entry ${v.broken_at}`),
  ];
  const pending = !(v || isCurrent) && note("The file is still being verified.");
  const said = h("div", warning ? h("p.problem", { role: "alert" }, warning) : pending);
  if (said.textContent !== find("#verdict").textContent) fill(find("#verdict"), ...said.childNodes);
}

/** For as long as the page is open. While the viewer does not answer, the last verdict stands. */
export async function watchTheVerdict() {
  for (;;) {
    await apiAside("verdict").then(warnIfBroken, () => {});
    await nextPoll(RECHECK_MS);
  }
}

function verdictOf({ verification: v, is_current: isCurrent, at }) {
  if (!v) return note("It is being verified. That takes a while for a large file.");
  const removed = (name) => count(v.valid ? v[name] : null);
  const age = `as of ${clock(at * 1000)}${isCurrent ? "" : ". It has changed since, and will be checked again"}`;
  const state = !v.valid ? pill("broken") : isCurrent ? pill("valid") : pill("changed", "was valid");
  return [
    h("p.checks", state, ` ${age}.`),
    h(
      "div.tiles",
      tile("Entries", count(v.entries || null)),
      tile("Erased", removed("erased")),
      tile("Pruned", removed("pruned")),
      tile("Withheld", removed("withheld")),
    ),
    card(
      null,
      block("Head", v.head),
      note("A cut tail or a full rewrite shows only against a head kept elsewhere: agentdb verify --head HASH"),
    ),
  ];
}

function entriesCard({ entries, length, file_id: id }) {
  const hash = (value) => h("code", { title: value }, (value ?? "").slice(0, 10));
  const last = entries.at(-1)?.seq ?? 0;
  return [
    card(
      ["Entries of the file ", h("code", id ?? "")],
      table(
        [
          ["Entry", (e) => entryLink(e.seq)],
          ["Kind", (e) => spaced([e.kind, tag(e.name)]), "wide"],
          ["Run", (e) => runLink(e.run_id)],
          ["Recorded", (e) => when(e.recorded_at), "faint"],
          ["Follows", (e) => hash(e.prev_hash), "faint"],
          ["Hash", (e) => hash(e.hash)],
        ],
        entries,
        "No entries.",
      ),
    ),
    h(
      "div.pager",
      note(`${count(entries.length)} of ${count(length)} entries.`),
      last > 1 && action("Older", "chain", { before: last }),
    ),
  ];
}

export const chainScreen = {
  tab: "Chain",
  title: "Chain",
  async body(query, page) {
    const verdict = await api("verdict", {}, page.signal);
    warnIfBroken(verdict);
    page.updateWhen(async () => JSON.stringify(await api("verdict")) !== JSON.stringify(verdict));
    return [verdictOf(verdict), await api("entries", query, page.signal).then(entriesCard, problem)];
  },
};
