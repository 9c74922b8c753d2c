// Decisions: a list, or one with all that led to it and all that it led to.

import { api, href } from "./api.js";
import { h, svg } from "./dom.js";
import { commonFields, filterForm, inUtc, pager } from "./filters.js";
import { count, counted, score } from "./format.js";
import {
  action,
  asText,
  block,
  card,
  clamped,
  decisionLink,
  entryLink,
  link,
  markInWords,
  markOf,
  note,
  pill,
  runLink,
  spaced,
  table,
  tag,
  when,
} from "./parts.js";

const BOX = { width: 220, height: 54, across: 270, down: 66 };
const RELATIONS = { CAUSED: "caused by", INFLUENCED: "influenced by", PRECEDENT_FOR: "follows" };

/** @returns {[string, (decision: any) => any, string?][]} */
export function decisionColumns(found) {
  const edges = [...found.edges, ...found.other_edges];
  const cause = (edge) => h("div", `${RELATIONS[edge.relation] ?? edge.relation} `, decisionLink(edge.source));
  const causes = (d) => edges.filter((edge) => edge.target === d.id).map(cause);
  const task = (d) => clamped(d.task ?? "(text removed)", 140, (text) => link("decisions", { id: d.id }, text));
  return [
    ["Decision", (d) => decisionLink(d.id)],
    [
      "What",
      (d) => [spaced([task(d), markOf(d.mark), tag(d.user)]), h("div.faint", clamped(d.decision ?? "", 140))],
      "wide",
    ],
    ["Because", (d) => (causes(d).length ? causes(d) : tag("root")), "faint"],
    ["Run", (d) => runLink(d.run_id)],
    ["Recorded", (d) => when(d.recorded_at), "faint"],
  ];
}

/** `decisions` are in the order of their causes. Each stands one column after its last cause. */
function inColumns(decisions, edges) {
  const [columns, places] = [new Map(), new Map()];
  const filled = [];
  for (const { id } of decisions) {
    const after = edges.filter((edge) => edge.target === id).map((edge) => (columns.get(edge.source) ?? -1) + 1);
    const column = Math.max(0, ...after);
    columns.set(id, column);
    filled[column] = (filled[column] ?? 0) + 1;
    places.set(id, { x: 4 + column * BOX.across, y: 4 + (filled[column] - 1) * BOX.down });
  }
  return places;
}

function drawing({ decisions, edges, chosen }) {
  const at = inColumns(decisions, edges);
  const extent = (axis, size) => Math.max(...[...at.values()].map((place) => place[axis])) + size + 8;
  const start = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
  const curve = ({ source, relation, target }) => {
    const [a, b, half] = [at.get(source), at.get(target), BOX.height / 2];
    const d = `M${a.x + BOX.width} ${a.y + half} C${a.x + BOX.width + 30} ${a.y + half} ${b.x - 30} ${b.y + half} ${b.x} ${b.y + half}`;
    return svg("path.edge", { "data-relation": relation, "marker-end": "url(#arrow)", d }, svg("title", relation));
  };
  const box = (d) =>
    svg(
      "a.box",
      {
        href: href("decisions", { id: d.id }),
        tabindex: -1,
        "data-status": d.mark?.how ?? d.outcome,
        "data-marked": d.id === chosen,
      },
      { transform: `translate(${at.get(d.id).x} ${at.get(d.id).y})` },
      svg("title", d.task ?? ""),
      svg("rect", { width: BOX.width, height: BOX.height, rx: 8 }),
      svg("text.strong", { x: 12, y: 22 }, start(d.task ?? "(text removed)", 26)),
      svg("text", { x: 12, y: 41 }, start(`${d.mark ? `${d.mark.how}: ` : ""}${d.decision ?? ""}`, 30)),
    );
  const head = { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 7, markerHeight: 7, orient: "auto" };
  const arrow = svg("defs", svg("marker", head, svg("path.arrow", { d: "M0 0 8 4 0 8z" })));
  const size = { width: extent("x", BOX.width), height: extent("y", BOX.height) };
  const frame = h(
    "div.scroll.canvas",
    { tabindex: 0, role: "img", "aria-label": "The tables below, drawn" },
    svg("svg", size, arrow, edges.map(curve), decisions.map(box)),
  );
  const centre = at.get(chosen);
  requestAnimationFrame(() => frame.scrollTo(centre.x - (frame.clientWidth - BOX.width) / 2, centre.y - 100));
  const legend = Object.keys(RELATIONS).map((relation) => h("span.legend", { "data-relation": relation }, relation));
  return [frame, note(spaced(legend))];
}

function lineage(query, found) {
  const position = found.decisions.findIndex((d) => d.id === found.chosen);
  const d = found.decisions[position];
  const relatives = (title, shown, total) =>
    card(
      `${title}: ${counted(total, "decision")}`,
      table(decisionColumns(found), shown),
      shown.length < total && [
        note(`These are the nearest ${count(shown.length)}. There are ${count(total - shown.length)} more.`),
        action("Show more", "decisions", { ...query, size: 5 * shown.length }),
      ],
    );
  return [
    card(
      null,
      h("h2.task", clamped(d.task ?? "(text removed)", 240)),
      h(
        "p.byline",
        d.outcome && pill(asText(d.outcome)),
        decisionLink(d.id),
        d.run_id && h("span", "run ", runLink(d.run_id)),
        d.agent && h("span", d.agent),
        tag(d.user),
        when(d.recorded_at),
        d.confidence !== null && h("span", `confidence ${score(d.confidence)}`),
        entryLink(d.entry),
      ),
      markInWords(d.mark),
      block("Decision", d.decision),
      block("Rationale", d.rationale),
      block("Tags", [d.tags].flat().map(asText).join(", ")),
      block("Alternatives", [d.alternatives].flat().map(asText).join("\n")),
    ),
    found.edges.length > 0 && card(null, drawing(found)),
    relatives("What led to it", found.decisions.slice(0, position).reverse(), found.ancestors),
    relatives("What it led to", found.decisions.slice(position + 1), found.descendants),
  ];
}

export const decisionsScreen = {
  tab: "Decisions",
  title: "Decisions",
  controls: (query) => filterForm("decisions", commonFields(query)),
  async body(query, page) {
    const found = await api("decisions", inUtc(query), page.signal);
    if (found.chosen) {
      page.entitle(`Decision ${found.chosen.slice(0, 8)}`);
      return lineage(query, found);
    }
    const rows = found.decisions.toReversed();
    return [
      card(null, table(decisionColumns(found), rows, "No decision matches.")),
      pager("decisions", query, found, rows, ["decision"]),
    ];
  },
};
