// Show the server's tree of a Markdown text, and turn its citations into links.

import { h } from "./dom.js";
import { link, markOf, pill } from "./parts.js";

const PLAIN_TAGS = new Set("p br hr pre code em strong s ul li blockquote thead tbody tr th td".split(" "));

/** @param {any} view the run's `sources` and `marks` */
export function markdown(tree, view) {
  const nodeOf = (node) => {
    if (typeof node === "string") return node;
    const [name, attributes, children] = node;
    const inner = children.map(nodeOf);
    if (name === "cite") return citation(sourceFor(attributes, view), children[0], view);
    if (name === "a") return outsideLink(String(attributes.href), inner);
    if (name === "ol") return h("ol", { start: Number(attributes.start ?? 1) }, inner);
    if (name === "table") return h("div.scroll", h("table", inner));
    if (/^h\d$/.test(name)) return h("h4", inner);
    return h(PLAIN_TAGS.has(name) ? name : "span", inner);
  };
  return h("div.markdown", tree.map(nodeOf));
}

/** Its address is always shown, since its words could say anything. */
function outsideLink(address, words) {
  if (!/^https?:\/\//i.test(address)) return [words, ` (${address})`];
  const anchor = h("a", { href: address, target: "_blank", rel: "noreferrer noopener" }, address);
  return words.join("") === address ? anchor : [words, " (", anchor, ")"];
}

function sourceFor(cited, view) {
  const name = cited.source.replace(/^\.\//, "");
  const isSame = (s) => s.start_line === cited.start_line && s.end_line === cited.end_line;
  const alike = view.sources.filter(isSame);
  return alike.find((s) => s.source === name) ?? alike.find((s) => s.source.endsWith(`/${name}`));
}

export function citation(source, text, view) {
  if (!source) return h("code", text);
  if (!source.verified) return h("span.cite", { "data-status": "error" }, text, " ", pill("error", "never read"));
  const mark = view.marks[source.entry];
  const seq = source.entry ?? source.shown_at;
  const place = { seq, source: source.source, from: source.start_line, to: source.end_line };
  const shown = seq ? link("entry", place, text) : text;
  return h("span.cite", { "data-status": mark?.how ?? (source.cited ? "ok" : "read") }, shown, markOf(mark));
}

export function citationOf(source, view) {
  const end = source.end_line === source.start_line ? "" : `-${source.end_line}`;
  const place = source.place ? `, ${source.place}` : "";
  return citation(source, `[${source.source}:${source.start_line}${end}${place}]`, view);
}
