// Build elements and fetch data. Text only ever enters the page as text nodes.
"use strict";

const DATA = JSON.parse(document.getElementById("data").textContent);

function build(element, classes, parts) {
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const part of parts.flat(Infinity)) {
    if (part === null || part === undefined || part === false) continue;
    if (part instanceof Node || typeof part !== "object") element.append(part);
    else for (const [name, value] of Object.entries(part)) {
      if (name === "style") Object.assign(element.style, value);
      else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else if (value !== false && value !== null && value !== undefined) element.setAttribute(name, value);
    }
  }
  return element;
}

// h("td.number", {title}, "text", child): a plain object holds attributes.
function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, parts);
}

function svg(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, parts);
}

function queryOf(values) {
  return new URLSearchParams(Object.entries(values).filter(([, value]) => value || value === 0));
}

async function api(name, values = {}) {
  if (DATA.shared) return fromSharedPage(name, values);
  const token = new URLSearchParams(location.search).get("token");
  const response = await fetch(`/api/${name}?${queryOf({ ...values, token })}`);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function fromSharedPage(name, { id, step }) {
  if (name === "run") return DATA.shared.run;
  const prompt = DATA.shared.prompts[`${id}:${step}`];
  if (!prompt) throw new Error("The text of this prompt has been removed.");
  return { ...prompt, messages: prompt.messages.map((index) => DATA.shared.messages[index]) };
}

const href = (view, values = {}) => `#${view}?${queryOf(values)}`;
const go = (view, values) => { location.hash = href(view, values); };
const count = (number) => (number ?? 0).toLocaleString("en");
const clock = (time) => (time ? time.slice(0, 19).replace("T", " ") : "");
const score = (value) => (value === null || value === undefined ? "" : value.toFixed(2));
const cut = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const pill = (status) => h("span.pill", { "data-status": status }, status);
const card = (title, ...parts) => h("section.card", title && h("h2", title), parts);
const note = (text) => h("p.note", text);
const problem = (error) => h("p.problem", { role: "alert" }, error.message);
const tile = (label, value) => h("div.tile", h("span", label), h("strong", value));

function dollars(cost) {
  if (cost === null || cost === undefined) return "unknown";
  return cost === 0 ? "$0" : `$${cost.toFixed(cost >= 1 ? 2 : cost >= 0.0001 ? 4 : 6)}`;
}

function duration(ms) {
  if (ms === null || ms === undefined) return "";
  return ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(ms < 10000 ? 2 : 1)} s`;
}

function runLink(id) {
  if (!id) return null;
  return DATA.shared ? h("code", id.slice(0, 8)) : h("a", { href: href("run", { id }) }, h("code", id.slice(0, 8)));
}

// A column is [title, the cell of a row, the cell's class].
function table(columns, rows, empty) {
  if (!rows.length) return note(empty);
  const cell = (tag, kind, content) => h(tag, { class: kind }, content);
  return h("div.scroll", h("table",
    h("thead", h("tr", columns.map(([title, , kind]) => cell("th", kind, title)))),
    h("tbody", rows.map((row) => h("tr", columns.map(([, of, kind]) => cell("td", kind, of(row))))))));
}

function chooser(label, options, chosen, onchange) {
  return h("select", { "aria-label": label, onchange: (event) => onchange(event.target.value) },
    h("option", { value: "" }, `Any ${label.toLowerCase()}`),
    options.map((option) => h("option", { value: option, selected: option === chosen }, option)));
}

function searchBox(label, value, onchange) {
  return h("input", { type: "search", "aria-label": label, placeholder: label, value,
    onchange: (event) => onchange(event.target.value) });
}
