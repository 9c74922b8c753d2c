// A run's steps on a time axis. Each opens to show what it was given and what it gave.

import { h } from "./dom.js";
import { duration } from "./format.js";
import { laneAttributes, laneBadge } from "./lanes.js";
import { clamped, folded, markOf, pill, runLink, tag } from "./parts.js";
import { detour, eventKey, insideOf, usageOf } from "./steps.js";

const LONGEST_GAP_MS = 50;

function* rowsOf(trace, depth = 0) {
  for (const event of trace.events) {
    const end = Date.parse(event.recorded_at);
    const took = event.step === null ? 0 : (event.facts.duration_ms ?? 0);
    yield { event, trace, depth, start: end - took, end, took };
    for (const child of event.children) {
      yield { child, depth: depth + 1 };
      yield* rowsOf(child, depth + 1);
    }
  }
}

/** From a time to a share of the axis. Pauses are cut out, or a run resumed next day shows nothing. */
function axisOf(rows) {
  const busy = [];
  for (const { start, end } of rows.filter((row) => row.end).sort((a, b) => a.start - b.start)) {
    const last = busy.at(-1);
    if (last && start <= last[1] + LONGEST_GAP_MS) last[1] = Math.max(last[1], end);
    else busy.push([start, end]);
  }
  const elapsed = (time) => busy.reduce((sum, [start, end]) => sum + Math.max(0, Math.min(time, end) - start), 0);
  const whole = elapsed(Infinity) || 1;
  return (time) => (100 * elapsed(time)) / whole || 0;
}

export function stepLabel(event, trace) {
  return [
    laneBadge(event, trace),
    h("b", event.kind === "tool" ? (event.name ?? "tool") : event.kind),
    event.status && event.status !== "ok" && pill(event.status),
    detour(event),
    markOf(event.mark),
    event.inherited && tag("inherited"),
    h("span.detail", event.kind === "plan" && event.body ? event.body.output.questions.join(" ") : event.detail),
  ];
}

export function waterfall(view) {
  const rows = [...rowsOf(view.trace)];
  const share = axisOf(rows);
  const shown = (row) => {
    const indent = { style: { paddingLeft: `${row.depth * 16}px` } };
    const { child, event } = row;
    if (child)
      return h(
        "div.child",
        { "data-key": `${child.run_id} task` },
        indent,
        "↳ ",
        runLink(child.run_id),
        ` ${child.agent}: `,
        clamped(child.task ?? "", 120),
        " ",
        markOf(child.mark),
      );
    const bar = { style: { left: `${share(row.start)}%`, width: `${share(row.end) - share(row.start)}%` } };
    const summary = [
      h("span.ordinal", event.step ?? ""),
      h("span.what", indent, h("span.label", stepLabel(event, row.trace)), h("span.usage", usageOf(event))),
      h("span.track", h("span.bar", bar)),
      h("span.took", row.took ? duration(row.took) : ""),
    ];
    const attributes = {
      ...laneAttributes(event),
      class: "step",
      "data-kind": event.kind,
      "data-status": event.status,
      "data-inherited": event.inherited,
    };
    return folded(eventKey(event, row.trace), summary, () => insideOf(event, row.trace), attributes);
  };
  return h("div.waterfall", rows.map(shown));
}
