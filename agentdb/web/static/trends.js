// Runs, cost and quality for each calendar day, with the agents side by side.

import { api } from "./api.js";
import { h, svg } from "./dom.js";
import { dateFields, filterForm, whoseFields } from "./filters.js";
import { count, counted, dayOf, dollars, dollarsSpent, instantOf, midnight, score, ZONE } from "./format.js";
import { action, card, link, note, runLink, series, spaced, table, when } from "./parts.js";

const CHART = { width: 520, height: 190, left: 78, right: 10, top: 16, bottom: 26 };
const FIGURES = [
  "runs",
  "completed",
  "failed",
  "tokens",
  "cost_usd",
  "estimated_cost_usd",
  "unpriced",
  "scored",
  "score",
];
const MOST_DAYS = 1100;

/** The midnights before, between and after the days that were asked for. */
function midnightsOf(query) {
  const day = (typed, otherwise) => {
    const span = /^(\d+)d$/.exec(typed ?? "");
    const date = span
      ? midnight(new Date(), 1 - Number(span[1]))
      : typed
        ? new Date(instantOf(typed) ?? "")
        : otherwise;
    if (Number.isNaN(date.getTime()) || (typed && !span && instantOf(typed) === typed)) {
      throw new Error(`"${typed}" is not a day. Use one such as 2026-03-01, yesterday or 30d.`);
    }
    return midnight(date);
  };
  const last = day(query.until, new Date());
  const first = day(query.since, midnight(last, -13));
  const length = Math.round((last.getTime() - first.getTime()) / 86_400_000) + 1;
  if (length < 1 || length > MOST_DAYS) throw new Error(`Choose a range of 1 to ${count(MOST_DAYS)} days.`);
  return Array.from({ length: length + 1 }, (_, n) => midnight(first, n));
}

const summed = (rows) =>
  Object.fromEntries(FIGURES.map((name) => [name, rows.reduce((sum, row) => sum + row[name], 0)]));
const meanScore = (row) => (row.scored ? row.score / row.scored : null);

function costOf(row) {
  if (!row.unpriced) return dollarsSpent(row);
  return `unknown: ${row.cost_usd ? `${dollarsSpent(row)} and ` : ""}${counted(row.unpriced, "call")} without a price`;
}

function chart(title, days, agents, rows, { heightOf, axis, words, isUnknown = (_row) => false }) {
  const { width, height, left, right, top, bottom } = CHART;
  const most = Math.max(...rows.map((row) => heightOf(row) ?? 0)) || 1;
  const slot = (width - left - right) / days.length;
  const bar = Math.min((slot * 0.85) / agents.length, 28);
  const y = (value) => height - bottom - ((height - top - bottom) * value) / most;
  const column = (row) => {
    const x = left + slot * (row.day + 0.5) + bar * (agents.indexOf(row.agent) - agents.length / 2);
    const hint = svg("title", `${days[row.day]}, ${row.agent}: ${words(row)}`);
    const upper = y(heightOf(row) ?? 0);
    const colour = series(agents.indexOf(row.agent));
    return svg(
      "g",
      colour,
      hint,
      svg("rect", { x, y: upper, width: bar * 0.9, height: y(0) - upper }),
      isUnknown(row) && svg("text.unknown", { x: x + bar / 2, y: upper - 3 }, "?"),
    );
  };
  const gridLine = (value) => [
    svg("line.grid", { x1: left, x2: width - right, y1: y(value), y2: y(value) }),
    svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, axis(value)),
  ];
  const every = Math.ceil(days.length / 7);
  const dayLabel = (day, n) =>
    n % every === 0 &&
    svg("text", { x: left + slot * (n + 0.5), y: height - 6, "text-anchor": "middle" }, day.slice(5));
  const frame = {
    viewBox: `0 0 ${width} ${height}`,
    role: "img",
    "aria-label": `${title}; the table below has the figures`,
  };
  const legend = agents.map(
    (agent, n) => rows.some((row) => row.agent === agent) && h("span.series", series(n), agent),
  );
  return card(
    title,
    svg("svg.chart", frame, [0, most].map(gridLine), days.map(dayLabel), rows.map(column)),
    note(spaced(legend)),
  );
}

/** @type {[string, (row: any) => any, string?][]} */
const FIGURE_COLUMNS = [
  ["Runs", (row) => count(row.runs), "number"],
  ["Failed", (row) => count(row.failed), "number"],
  ["Unfinished", (row) => count(row.runs - row.completed - row.failed), "number"],
  ["Tokens", (row) => count(row.tokens), "number"],
  ["Cost", costOf, "number"],
  ["Mean score", (row) => row.scored > 0 && `${score(meanScore(row))} of ${count(row.scored)}`, "number"],
];

function alertsCard(query, alerts) {
  const most = Number(query.alerts ?? 20);
  return card(
    "The latest alerts, of any day",
    table(
      [
        ["Time", (alert) => when(alert.recorded_at)],
        ["Agent", (alert) => alert.agent],
        ["Run", (alert) => runLink(alert.run_id)],
        ["What", (alert) => alert.message, "wide"],
      ],
      alerts.slice(0, most),
      "No alerts.",
    ),
    alerts.length > most && [
      note(`These are the latest ${count(most)}.`),
      action("Show more", "trends", { ...query, alerts: 5 * most }),
    ],
  );
}

export const trendsScreen = {
  tab: "Trends",
  title: "Cost and quality",
  controls: (query) => filterForm("trends", [dateFields(query), whoseFields(query)]),
  async body(query, page) {
    const edges = midnightsOf(query);
    const days = edges.slice(0, -1).map(dayOf);
    const { rows, alerts } = await api(
      "days",
      { ...query, edges: edges.map((edge) => edge.getTime() / 1000).join() },
      page.signal,
    );
    const agents = [...new Set(rows.map((row) => row.agent))].sort();
    const totals = agents.map((agent) => ({ agent, ...summed(rows.filter((row) => row.agent === agent)) }));
    const runsOf = (agent, since, until, text) => link("runs", { agent, since, until, user: query.user }, text);
    const cost = {
      heightOf: (row) => row.cost_usd,
      axis: dollars,
      words: costOf,
      isUnknown: (row) => row.unpriced > 0,
    };
    const quality = { heightOf: meanScore, axis: score, words: (row) => score(meanScore(row)) };
    const scored = rows.filter((row) => row.scored);
    return [
      note(
        `${days[0]} to ${days.at(-1)}, in ${ZONE}. A run counts on the day that it started, ended or not, and with its own calls alone. A ? marks a cost that is partly unknown.`,
      ),
      rows.length > 0 &&
        h(
          "div.sides",
          chart("Cost", days, agents, rows, cost),
          scored.length
            ? chart("Mean score", days, agents, scored, quality)
            : card("Mean score", note("No run has one. Give it with: agentdb feedback RUN SCORE")),
        ),
      card(
        "Agents",
        table(
          [["Agent", (row) => runsOf(row.agent, days[0], days.at(-1), row.agent), "wide"], ...FIGURE_COLUMNS],
          totals,
          "No run started on these days.",
        ),
      ),
      rows.length > 0 &&
        card(
          "Days",
          table(
            [
              ["Day", (row) => runsOf(row.agent, days[row.day], days[row.day], days[row.day])],
              ["Agent", (row) => row.agent, "wide"],
              ...FIGURE_COLUMNS,
            ],
            rows.toReversed(),
          ),
        ),
      alertsCard(query, alerts),
    ];
  },
};
