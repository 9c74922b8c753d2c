// The calls that wait for someone, and why a run is paused.

import { api } from "./api.js";
import { h } from "./dom.js";
import { filterForm, whoseFields } from "./filters.js";
import { count, counted, ZONE } from "./format.js";
import { action, card, clamped, link, named, note, pill, runLink, spaced, table, tag, when } from "./parts.js";

const AWAITED = { approval: "approval", result: "a result", unknown_outcome: "a check" };
const PAUSE_CAUSES = { budget: "out of budget", plan: "plan to review", interrupt: "stopped" };

const awaited = (what) => AWAITED[what] ?? what;

/** @type {[string, (call: any) => any, string?][]} */
const WAITING_COLUMNS = [
  ["In run", (call) => runLink(call.run_id)],
  [
    "Call",
    (call) => [
      link("run", { id: call.run_id }, h("b", call.tool)),
      " ",
      h("code", clamped(JSON.stringify(call.arguments), 200)),
      call.reason && h("div.faint", clamped(call.reason, 200)),
      h("div.faint", h("code.call-id", call.id)),
    ],
    "wide",
  ],
  ["Waits for", (call) => pill("waiting", awaited(call.waits_for))],
  ["User", (call) => named(call.user, link("waiting", { user: call.user }, call.user)), "wraps"],
  ["Asked by", (call) => named(call.agent), "faint wraps"],
  ["Since", (call) => when(call.since), "faint"],
];

/** Its state, and what it needs in order to go on. */
export function stateWithCause({ state, waits_for: waits = [], pause_reason: reason, paused_with: outer }) {
  if (waits.length) return spaced([pill(state), pill("waiting", `waits for ${waits.map(awaited).join(" and ")}`)]);
  if (outer) return spaced([pill(state), link("run", { id: outer }, tag("with its parent"))]);
  return spaced([pill(state), reason && tag(PAUSE_CAUSES[reason] ?? "to be resumed")]);
}

export function longestWaiting({ calls, total }, { user, agent }) {
  if (!total) return null;
  return card(
    counted(total, "call waits", "calls wait"),
    table(WAITING_COLUMNS, calls),
    total > calls.length && action(`All ${count(total)} calls`, "waiting", { user, agent }),
  );
}

export const waitingScreen = {
  tab: "Runs",
  title: "Calls that wait",
  controls: (query) => filterForm("waiting", whoseFields(query)),
  async body(query, page) {
    const { calls, total, stamp } = await api("waiting", query, page.signal);
    page.updateWhen(async () => (await api("stamp")) !== stamp);
    const start = Number(query.start ?? 0);
    const end = start + calls.length;
    const part = calls.length > 0 && calls.length < total && `${count(start + 1)} to ${count(end)} of `;
    return [
      card(null, table(WAITING_COLUMNS, calls, total ? "No more calls wait." : "No call waits.")),
      h(
        "div.pager",
        note(part, counted(total, "call"), `, the longest wait first. Times are in ${ZONE}.`),
        start > 0 && action("First", "waiting", { ...query, start: "" }),
        end < total && action("Next", "waiting", { ...query, start: end }),
      ),
    ];
  },
};
