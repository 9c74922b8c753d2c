// A run as it was said: the task, each reply, each tool call and each decision on one.

import { attachments } from "./attachments.js";
import { h } from "./dom.js";
import { markdown } from "./markdown.js";
import { block, clamped, folded, markOf, note, pill, runLink, tag, when } from "./parts.js";
import { detour, insideOf, planOf, usageOf } from "./steps.js";
import { stepLabel } from "./waterfall.js";

const turn = (role, heading, ...parts) => h("article.turn", { "data-role": role }, h("div.who", heading), parts);

export function conversation(trace) {
  const task = clamped(trace.task ?? "(text removed)", 2000);
  return h(
    "div.conversation",
    !trace.is_program && turn("user", h("b", "task"), task, attachments(trace.attachments)),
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
  if (kind === "model") return reply(event, trace);
  if (kind === "plan" && body) return turn("assistant", h("b", "plan"), planOf(body.output));
  if (kind === "verdict") {
    const verdict = event.facts.approved ? "approved" : "denied";
    const heading = [pill(verdict), h("b", event.name), body?.by && `by ${body.by}`, when(event.recorded_at)];
    return turn("event", heading, body?.reason && clamped(body.reason));
  }
  if (kind === "pause") return turn("event", [pill("paused"), when(event.recorded_at)], clamped(body?.message ?? ""));
  const isSilent = kind === "validation" ? !body?.output : kind === "recall" && !event.facts.reads?.length;
  if (isSilent || ["setup", "resume", "outcome"].includes(kind)) return null;
  const attributes = { class: "aside", "data-kind": kind };
  const summary = h("span.label", stepLabel(event));
  return folded(`said ${event.entry}`, summary, () => insideOf(event, trace), attributes);
}

function reply(event, trace) {
  const { told = [], reasoning = "", markdown: tree = [] } = event.turn ?? {};
  const output = event.body?.output;
  const calls = output?.reply?.message.tool_calls ?? [];
  const heading = [h("b", "model"), detour(event), markOf(event.mark), event.inherited && tag("inherited")];
  return [
    told.map(toldMessage),
    turn(
      "assistant",
      [heading, h("span.usage", usageOf(event))],
      reasoning && folded(`thought ${event.entry}`, "Reasoning", () => block("", reasoning)),
      markdown(tree, trace, trace.replies[event.entry] ?? []),
      calls.map((call) =>
        h("p.call", "Calls ", h("code", call.name, " ", clamped(JSON.stringify(call.arguments), 200))),
      ),
      output?.failure && h("p.problem", output.failure),
    ),
  ];
}

function toldMessage(message) {
  const text = message.role === "tool" ? block("", message.text) : clamped(message.text ?? "", 2000);
  return turn(message.role, h("b", message.tool || message.role), text, attachments(message.attachments));
}
