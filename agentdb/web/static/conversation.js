// A run as it was said: the task, each reply, each tool call and each decision on one.

import { attachments } from "./attachments.js";
import { h } from "./dom.js";
import { laneAttributes, laneBadge } from "./lanes.js";
import { markdown } from "./markdown.js";
import { block, clamped, folded, markOf, note, pill, runLink, tag, when } from "./parts.js";
import { detour, eventKey, insideOf, planOf, usageOf } from "./steps.js";
import { stepLabel } from "./waterfall.js";

const turn = (role, key, heading, ...parts) =>
  h("article.turn", { "data-role": role, "data-key": key }, h("div.who", heading), parts);
const stepNumber = ({ step }) => step !== null && h("span.step-number", `step ${step}`);

export function conversation(trace) {
  const key = `${trace.run_id} task`;
  const task = clamped(trace.task ?? "(text removed)", 2000);
  return h(
    "div.conversation",
    !trace.is_program && turn("user", key, h("b", "task"), task, attachments(trace.attachments, key)),
    trace.events.map((event) => [said(event, trace), event.children.map((child) => childRun(child))]),
  );
}

function childRun(child) {
  const heading = note(
    "Child run ",
    runLink(child.run_id),
    ` of ${child.agent} `,
    pill(child.status),
    " ",
    markOf(child.mark),
  );
  return h("div.nested", heading, conversation(child));
}

function said(event, trace) {
  const { kind, body } = event;
  const key = eventKey(event, trace);
  if (kind === "model") return reply(event, trace);
  if (kind === "plan" && body) return turn("assistant", key, [stepNumber(event), h("b", "plan")], planOf(body.output));
  if (kind === "verdict") {
    const verdict = event.status === "answered" ? "answered" : event.facts.approved ? "approved" : "denied";
    const heading = [pill(verdict), h("b", event.name), body?.by && `by ${body.by}`, when(event.recorded_at)];
    return turn("event", key, heading, body?.reason && clamped(body.reason));
  }
  if (kind === "pause")
    return turn("event", key, [pill("paused"), when(event.recorded_at)], clamped(body?.message ?? ""));
  const isSilent = kind === "validation" ? !body?.output : kind === "recall" && !event.facts.reads?.length;
  if (isSilent || ["setup", "resume", "outcome"].includes(kind)) return null;
  const attributes = { ...laneAttributes(event), class: "aside", "data-kind": kind };
  const summary = h("span.label", stepNumber(event), stepLabel(event, trace));
  return folded(key, summary, () => insideOf(event, trace), attributes);
}

function reply(event, trace) {
  const { told = [], reasoning = "", markdown: tree = [] } = event.turn ?? {};
  const output = event.body?.output;
  const calls = output?.reply?.message.tool_calls ?? [];
  const [key, lane] = [eventKey(event, trace), laneAttributes(event)];
  const speaker = laneBadge(event, trace) ?? h("b", "model");
  const heading = [stepNumber(event), speaker, detour(event), markOf(event.mark), event.inherited && tag("inherited")];
  return [
    told.map((message, n) => toldMessage(message, `${key} told ${n}`, laneBadge(event, trace))),
    turn(
      "assistant",
      key,
      [heading, h("span.usage", usageOf(event))],
      lane,
      reasoning && folded(`${key} reasoning`, "Reasoning", () => block("", reasoning)),
      markdown(tree, trace, trace.replies[event.entry] ?? []),
      calls.map((call) =>
        h("p.call", "Calls ", h("code", call.name, " ", clamped(JSON.stringify(call.arguments), 200))),
      ),
      output?.failure && h("p.problem", output.failure),
    ),
  ];
}

function toldMessage(message, key, listener) {
  const text = message.role === "tool" ? block("", message.text) : clamped(message.text ?? "", 2000);
  const heading = [h("b", message.tool || message.role), listener && ["to", listener]];
  return turn(message.role, key, heading, text, attachments(message.attachments, key));
}
