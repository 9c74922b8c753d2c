// The form that narrows a list, and the links that page through it.

import { go } from "./api.js";
import { h } from "./dom.js";
import { clock, count, counted, instantOf, ZONE } from "./format.js";
import { action, link, note } from "./parts.js";

export function textField(label, name, query, placeholder = "") {
  const input = h("input", { type: "search", name, "aria-label": label, placeholder, value: query[name] });
  return h("label", { "data-name": name }, label, input);
}

export function choiceField(label, name, query, options) {
  const all = new Set([...options, query[name]].filter(Boolean));
  const choices = [...all].map((value) => h("option", { value, selected: value === query[name] }, value));
  const onchange = (event) => event.target.form.requestSubmit();
  return h(
    "label",
    label,
    h("select", { name, "aria-label": label, onchange }, h("option", { value: "" }, "any"), choices),
  );
}

export const whoseFields = (query) => [textField("User", "user", query), textField("Agent", "agent", query)];

export const dateFields = (query) => [
  textField("From", "since", query, "yesterday, 7d"),
  textField("To", "until", query, "YYYY-MM-DD"),
];

export const commonFields = (query) => [
  textField("Words or id", "matching", query),
  whoseFields(query),
  dateFields(query),
];

export function filterForm(view, fields, button = "Filter") {
  const onsubmit = (event) => {
    event.preventDefault();
    go(view, Object.fromEntries(new FormData(event.target)));
  };
  return h("form.filters", { onsubmit }, fields, h("button", button));
}

/** The query with its times as the server needs them. A day after "To" is included whole. */
export function inUtc(query) {
  const { since, until, as_of } = query;
  return { ...query, since: instantOf(since), until: instantOf(until, true), as_of: instantOf(as_of, true) };
}

function range(query) {
  const { since, until } = inUtc(query);
  const shown = (time) => (/^\d{4}-/.test(time) ? clock(time) : `${time} ago`);
  return [since && ` from ${shown(since)}`, until && ` before ${shown(until)}`];
}

/**
 * How many there are, which of them are shown, and the way to the rest.
 * @param {string} view
 * @param {[string, string?]} nouns
 * @param {any[]} rows newest first
 */
export function pager(view, query, page, rows, nouns) {
  const skipped = Number(query.skipped ?? 0);
  const total = `${page.is_total_exact ? "" : "more than "}${counted(page.total, ...nouns)}`;
  const isWhole = !page.more && !query.before;
  const older = { ...query, before: rows.at(-1)?.entry, skipped: skipped + rows.length };
  return h(
    "div.pager",
    note(
      isWhole ? total : `${count(skipped + 1)} to ${count(skipped + rows.length)} of ${total}`,
      range(query),
      `. Times are in ${ZONE}. `,
      !page.is_total_exact && link(view, { ...query, count: "all" }, "Count them all"),
    ),
    query.before && action("Newest", view, { ...query, before: "", skipped: "" }),
    page.more && action("Older", view, older),
  );
}
