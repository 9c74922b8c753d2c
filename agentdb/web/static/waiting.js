// Why a run stands still, and the commands that move it on.

import { h } from "./dom.js";
import { block, card, folded, note, runLink, when } from "./parts.js";

const WAITING_TITLES = {
  approval: "Waiting for approval",
  result: "Waiting for a result",
  unknown_outcome: "Waiting for a check: the call may have run already",
};
const PAUSE_TITLES = {
  budget: "Paused: its budget is spent",
  plan: "Paused: its plan needs approval",
  interrupt: "Paused: it was stopped",
  unknown_outcome: "Paused: a call may have run already",
};
const CODE_NEEDED = {
  agent: "its Agent",
  tools: "the tools that it was given",
  sources: "its sources",
  output: "its output type",
  model: "its scripted model",
};

/** `commands` is null in a shared page, whose reader does not have the file. */
export function waitingCards({ run, pause, pending, trace }, commands) {
  if (pending.length > 0) return pending.map((call) => waitingCall(call, run, commands));
  const ways = waysOn("resume", commands?.resume, commands);
  if (run.state === "interrupted") return card("Interrupted", note("No process is executing this run."), ways);
  if (!pause) return null;
  const message = trace.events.findLast((event) => event.kind === "pause")?.body?.message;
  // The message of a pause for calls would name those that have been decided since.
  const why = Object.hasOwn(PAUSE_TITLES, pause.reason) && message && h("p.prose", message);
  return card(PAUSE_TITLES[pause.reason] ?? "Paused", why, note("Since ", when(pause.since), "."), ways);
}

function waitingCall(call, run, commands) {
  const key = `waiting ${call.id}`;
  return card(
    WAITING_TITLES[call.waits_for],
    { "data-key": key, "data-waits-for": call.waits_for },
    h(
      "p.byline",
      h("code.waiting-tool", call.tool),
      call.user && h("span", `for ${call.user}`),
      h("span", "since ", when(call.since)),
      call.run_id !== run.id && h("span", "it holds up ", runLink(call.run_id)),
    ),
    call.reason && h("p.prose", call.reason),
    block("", call.arguments),
    waysOn(key, commands?.decide[call.id], commands),
  );
}

function waysOn(key, ways, commands) {
  if (!commands) return null;
  if (!commands.resume) return note("It cannot go on, since text of its steps has been removed.");
  if (!ways) return null; // it was decided just now
  const listed = (language) =>
    ways.map((way) => [
      h("h3", way.title),
      h("pre.command", { "data-way": `${language}: ${way.title}` }, way[language]),
    ]);
  if (commands.needs.length > 0) {
    const names = commands.needs.map((name, n) => [n > 0 && ", ", h("code", name), ` is ${CODE_NEEDED[name]}`]);
    return [
      note("Only its own program has the code that it needs. Go on from there, where ", names, "."),
      listed("python"),
    ];
  }
  return [listed("shell"), ways[0].python && folded(`${key} python`, "From Python", () => listed("python"))];
}
