// Cost and quality over time, each agent's totals, and alerts.

const CHART = { width: 520, height: 190, left: 58, right: 10, top: 12, bottom: 26 };

function chart(buckets, most, format, draw) {
  const { width, height, left, right, top, bottom } = CHART, first = buckets[0];
  const slots = (buckets.at(-1).start - first.start) / first.seconds + 1, slot = (width - left - right) / slots;
  const x = (bucket) => left + slot * ((bucket.start - first.start) / first.seconds + 0.5);
  const y = (value) => height - bottom - ((height - top - bottom) * value) / most;
  const time = (bucket) => clock(new Date(bucket.start * 1000).toISOString()).slice(5, 16);
  return svg("svg.chart", { viewBox: `0 0 ${width} ${height}`, role: "img" },
    [0, most / 2, most].map((value) => [
      svg("line.grid", { x1: left, x2: width - right, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, format(value))]),
    svg("text", { x: left, y: height - 6 }, time(first)),
    slots > 1 && svg("text", { x: width - right, y: height - 6, "text-anchor": "end" }, time(buckets.at(-1))),
    draw({ x, y, slot, hint: (bucket, value) => svg("title", `${time(bucket)}: ${format(value)}, ${bucket.runs} runs`) }));
}

function costChart(buckets) {
  const most = Math.max(...buckets.map((bucket) => bucket.cost_usd)) || 0.01;
  return chart(buckets, most, dollars, ({ x, y, slot, hint }) => buckets.map((bucket) => {
    const width = Math.min(slot * 0.75, 36), top = y(bucket.cost_usd);
    return svg("rect.cost", { x: x(bucket) - width / 2, y: top, width, height: y(0) - top, rx: 2 }, hint(bucket, bucket.cost_usd));
  }));
}

function qualityChart(buckets) {
  const rated = buckets.filter((bucket) => bucket.quality !== null);
  if (!rated.length) return note("No run has a score yet. Give one with: agentdb feedback RUN SCORE");
  return chart(buckets, 1, score, ({ x, y, hint }) => [
    svg("polyline.quality", { points: rated.map((bucket) => `${x(bucket)},${y(bucket.quality)}`).join(" ") }),
    rated.map((bucket) => svg("circle.quality", { cx: x(bucket), cy: y(bucket.quality), r: 3.5 }, hint(bucket, bucket.quality))),
  ]);
}

async function trendsView(query) {
  const { agents, buckets, status, alerts } = await api("trends", query);
  const rows = status.flatMap(({ agent, windows }) => Object.entries(windows).map(([span, f]) => ({ agent, span, ...f })));
  return [
    h("div.toolbar", h("h1", "Cost and quality"), chooser("Agent", agents, query.agent, (agent) => go("trends", { agent }))),
    buckets.length > 0 && h("div.sides", card("Cost", costChart(buckets)), card("Quality", qualityChart(buckets))),
    card("Agents", table([
      ["Agent", (row) => row.span === "1h" && row.agent], ["Window", (row) => row.span],
      ["Runs", (row) => count(row.runs), "number"], ["Errors", (row) => count(row.errors), "number"],
      ["Cost", (row) => dollars(row.cost_usd), "number"], ["Tokens", (row) => count(row.tokens), "number optional"],
      ["Mean time", (row) => duration(row.latency_ms), "number optional"], ["Quality", (row) => score(row.quality), "number"],
    ], rows, "No run has ended.")),
    card("Alerts", table([
      ["Time (UTC)", (alert) => clock(alert.recorded_at)], ["Agent", (alert) => alert.agent],
      ["Run", (alert) => runLink(alert.run_id)], ["What", (alert) => alert.message, "wide"],
    ], alerts, "No alerts.")),
  ];
}
