// One search over every list, and over every entry that has text.

import { api } from "./api.js";
import { decisionColumns } from "./decisions.js";
import { commonFields, commonFilters, filterForm, inUtc } from "./filters.js";
import { count } from "./format.js";
import { holdingColumns, holdingCounts } from "./holdings.js";
import { DOCUMENT_COLUMNS, MEMORY_COLUMNS, MESSAGE_COLUMNS } from "./memory.js";
import { action, card, note, table } from "./parts.js";
import { RUN_COLUMNS } from "./runs.js";

/** @type {[string, string, (found: any) => any[], (found: any) => any][]} */
const SEARCHED = [
  ["runs", "Runs", (found) => found.runs, () => RUN_COLUMNS],
  ["decisions", "Decisions", (found) => found.decisions.toReversed(), decisionColumns],
  ["memory", "Current memories", (found) => found.memories, () => MEMORY_COLUMNS],
  ["messages", "Current messages", (found) => found.messages, () => MESSAGE_COLUMNS],
  ["documents", "Current documents", (found) => found.documents, () => DOCUMENT_COLUMNS],
];

const totalFound = (found) => `${found.is_total_exact ? "" : "more than "}${count(found.total)}`;

export const searchScreen = {
  title: "Search",
  controls: (query) => filterForm("search", commonFields(query), "Search"),
  async body(asked, page) {
    const query = commonFilters(asked);
    const { holdings, ...lists } = await api("search", { ...inUtc(query), size: 5 }, page.signal);
    const listCard = ([view, title, rowsIn, columnsFor]) =>
      lists[view].total > 0 &&
      card(
        `${title}: ${totalFound(lists[view])}`,
        table(columnsFor(lists[view]), rowsIn(lists[view])),
        lists[view].more && action(`All ${title.toLowerCase()} that match`, view, query),
      );
    return [
      SEARCHED.map(listCard),
      card(
        `Entries of every kind and state: ${totalFound(holdings)}`,
        holdingCounts(query, holdings),
        table(holdingColumns(query), holdings.entries),
        holdings.more && action("All entries that match", "holdings", query),
      ),
      note("These hold every word that you typed, or have an id that starts with it."),
    ];
  },
};
