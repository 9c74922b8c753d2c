// A recorded program's agents. Each is a lane, and is named after its system prompt.

import { find, h } from "./dom.js";
import { counted } from "./format.js";
import { block, card, folded, note, series } from "./parts.js";
import { eventKey } from "./steps.js";

const LONGEST_LANE_NAME = 200;
const laneNames = new WeakMap();

const sentencesOf = (text) =>
  text
    .split(/\n|(?<=[.!?])\s|(?<=[。！？])/)
    .map((sentence) => sentence.trim())
    .filter((sentence) => /\p{L}/u.test(sentence));

/** By lane. A framework may begin all prompts alike, so a name is the first sentence that fewest share. */
function namesOfLanes({ lanes }) {
  const prompts = Object.entries(lanes).map(([lane, { system }]) => ({ lane, sentences: sentencesOf(system) }));
  const sharers = new Map();
  for (const sentence of prompts.flatMap(({ sentences }) => [...new Set(sentences)]))
    sharers.set(sentence, (sharers.get(sentence) ?? 0) + 1);
  const nameOf = ({ lane, sentences }) => {
    if (!sentences.length) return lanes[lane].tools.length ? `with ${lanes[lane].tools.join(", ")}` : "";
    const rarest = sentences.reduce((best, next) => (sharers.get(next) < sharers.get(best) ? next : best));
    return rarest.replace(/^[#*\s]*(you(?: are|'re) (an? |the )?)?/i, "").replace(/[.。]$/, "");
  };
  return new Map(prompts.map((prompt) => [Number(prompt.lane), nameOf(prompt).slice(0, LONGEST_LANE_NAME)]));
}

const laneColour = (lane) => series(lane - 1);

function badgeOfLane(lane, trace) {
  if (!laneNames.has(trace)) laneNames.set(trace, namesOfLanes(trace));
  const name = laneNames.get(trace).get(lane) || `agent ${lane}`;
  return h("span.lane-badge", laneColour(lane), { title: `Lane ${lane}: ${name}` }, h("i", lane), h("span", name));
}

export const laneBadge = (event, trace) => (event.lane ? badgeOfLane(event.lane, trace) : null);
export const laneAttributes = (event) => (event.lane ? laneColour(event.lane) : {});

export function lanesCard(trace, commands) {
  const steps = trace.events.filter((event) => event.step !== null && event.lane);
  if (!steps.length) return null;
  const lanes = [...Map.groupBy(steps.entries(), ([, event]) => event.lane)].sort(([a], [b]) => a - b);
  const forking = commands && [
    h("h3", "Fork at a step"),
    h("pre.command", commands.fork),
    note("That sends one call again. To run the program from there, add ", h("code", "--"), " and its command."),
  ];
  return card(
    counted(lanes.length, "agent"),
    lanes.map(([lane, own]) => laneRow(lane, own, steps.length, trace)),
    forking,
  );
}

/** `own` has each of its steps with that step's place among all `total`. */
function laneRow(lane, own, total, trace) {
  const told = trace.lanes[lane];
  const mark = ([place, event]) =>
    h("span.bar", { "data-kind": event.kind, style: { left: `${(100 * place) / total}%`, width: `${100 / total}%` } });
  const jump = ([, event]) => {
    const onclick = () => {
      const target = find(`[data-key="${CSS.escape(eventKey(event, trace))}"]`);
      target.tabIndex = -1;
      target.focus({ preventScroll: true });
      target.scrollIntoView({ block: "center" });
    };
    const label = `Go to step ${event.step}, a ${event.kind} call`;
    return h("button.more", { onclick, "data-kind": event.kind, "aria-label": label, title: label }, event.step);
  };
  const content = () =>
    told
      ? [block("System prompt", told.system) ?? note("It has no system prompt."), block("Tools", told.tools.join(", "))]
      : note("Its prompt cannot be shown, since text of the run has been removed.");
  return h(
    "div.lane",
    laneColour(lane),
    folded(`lane ${lane}`, [badgeOfLane(lane, trace), h("span.track", own.map(mark))], content, { class: "aside" }),
    h("p.lane-steps", "Steps ", own.map(jump)),
  );
}
