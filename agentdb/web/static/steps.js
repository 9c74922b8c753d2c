// What is inside one step of a run.

import { api } from "./api.js";
import { attachments } from "./attachments.js";
import { h } from "./dom.js";
import { count, counted, dollars, score } from "./format.js";
import { block, entryLink, markOf, note, pill, problem, spaced, table } from "./parts.js";

/** Names an event in the page. A step keeps its key when it ends, though only then it gets an entry. */
export function eventKey(event, trace) {
  return `${trace.side ?? ""}${trace.run_id} ${event.step === null ? `entry ${event.entry}` : `step ${event.step}`}`;
}

/** "retried" if the same model answered in the end, and "failover" if another did. */
export function detour(event) {
  const attempts = event.facts.attempts ?? [];
  if (attempts.length < 2 || event.status !== "ok") return null;
  const routes = new Set(attempts.map((attempt) => `${attempt.provider} ${attempt.model}`));
  return pill(routes.size > 1 ? "failover" : "retried");
}

export function usageOf({ kind, name, facts }) {
  if (kind !== "model") return "";
  const cached = facts.cached_tokens ? ` (${count(facts.cached_tokens)} cached)` : "";
  const thought = facts.reasoning_tokens ? ` (${count(facts.reasoning_tokens)} reasoning)` : "";
  const cost = facts.cost_usd === null ? "cost unknown" : dollars(facts.cost_usd, facts.estimated);
  const tokens = `${count(facts.input_tokens)} in${cached}, ${count(facts.output_tokens)} out${thought}`;
  return `${name} · ${tokens} · ${cost}`;
}

export function planOf(plan) {
  const estimate = `About ${counted(plan.calls, "call")} and ${count(plan.tokens)} tokens. Cost: ${dollars(plan.cost_usd)}.`;
  return [
    h(
      "ol",
      plan.questions.map((question) => h("li", question)),
    ),
    note(estimate),
  ];
}

export function insideOf(event, trace) {
  const reads = (event.facts.reads ?? []).map((seq) => [entryLink(seq), markOf(trace.marks[seq])]);
  return [
    contentOf(event, trace),
    reads.length > 0 && note("It read ", spaced(reads)),
    event.entry > 0 && note("Entry ", entryLink(event.entry)),
  ];
}

function contentOf(event, trace) {
  const { input, output } = event.body ?? {};
  if (event.kind === "model") return modelCall(event, trace);
  if (!event.body) return note(event.mark ? `Its text was ${event.mark.how}.` : "It holds no text.");
  if (event.kind === "plan") return planOf(output);
  if (event.kind === "tool") return toolCall(input, output, eventKey(event, trace));
  if (event.kind === "setup") {
    return [block("System prompt", output.prompt), block("Tools", output.tools.map((tool) => tool.name).join(", "))];
  }
  if (event.kind === "recall" && typeof output.prompt === "string") return block("Recalled", output.prompt.trim());
  return [
    Object.keys(input ?? {}).length > 0 && block("Input", input),
    block("Output", output === undefined ? event.body : (output ?? "null")),
  ];
}

function modelCall(event, trace) {
  const output = event.body?.output;
  const attempts = event.facts.attempts.map((attempt, n) => ({ ...attempt, error: output?.errors?.[n] }));
  return [
    table(
      [
        ["Attempt", (a) => `${a.provider} / ${a.model}`],
        ["Result", (a) => pill(a.status)],
        ["In", (a) => count(a.usage?.input_tokens), "number"],
        ["Out", (a) => count(a.usage?.output_tokens), "number"],
        ["Cost", (a) => dollars(a.cost_usd, a.estimated), "number"],
        ["Error", (a) => a.error, "wide"],
      ],
      attempts,
    ),
    block("Reasoning", event.turn?.reasoning),
    block("Reply", output?.reply && spoken(output.reply.message)),
    event.step !== null && promptButton(trace.run_id, event.step, `${eventKey(event, trace)} prompt`),
  ];
}

function toolCall(input, output, key) {
  return [
    block("Arguments", input.arguments),
    table(
      [
        ["Passage", (s) => h("code", s.citation), "wide"],
        ["Relevance", (s) => score(s.relevance), "number"],
        ["Entailment", (s) => score(s.entailment), "number"],
        ["Shown", (s) => pill(s.admitted ? "admitted" : "rejected")],
      ],
      output.scores ?? [],
    ),
    block("Result", output.text),
    output.total > 0 && note(`The model saw ${count(output.shown)} of its ${count(output.total)} characters.`),
    attachments(output.attachments, key),
  ];
}

function spoken({ text, tool_calls: calls }) {
  const asked = (calls ?? []).map((call) => `${call.name} ${JSON.stringify(call.arguments)}`);
  return [text, ...asked].filter(Boolean).join("\n");
}

function promptButton(id, step, key) {
  const titled = (message) => block([message.role, message.tool].filter(Boolean).join(" "), spoken(message));
  const onclick = async () => {
    const parts = await api("prompt", { id, step }).then(
      ({ tools, messages }) => [block("Tools", tools.join(", ")), messages.map(titled)],
      problem,
    );
    const shown = h("div.prompt", { tabindex: -1, "data-key": key }, parts);
    button.replaceWith(shown);
    shown.focus();
  };
  const button = h("button", { onclick, "data-key": key }, "Show the prompt");
  return button;
}
