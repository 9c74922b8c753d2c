// What was remembered, now or at any earlier time.

async function memoryView(query) {
  const { memories, changes, tiers } = await api("memory", query);
  const position = query.as_of ? changes.findLastIndex((time) => time <= query.as_of) : changes.length;
  const travel = (as_of) => go("memory", { ...query, as_of });
  return [
    h("div.toolbar", h("h1", "Memory"),
      chooser("Tier", tiers, query.tier, (tier) => go("memory", { ...query, tier })),
      searchBox("As of: a time, or 24h", query.as_of, travel)),
    card(null, h("label.timeline", h("span", clock(changes[0])),
      h("input", { type: "range", "aria-label": "Earlier states", min: 0, max: changes.length, value: Math.max(position, 0),
        onchange: (event) => travel(changes[event.target.value]) }), h("span", "now")),
    table([
      ["Tier", (m) => h("span.tag", m.tier)], ["Key", (m) => !["episodic", "pattern", "residual"].includes(m.tier) && cut(m.key ?? "", 28), "optional"],
      ["Text", (m) => h("div.prose", m.content), "wide"], ["Run", (m) => runLink(m.run_id), "optional"],
      ["From (UTC)", (m) => clock(m.valid_from), "optional"], ["Until", (m) => clock(m.valid_to ?? m.expires_at), "optional"],
    ], memories, "Nothing was remembered then.")),
  ];
}
