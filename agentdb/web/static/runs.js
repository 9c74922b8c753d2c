// The list of runs, one run, and two side by side.

async function runsView(query) {
  const { runs, more, agents } = await api("runs", query);
  const filter = (name) => (value) => go("runs", { ...query, before: "", [name]: value });
  const ticked = new Set();
  const compare = h("button", { disabled: true, title: "Tick two runs", onclick() {
    const [left, right] = runs.map((run) => run.id).filter((id) => ticked.has(id)).reverse();
    go("compare", { left, right });
  } }, "Compare");
  const tick = (run) => h("input", { type: "checkbox", "aria-label": `Compare ${run.id.slice(0, 8)}`, onchange() {
    if (!ticked.delete(run.id)) ticked.add(run.id);
    compare.disabled = ticked.size !== 2;
  } });
  const origin = (run) => (run.parent_run ? "child" : run.fork_of ? "fork" : run.trial ? "eval" : null);
  return [
    h("div.toolbar", h("h1", "Runs"),
      searchBox("Search tasks", query.matching, filter("matching")),
      chooser("Agent", agents, query.agent, filter("agent")),
      chooser("Status", ["completed", "failed", "paused", "running"], query.status, filter("status")),
      chooser("Time", ["1h", "24h", "7d", "30d"], query.since, filter("since")),
      compare),
    card(null, table([
      ["", tick],
      ["Run", (run) => runLink(run.id), "optional"],
      ["Task", (run) => [h("a", { href: href("run", { id: run.id }) }, cut(run.task ?? "(text removed)", 140)),
        origin(run) && h("span.tag", origin(run))], "wide"],
      ["Status", (run) => pill(run.status)],
      ["Agent", (run) => run.agent, "optional"],
      ["Started (UTC)", (run) => clock(run.started_at), "optional"],
      ["Time", (run) => duration(run.duration_ms), "number optional"],
      ["Tokens", (run) => count(run.input_tokens + run.output_tokens), "number optional"],
      ["Cost", (run) => dollars(run.cost_usd), "number"],
      ["Quality", (run) => score(run.quality), "number optional"],
    ], runs, "No run matches.")),
    more && h("a.button", { href: href("runs", { ...query, before: runs.at(-1).entry }) }, "Older runs"),
  ];
}

function runHeading(run) {
  return [
    h("h1.task", cut(run.task ?? "(text removed)", 400)),
    h("p.byline", pill(run.status), runLink(run.id), h("span", run.agent),
      run.model && h("span", `${run.provider} / ${run.model}`), h("span", `${clock(run.started_at)} UTC`),
      run.parent_run && h("span", "child of ", runLink(run.parent_run)),
      run.fork_of && h("span", "fork of ", runLink(run.fork_of), ` at step ${run.fork_at}`)),
    h("div.tiles", tile("Time", duration(run.duration_ms) || "–"), tile("Tokens in", count(run.input_tokens)),
      tile("Tokens out", count(run.output_tokens)), tile("Cost", dollars(run.cost_usd)),
      tile(run.quality_source === "baseline" ? "Baseline" : "Quality", score(run.quality) || "–")),
  ];
}

function outcomeCard({ run, sources }) {
  if (run.answer === null && run.error === null) return null;
  const source = (s) => h("code.source", { "data-status": !s.verified ? "error" : s.cited ? "ok" : "read",
    title: !s.verified ? "Cited, but never read" : s.cited ? "Cited, and read" : "Read, but not cited" },
  `${s.source}:${s.start_line}-${s.end_line}`);
  return card(run.error ? "Error" : "Answer", h("div.prose", run.error ?? run.answer),
    sources.some((s) => !s.cited) && note("It cites nothing. The run read:"), h("div.sources", sources.slice(0, 20).map(source)));
}

async function runView(query) {
  const view = await api("run", query);
  const symptom = (s) => h("p", h("strong", `${s.title} (step ${s.step}). `), `${s.cause} ${s.advice}`);
  return [
    runHeading(view.run),
    outcomeCard(view),
    view.symptoms.length > 0 && card("Likely causes", view.symptoms.map(symptom)),
    card("Steps", waterfall(view.trace)),
  ];
}

async function compareView(query) {
  const { sides, diverged_at: at } = await api("compare", query);
  return [
    h("div.toolbar", h("h1", at === null ? "The runs took the same steps" : `The runs part at step ${at}`)),
    h("div.sides", sides.map((side) =>
      h("div.side", runHeading(side.run), outcomeCard(side), card("Steps", waterfall(side.trace, at))))),
  ];
}
