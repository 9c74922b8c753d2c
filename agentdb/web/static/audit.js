// The SQL box and the chain's state.

const FIRST_QUERY = "SELECT agent, count(*) AS runs, round(sum(cost_usd), 4) AS cost_usd\nFROM runs GROUP BY agent";

async function sqlView({ query = FIRST_QUERY }) {
  const run = () => go("sql", { query: box.value, at: Date.now() });
  const box = h("textarea", { "aria-label": "SQL", rows: 6, spellcheck: "false",
    onkeydown: (event) => { if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) run(); } }, query);
  const result = await api("sql", { query }).then(({ columns, rows, more }) => [
    table(columns.map((name, n) => [name, (row) => (row[n] === null ? h("span.tag", "null") : cut(String(row[n]), 500)), "value"]), rows, "No rows."),
    more && note(`Only the first ${count(rows.length)} rows are shown.`),
  ], problem);
  return [
    h("div.toolbar", h("h1", "SQL"), note("Read-only. Ctrl-Enter runs it."), h("button", { onclick: run }, "Run")),
    box,
    card(null, result),
  ];
}

async function chainView() {
  const { verification: v, file_id: id, entries } = await api("chain");
  const short = (hash) => h("code", { title: hash }, (hash ?? "").slice(0, 10));
  return [
    h("div.toolbar", h("h1", "Chain"), pill(v.valid ? "valid" : "broken")),
    !v.valid && problem({ message: `Broken: ${v.reason}.` }),
    h("div.tiles", tile("Entries", count(v.entries)), tile("Erased", count(v.erased)),
      tile("Pruned", count(v.pruned)), tile("Withheld", count(v.withheld))),
    card(null, block("Head", v.head), block("File id", id),
      note("A cut tail or a full rewrite shows only against a head kept elsewhere: agentdb verify --head HASH")),
    card("Latest entries", table([
      ["Entry", (e) => count(e.seq), "number"], ["Kind", (e) => [e.kind, e.name && h("span.tag", e.name)], "wide"],
      ["Run", (e) => runLink(e.run_id)], ["Recorded (UTC)", (e) => clock(e.recorded_at), "optional"],
      ["Follows", (e) => short(e.prev_hash), "optional"], ["Hash", (e) => short(e.hash)],
    ], entries, "The chain is empty.")),
  ];
}
