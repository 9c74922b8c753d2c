// A run's steps on a time axis. Each opens to show what it was given and what it gave.

const LONGEST_GAP_MS = 50;

function* rowsOf(trace, depth = 0) {
  for (const event of trace.events) {
    const end = Date.parse(event.recorded_at), took = event.step === null ? 0 : event.facts.duration_ms ?? 0;
    yield { event, trace, depth, start: end - took, end, took };
    for (const child of event.children) {
      yield { child, depth: depth + 1 };
      yield* rowsOf(child, depth + 1);
    }
  }
}

// From a time to a share of the axis. Pauses are cut out, or a run resumed next day shows nothing.
function axisOf(rows) {
  const busy = [];
  for (const { start, end } of rows.filter((row) => row.end).sort((a, b) => a.start - b.start)) {
    if (busy.length && start <= busy.at(-1)[1] + LONGEST_GAP_MS) busy.at(-1)[1] = Math.max(busy.at(-1)[1], end);
    else busy.push([start, end]);
  }
  const elapsed = (time) => busy.reduce((sum, [start, end]) => sum + Math.max(0, Math.min(time, end) - start), 0);
  const whole = elapsed(Infinity) || 1;
  return (time) => (100 * elapsed(time)) / whole;
}

function waterfall(trace, markedStep = null) {
  const rows = [...rowsOf(trace)], share = axisOf(rows);
  return h("div.waterfall", rows.map((row) => {
    const indent = { style: { paddingLeft: `${row.depth * 16}px` } };
    if (row.child) {
      return h("div.child", indent, "↳ ", runLink(row.child.run_id), ` ${row.child.agent}: ${cut(row.child.task ?? "", 120)}`);
    }
    const { event } = row, failed = (event.facts.attempts ?? []).filter((attempt) => attempt.status !== "ok");
    const bar = { style: { left: `${share(row.start) || 0}%`, width: `${share(row.end) - share(row.start) || 0}%` } };
    const step = h("details.step", { "data-kind": event.kind, "data-status": event.status,
      "data-inherited": event.inherited, "data-marked": !row.depth && event.step !== null && event.step === markedStep },
    h("summary",
      h("span.ordinal", event.step ?? ""),
      h("span.label", indent, h("b", event.kind === "tool" ? event.name ?? "tool" : event.kind),
        event.status !== "ok" && event.status && pill(event.status),
        failed.length > 0 && event.status === "ok" && pill("failover"),
        event.inherited && h("span.tag", "inherited"), h("span.detail", event.detail)),
      h("span.track", h("span.bar", bar)),
      h("span.took", row.took ? duration(row.took) : "")));
    step.addEventListener("toggle", () => step.append(h("div.inside", insideOf(row))), { once: true });
    return step;
  }));
}

function block(title, value) {
  if (value === undefined || value === null || value === "") return null;
  return [h("h3", title), h("pre", typeof value === "string" ? value : JSON.stringify(value, null, 2))];
}

const spoken = ({ text, tool_calls: calls = [] }) =>
  [text, ...calls.map((call) => `${call.name} ${JSON.stringify(call.arguments)}`)].filter(Boolean).join("\n");

function insideOf({ event, trace }) {
  const { input, output } = event.body ?? {};
  if (event.kind === "model") {
    const attempts = event.facts.attempts.map((attempt, n) => ({ ...attempt, error: output?.errors?.[n] }));
    return [
      table([
        ["Attempt", (a) => `${a.provider} / ${a.model}`], ["Result", (a) => pill(a.status)],
        ["In", (a) => count(a.usage?.input_tokens), "number"], ["Out", (a) => count(a.usage?.output_tokens), "number"],
        ["Cost", (a) => dollars(a.cost_usd), "number"], ["", (a) => a.error, "wide"],
      ], attempts, ""),
      block("Reply", output?.reply && spoken(output.reply.message)),
      event.step !== null && promptButton(trace.run_id, event.step),
    ];
  }
  if (!event.body) return note("This event holds no text, or its text has been removed.");
  if (event.kind !== "tool") return [block("Input", Object.keys(input ?? {}).length ? input : null), block("Output", output ?? event.body)];
  return [
    block("Arguments", input.arguments),
    output.scores && table([
      ["Passage", (s) => h("code", s.citation)], ["Relevance", (s) => score(s.relevance), "number"],
      ["Entailment", (s) => score(s.entailment), "number"], ["", (s) => pill(s.admitted ? "admitted" : "rejected"), "wide"],
    ], output.scores, ""),
    block("Result", output.text),
  ];
}

function promptButton(id, step) {
  const button = h("button", { async onclick() {
    const shown = await api("prompt", { id, step }).then(({ tools, messages }) => [
      block("Tools", tools.join(", ")),
      messages.map((message) => block([message.role, message.tool].filter(Boolean).join(" "), spoken(message))),
    ], problem);
    button.replaceWith(h("div.prompt", shown));
  } }, "Show the prompt");
  return button;
}
