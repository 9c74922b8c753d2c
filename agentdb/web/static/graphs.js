// The decision graph, in columns by cause, and the knowledge graph, laid out by forces.

const BOX = { width: 220, height: 54, across: 290, down: 70 };

function canvas(width, height, ...parts) {
  const arrow = svg("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 7, markerHeight: 7, orient: "auto" },
    svg("path.arrow", { d: "M0 0 8 4 0 8z" }));
  return h("div.scroll", svg("svg.graph", { width, height, viewBox: `0 0 ${width} ${height}` }, svg("defs", arrow), parts));
}

function inColumns(decisions, edges) {
  const column = new Map(decisions.map((decision) => [decision.id, 0])), filled = [];
  for (let pass = 0; pass < decisions.length; pass++) {
    for (const { source, target } of edges) column.set(target, Math.max(column.get(target), column.get(source) + 1));
  }
  return new Map(decisions.map(({ id }) => {
    const n = column.get(id);
    filled[n] = (filled[n] ?? 0) + 1;
    return [id, { x: 4 + n * BOX.across, y: 4 + (filled[n] - 1) * BOX.down }];
  }));
}

async function decisionsView(query) {
  const { decisions, edges } = await api("decisions", query);
  const at = inColumns(decisions, edges), chosen = decisions.find((decision) => decision.id === query.id);
  const extent = (axis, size) => Math.max(...[...at.values()].map((place) => place[axis])) + size + 8;
  const curve = ({ source, relation, target }) => {
    const a = at.get(source), b = at.get(target), x = a.x + BOX.width, half = BOX.height / 2;
    return svg("path.edge", { "data-relation": relation, "marker-end": "url(#arrow)",
      d: `M${x} ${a.y + half} C${x + 40} ${a.y + half} ${b.x - 40} ${b.y + half} ${b.x} ${b.y + half}` }, svg("title", relation));
  };
  const box = (d) => svg("a.box", { href: href("decisions", { id: d.id }), "data-status": d.outcome, "data-marked": d === chosen,
    transform: `translate(${at.get(d.id).x} ${at.get(d.id).y})` },
  svg("title", d.task ?? ""), svg("rect", { width: BOX.width, height: BOX.height, rx: 8 }),
  svg("text.strong", { x: 12, y: 22 }, cut(d.task ?? "(text removed)", 29)), svg("text", { x: 12, y: 41 }, cut(d.decision ?? "", 32)));
  return [
    h("div.toolbar", h("h1", "Decisions"),
      ["CAUSED", "INFLUENCED", "PRECEDENT_FOR"].map((relation) => h("span.legend", { "data-relation": relation }, relation)),
      chosen && h("a.button", { href: href("decisions") }, "Show the latest")),
    card(null, decisions.length ? canvas(extent("x", BOX.width), extent("y", BOX.height), edges.map(curve), decisions.map(box))
      : note("No decision has been recorded.")),
    chosen && card("Decision", h("p.byline", chosen.outcome && pill(chosen.outcome), runLink(chosen.run_id), chosen.agent),
      block("Task", chosen.task), block("Decision", chosen.decision), block("Rationale", chosen.rationale),
      block("Alternatives", chosen.alternatives.join("\n"))),
  ];
}

// Nodes repel, edges pull, and all drift to the middle. It starts from a spiral, so it is repeatable.
function byForces(nodes, edges, width, height) {
  const points = nodes.map((_, n) => ({ x: 30 * Math.sqrt(n + 1) * Math.cos(n * 2.4), y: 30 * Math.sqrt(n + 1) * Math.sin(n * 2.4) }));
  const at = new Map(nodes.map((node, n) => [node.id, points[n]]));
  const move = (a, b, force) => {
    const x = b.x - a.x, y = b.y - a.y, distance = Math.hypot(x, y) || 1, step = force(distance) / distance;
    a.x += x * step; a.y += y * step; b.x -= x * step; b.y -= y * step;
  };
  for (let heat = 1; heat > 0.01; heat *= 0.98) {
    points.forEach((a, n) => points.slice(0, n).forEach((b) => move(a, b, (d) => -heat * Math.min(600 / d, 20))));
    for (const edge of edges) move(at.get(edge.source), at.get(edge.target), (d) => heat * 0.15 * (d - 70));
    for (const point of points) { point.x *= 1 - 0.04 * heat; point.y *= 1 - 0.06 * heat; }
  }
  for (const [axis, size, margin] of [["x", width, 90], ["y", height, 34]]) {
    const values = points.map((point) => point[axis]), least = Math.min(...values), span = Math.max(...values) - least;
    for (const point of points) point[axis] = span ? margin + ((point[axis] - least) / span) * (size - 2 * margin) : size / 2;
  }
  return at;
}

async function knowledgeView(query) {
  const { nodes, edges, more } = await api("knowledge", query);
  const width = 1060, height = Math.min(300 + 14 * nodes.length, 1100), at = byForces(nodes, edges, width, height);
  const line = ({ source, relation, target }) => {
    const a = at.get(source), b = at.get(target), short = 1 - 11 / (Math.hypot(b.x - a.x, b.y - a.y) || 11);
    return [
      svg("path.edge", { d: `M${a.x} ${a.y} l${(b.x - a.x) * short} ${(b.y - a.y) * short}`, "marker-end": "url(#arrow)" }, svg("title", relation)),
      edges.length <= 40 && svg("text.relation", { x: (a.x + b.x) / 2, y: (a.y + b.y) / 2 - 4 }, cut(relation, 20)),
    ];
  };
  const dot = (node) => svg("a.node", { href: href("knowledge", { node: node.id }), "data-type": node.type,
    transform: `translate(${at.get(node.id).x} ${at.get(node.id).y})` },
  svg("title", `${node.label} (${node.type})`), svg("circle", { r: 8 }), svg("text.strong", { y: 23 }, cut(node.label, 28)));
  return [
    h("div.toolbar", h("h1", "Knowledge graph"), searchBox("Around a node", query.node, (node) => go("knowledge", { node }))),
    card(null, nodes.length ? canvas(width, height, edges.map(line), nodes.map(dot)) : note("The graph is empty."),
      more && note(`Only the first ${edges.length} edges are drawn. Name a node to see what is around it.`)),
  ];
}
