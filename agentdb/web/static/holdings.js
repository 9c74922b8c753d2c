// All that the file holds of one user, or with some words: entries of every kind, each with its state.

import { api } from "./api.js";
import { attachments } from "./attachments.js";
import { h } from "./dom.js";
import { commonFields, commonFilters, filterForm, inUtc, pager } from "./filters.js";
import { count, counted } from "./format.js";
import { card, entryLink, link, markOf, named, note, pill, runLink, spaced, table, when } from "./parts.js";

/** @type {[string, (entry: any) => any, string?][]} */
const HOLDING_COLUMNS = [
  ["Entry", (e) => entryLink(e.entry)],
  ["Kind", (e) => spaced([e.kind, named(e.name, h("small.faint", e.name))]), "wraps"],
  [
    "Text",
    ({ excerpt: [before, found, after], attachments: files }) => [
      before || found
        ? h("span.prose", before, found && h("b.found", found), after)
        : h("span.faint", "Only figures or agentdb's own words"),
      attachments(files),
    ],
    "wide",
  ],
  ["State", (e) => markOf(e.mark) ?? pill(e.state)],
  ["Run", (e) => spaced([runLink(e.run_id), e.step !== null && `step ${e.step}`]), "faint"],
  ["Time", (e) => when(e.at), "faint"],
];

/** @type {[string, (entry: any) => any, string?]} */
const OWNER_COLUMN = ["User", (e) => named(e.user, link("holdings", { user: e.user }, e.user)), "faint wraps"];

export const holdingColumns = (query) => (query.user ? HOLDING_COLUMNS : HOLDING_COLUMNS.toSpliced(4, 0, OWNER_COLUMN));

/** How many there are of each kind in each state. Each figure leads to those entries. */
export function holdingCounts(query, found) {
  const some = (values, ...words) => link("holdings", { ...commonFilters(query), ...values }, words);
  const inState = ({ kind, state, count: number }) => some({ kind, state }, pill(state, `${count(number)} ${state}`));
  const kinds = [...Map.groupBy(found.kinds, (/** @type {any} */ each) => each.kind)];
  const isRecordOnly = (states) => states.every(({ state }) => state === "recorded");
  kinds.sort(([, a], [, b]) => Number(isRecordOnly(a)) - Number(isRecordOnly(b)));
  return [
    h(
      "ul.holding-counts",
      kinds.map(([kind, states]) => h("li", some({ kind }, h("b", kind)), states.map(inState))),
      found.with_attachments > 0 &&
        h("li", some({ kind: "attachment" }, h("b", "with attachments"), ` ${count(found.with_attachments)}`)),
    ),
    !found.is_total_exact && note(`These figures are of the latest ${count(found.total)}.`),
  ];
}

/** For a list that shows only what is current: says how many more the file holds. */
export async function pastHoldings(kind, query, page) {
  if (!query.user && !query.matching?.trim()) return null;
  const past = { ...commonFilters(query), kind, state: "past" };
  const { total, is_total_exact: isExact } = await api("holdings", { ...inUtc(past), size: 1 }, page.signal);
  const words = `${isExact ? "" : "more than "}${counted(total, `${kind} entry`, `${kind} entries`)}`;
  const how = ` that ${total === 1 ? "is" : "are"} no longer current: deleted, expired, replaced or retracted.`;
  return total > 0 && h("p.notice.past-holdings", "The file holds ", link("holdings", past, words), how);
}

async function everyUser(page) {
  const { names, total } = await api("choices", { of: "user" }, page.signal);
  return card(
    counted(total, "user"),
    h(
      "ul.holding-counts",
      names.map((user) => h("li", link("holdings", { user }, user))),
    ),
    names.length < total && note(`These are the first ${count(names.length)}. Type a part of any other's name.`),
    note("Choose a user to see all that the file holds of theirs, or type words to find in any entry."),
  );
}

export const holdingsScreen = {
  tab: "Users",
  title: "What the file holds",
  controls: (query) => filterForm("holdings", commonFields(query)),
  async body(query, page) {
    if (!Object.values(query).some(Boolean)) return everyUser(page);
    const found = await api("holdings", inUtc(query), page.signal);
    const narrowed = [query.kind, query.state === "past" ? "no longer current" : query.state].filter(Boolean);
    return [
      narrowed.length > 0 &&
        note(`Only: ${narrowed.join(", ")}. `, link("holdings", commonFilters(query), "Show every kind and state")),
      found.total > 0 && card(null, holdingCounts(query, found)),
      card(null, table(holdingColumns(query), found.entries, "No entry matches.")),
      pager("holdings", query, found, found.entries, ["entry", "entries"]),
      found.removed > 0 &&
        note(`The text of ${counted(found.removed, "other entry", "other entries")} of theirs was erased or pruned.`),
      query.user &&
        note(
          "A user's entries are the ones that ",
          h("code", "snapshot --user"),
          " exports and ",
          h("code", "forget --user"),
          " erases.",
        ),
    ];
  },
};
