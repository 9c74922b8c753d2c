// The list of runs.

import { api, go } from "./api.js";
import { fill, h } from "./dom.js";
import { choiceField, commonFields, filterForm, inUtc, pager } from "./filters.js";
import { count, dollarsSpent, duration, score } from "./format.js";
import { card, clamped, link, markOf, named, note, runLink, spaced, table, tag, userTag, when } from "./parts.js";
import { longestWaiting, stateWithCause } from "./pending.js";

/** Kept while the page is open, so that two runs can be picked from different pages. */
const ticked = new Set();

export function taskOf(run, mark = run.mark) {
  const origin = run.parent_run ? "child" : run.fork_of ? "fork" : run.trial ? "eval" : null;
  const task = clamped(run.task ?? "(text removed)", 140, (text) => link("run", { id: run.id }, text));
  return spaced([task, tag(origin), markOf(mark)]);
}

/** @type {[string, (run: any) => any, string?][]} */
export const RUN_COLUMNS = [
  ["Run", (run) => runLink(run.id)],
  ["Task", (run) => taskOf(run), "wide"],
  ["Status", (run) => stateWithCause(run), "state"],
  ["Agent", (run) => spaced([named(run.agent), userTag(run.user)]), "faint wraps"],
  ["Started", (run) => when(run.started_at), "faint"],
  ["Time", (run) => duration(run.duration_ms), "number faint"],
  ["Tokens", (run) => count(run.all.input_tokens + run.all.output_tokens), "number faint"],
  ["Cost", (run) => dollarsSpent(run.all), "number"],
  ["Quality", (run) => score(run.quality), "number faint"],
];

function picker() {
  const bar = h("div.toolbar");
  const compare = () => {
    const [left, right] = ticked;
    ticked.clear();
    go("compare", { left, right });
  };
  const clear = () => {
    ticked.clear();
    window.dispatchEvent(new Event("hashchange"));
  };
  const update = () =>
    fill(
      bar,
      h("button", { disabled: ticked.size !== 2, onclick: compare }, "Compare"),
      ticked.size
        ? [spaced([...ticked].map(runLink)), h("button.more", { onclick: clear }, "Clear")]
        : note("Tick two runs, on any page."),
    );
  const box = ({ id }) => {
    const onchange = (event) => {
      if (event.target.checked) ticked.add(id);
      else ticked.delete(id);
      update();
    };
    return h("input", {
      type: "checkbox",
      "aria-label": `Compare ${id.slice(0, 8)}`,
      checked: ticked.has(id),
      onchange,
    });
  };
  update();
  return { bar, box };
}

export const runsScreen = {
  tab: "Runs",
  title: "Runs",
  controls: (query) =>
    filterForm("runs", [
      commonFields(query),
      choiceField("Status", "status", query, ["completed", "failed", "paused", "running", "cancelled"]),
    ]),
  async body(query, page) {
    const found = await api("runs_now", inUtc(query), page.signal);
    const { bar, box } = picker();
    page.updateWhen(async () => (await api("stamp")) !== found.stamp);
    const isNarrowed = ["matching", "since", "until", "before"].some((name) => query[name]);
    return [
      !isNarrowed && (query.status || "paused") === "paused" && longestWaiting(found.waiting, query),
      bar,
      card(null, table([["", box], ...RUN_COLUMNS], found.runs, "No run matches.")),
      pager("runs", query, found, found.runs, ["run"]),
      note("A run's tokens and cost include those of its children, which have rows of their own too."),
    ];
  },
};
