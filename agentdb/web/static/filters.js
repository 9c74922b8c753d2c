// The form that narrows a list, and the links that page through it.

import { apiAside, go } from "./api.js";
import { fill, h } from "./dom.js";
import { clock, count, counted, dayOf, instantOf, ZONE } from "./format.js";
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

/** It offers the file's names of users or of agents. Those that are too many to send are found by typing. */
export function nameField(label, name, query) {
  const field = textField(label, name, query);
  const input = /** @type {HTMLInputElement} */ (field.lastElementChild);
  const offered = h("datalist", { id: `${name}-choices` });
  let [hasAll, latest] = [false, 0];
  const offer = async (typed) => {
    const turn = ++latest;
    const found = await apiAside("choices", { of: name, typed }).catch(() => null); // the list itself reports a failure
    if (!found || turn !== latest) return;
    hasAll = !typed && found.names.length === found.total;
    fill(
      offered,
      found.names.map((value) => h("option", { value })),
    );
  };
  input.setAttribute("list", offered.id);
  input.autocomplete = "off";
  field.addEventListener("pointerenter", () => latest || offer(""));
  input.addEventListener("focus", () => offer(""));
  input.addEventListener("input", () => hasAll || offer(input.value));
  field.append(offered);
  return field;
}

export const whoseFields = (query) => [nameField("User", "user", query), nameField("Agent", "agent", query)];

export const dateFields = (query) => [
  textField("From", "since", query, "yesterday, 7d"),
  textField("To", "until", query, "YYYY-MM-DD"),
];

export const commonFields = (query) => [
  textField("Words or id", "matching", query),
  whoseFields(query),
  dateFields(query),
];

/** What `commonFields` has set, for a link to another list. */
export const commonFilters = ({ matching, user, agent, since, until }) => ({ matching, user, agent, since, until });

export function filterForm(view, fields, button = "Filter") {
  const onsubmit = (event) => {
    event.preventDefault();
    go(view, Object.fromEntries(new FormData(event.target)));
  };
  return h("form.filters", { onsubmit }, fields, h("button", button));
}

/** A bare date is left to the server, so that it means what it does to `--as-of`. */
function momentOfAsOf(typed) {
  const instant = instantOf(typed);
  return instant === typed || typed.includes(":") ? instant : dayOf(instant);
}

/** The query with its times as the server needs them. A day after "To" is included whole. */
export function inUtc(query) {
  const { since, until, as_of } = query;
  return { ...query, since: instantOf(since), until: instantOf(until, true), as_of: momentOfAsOf(as_of) };
}

function range(query) {
  const { since, until } = inUtc(query);
  const shown = (time) => (/^\d{4}-/.test(time) ? clock(time) : `${time} ago`);
  return [since && ` from ${shown(since)}`, until && ` before ${shown(until)}`];
}

/** A list has one kind of thing, and looks for words in only some of its fields. */
export function restOfTheFile({ matching, user }) {
  if (matching) return link("search", { matching, user }, "Search all that the file holds");
  return user && link("holdings", { user }, "All that the file holds of this user");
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
  const older = { ...query, before: rows.at(-1)?.position ?? rows.at(-1)?.entry, skipped: skipped + rows.length };
  return h(
    "div.pager",
    note(
      isWhole ? total : `${count(skipped + 1)} to ${count(skipped + rows.length)} of ${total}`,
      range(query),
      `. Times are in ${ZONE}. `,
      !page.is_total_exact && link(view, { ...query, count: "all" }, "Count them all"),
      " ",
      view !== "holdings" && restOfTheFile(query),
    ),
    query.before && action("Newest", view, { ...query, before: "", skipped: "" }),
    page.more && action("Older", view, older),
  );
}
