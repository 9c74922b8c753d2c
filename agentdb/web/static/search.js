// One search over every list.

import { api } from "./api.js";
import { decisionColumns } from "./decisions.js";
import { commonFields, filterForm, inUtc } from "./filters.js";
import { count } from "./format.js";
import { DOCUMENT_COLUMNS, MEMORY_COLUMNS, MESSAGE_COLUMNS } from "./memory.js";
import { action, card, note, table } from "./parts.js";
import { RUN_COLUMNS } from "./runs.js";

/** @type {[string, string, (found: any) => any[], (found: any) => any][]} */
const SEARCHED = [
  ["runs", "Runs", (found) => found.runs, () => RUN_COLUMNS],
  ["decisions", "Decisions", (found) => found.decisions.toReversed(), decisionColumns],
  ["memory", "Memories", (found) => found.memories, () => MEMORY_COLUMNS],
  ["messages", "Messages", (found) => found.messages, () => MESSAGE_COLUMNS],
  ["documents", "Documents", (found) => found.documents, () => DOCUMENT_COLUMNS],
];

export const searchScreen = {
  title: "Search",
  controls: (query) => filterForm("search", commonFields(query), "Search"),
  async body(query, page) {
    const cards = SEARCHED.map(async ([view, title, rowsIn, columnsFor]) => {
      const found = await api(view, { ...inUtc(query), size: 5 }, page.signal);
      const total = `${found.is_total_exact ? "" : "more than "}${count(found.total)}`;
      return card(
        `${title}: ${total}`,
        table(columnsFor(found), rowsIn(found)),
        found.more && action(`All ${title.toLowerCase()} that match`, view, query),
      );
    });
    return [await Promise.all(cards), note("These hold every word that you typed, or have an id that starts with it.")];
  },
};
