// Show the server's tree of a Markdown text, and mark its citations.

import { citation } from "./citations.js";
import { h } from "./dom.js";

const PLAIN_TAGS = new Set("p br hr pre code em strong s ul li blockquote thead tbody tr th td".split(" "));

/** @param {any[]} sources the text's citations, as the server has checked them */
export function markdown(tree, trace, sources) {
  const nodeOf = (node) => {
    if (typeof node === "string") return node;
    const [name, attributes, children] = node;
    const inner = children.map(nodeOf);
    if (name === "cite") return citation(sourceFor(attributes, sources), children[0], trace);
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

function sourceFor(cited, sources) {
  const name = cited.source.replace(/^\.\//, "");
  const isSame = (s) => s.start_line === cited.start_line && s.end_line === cited.end_line;
  const alike = sources.filter(isSame);
  const isNear = (s) => s.source.endsWith(`/${name}`) || name.endsWith(` ${s.source}`);
  return alike.find((s) => s.source === name) ?? alike.find(isNear);
}
