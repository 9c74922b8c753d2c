// The pieces that every screen is made of.

import { DATA, href } from "./api.js";
import { fill, h } from "./dom.js";
import { clock, count } from "./format.js";

export const pill = (status, text = status) => h("span.pill", { "data-status": status }, text);
export const tag = (text) => text && h("span.tag", text);
/** A user's, an agent's or a collection's. In a wide table a long one is cut, and its title has all of it. */
export const named = (name, shown = name) => name && h("span.name", { title: name }, shown);
export const userTag = (user) => named(user, tag(user));
const COLOURS = 8;
/** The attributes that give the nth lane or agent its colour. */
export const series = (n) => ({ "data-series": n % COLOURS });
export const card = (title, ...parts) => h("section.card", title && h("h2", title), parts);
export const note = (...parts) => h("p.note", parts);
export const problem = (error) => h("p.problem", { role: "alert" }, error.message);
export const tile = (label, value) => h("div.tile", h("span", label), h("strong", value));
export const when = (time) => time && h("time", { datetime: time, title: time }, clock(time));
export const spaced = (parts) => parts.filter(Boolean).flatMap((part) => [part, " "]);

/** A page of one run has no other views to lead to. */
export function link(view, values, ...parts) {
  return DATA.shared ? h("span", parts) : h("a", { href: href(view, values) }, parts);
}

export const action = (text, view, values) => !DATA.shared && h("a.button", { href: href(view, values) }, text);
const idLink = (view) => (id) => id && link(view, { id }, h("code", { title: id }, id.slice(0, 8)));
export const runLink = idLink("run");
export const decisionLink = idLink("decisions");
export const thingLink = idLink("entry");
export const entryLink = (seq) => seq && link("entry", { seq }, h("code", `#${seq}`));

/** What has become of an entry: retracted, erased, superseded and so on. */
export function markOf(mark) {
  if (!mark) return null;
  const shown = pill(mark.how);
  return mark.entry ? link("entry", { seq: mark.entry }, shown) : shown;
}

const MARKS_IN_WORDS = {
  history: "This came from another file as history, so no search or recall here finds it",
  expired: "This has expired",
};

export function markInWords(mark) {
  if (!mark) return null;
  const grounds = [mark.by && ` by ${mark.by}`, mark.reason && `: ${mark.reason}`];
  return h("p.notice", MARKS_IN_WORDS[mark.how] ?? `This was ${mark.how}`, grounds, ". ", entryLink(mark.entry));
}

/**
 * The start of a long text, with a button for the rest.
 * @param {string} text
 * @param {(text: string) => any} wrap
 */
export function clamped(text, most = 300, wrap = (shown) => shown) {
  const letters = text.length > most ? [...text] : [];
  if (letters.length <= most * 1.2) return h("span.prose", wrap(text));
  const whole = h("span.prose", { tabindex: -1 });
  const onclick = () => {
    fill(whole, wrap(text));
    whole.focus();
  };
  const rest = h("button.more", { type: "button", onclick }, `${count(letters.length - most)} more characters`);
  fill(whole, wrap(`${letters.slice(0, most).join("")}…`), " ", rest);
  return whole;
}

export const numberedLine = (number, text, isCited) =>
  h("div.line", h("span.ordinal", number), h(isCited ? "mark" : "span", clamped(text, 4000)));

export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

export function block(title, value) {
  if (value === undefined || value === null || value === "") return null;
  return [title && h("h3", title), h("pre", clamped(asText(value), 2000))];
}

/** It builds its content when it is first opened. `key` lets it stay open when a page updates. */
export function folded(key, summary, content, attributes = {}) {
  const details = h("details", { "data-key": key, ...attributes }, h("summary", summary));
  details.addEventListener("toggle", () => details.append(h("div.inside", content())), { once: true });
  return details;
}

/**
 * A column is its title, the cell of a row, and the cell's class. In a narrow window each row
 * becomes a card, so that no column is lost.
 * @param {[string, (row: any) => any, string?][]} columns
 * @param {any[]} rows
 */
export function table(columns, rows, empty = "", kind = "stacks") {
  if (!rows.length) return empty && note(empty);
  const head = columns.map(([title, , style]) => h("th", { class: style, scope: "col" }, title));
  const cells = (row) => columns.map(([title, of, style]) => h("td", { class: style, "data-title": title }, of(row)));
  const keyOf = ({ id, seq }) => (id ?? seq) && `row ${id ?? seq}`;
  const body = rows.map((row) => h("tr", { "data-key": keyOf(row) }, cells(row)));
  return h("div.scroll", h("table", { class: kind }, h("thead", h("tr", head)), h("tbody", body)));
}

export function save(name, data) {
  const address = URL.createObjectURL(new Blob([data], { type: "application/octet-stream" }));
  h("a", { href: address, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(address), 60_000);
}
