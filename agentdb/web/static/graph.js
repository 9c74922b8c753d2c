// The knowledge graph. Each edge has a line of its own, so that names and directions can be read.

import { api } from "./api.js";
import { h } from "./dom.js";
import { filterForm, nameField, restOfTheFile, textField } from "./filters.js";
import { count, counted } from "./format.js";
import { action, card, link, note, spaced } from "./parts.js";

export const graphScreen = {
  tab: "Graph",
  title: "Knowledge graph",
  controls: (query) =>
    filterForm("knowledge", [textField("Around a node", "node", query), nameField("User", "user", query)]),
  async body(query, page) {
    const found = await api("knowledge", { depth: 1, ...query }, page.signal);
    const nodes = new Map(found.nodes.map((node) => [node.id, node]));
    const named = (id) => {
      const { label = id, type = "mention" } = nodes.get(id) ?? {};
      const words = [h("b", label), h("small", label.startsWith(id) ? type : `${id} · ${type}`)];
      return h(
        "span.node",
        { "data-type": type, "data-marked": id === found.chosen },
        link("knowledge", { node: id, user: query.user }, words),
      );
    };
    const arrow = (edge) =>
      h("div.triple", h("span.relation", link("entry", { seq: edge.entry }, edge.relation)), named(edge.target));
    const fans = [...Map.groupBy(found.edges, (/** @type {any} */ edge) => edge.source)];
    const [start, shown] = [Number(query.start ?? 0), found.edges.length + found.lone.length];
    const whole = `${counted(found.edge_count, "edge")} and ${counted(found.lone_count, "node")} without any`;
    return [
      card(
        null,
        fans.map(([source, edges]) => h("div.fan", named(source), h("div", edges.map(arrow)))),
        found.lone.length > 0 && h("p.lone", spaced(found.lone.map(named))),
        shown === 0 && note("The graph is empty."),
      ),
      h(
        "div.pager",
        note(
          found.more || start ? `${count(start + 1)} to ${count(start + shown)} of ${whole}.` : `${whole}.`,
          " ",
          query.user ? restOfTheFile(query) : "Name a user to see theirs too.",
        ),
        start > 0 && action("First", "knowledge", { ...query, start: "" }),
        found.more && action("Next", "knowledge", { ...query, start: start + shown }),
        found.chosen &&
          action("One step further", "knowledge", { ...query, start: "", depth: Number(query.depth ?? 1) + 1 }),
      ),
    ];
  },
};
