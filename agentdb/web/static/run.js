// One run: how it ended, what that rests on, whether it holds up, and its steps.

import { outcomeCard } from "./answer.js";
import { api, DATA, href } from "./api.js";
import { changesCard } from "./changes.js";
import { conversation } from "./conversation.js";
import { fill, h } from "./dom.js";
import { count, dollars, dollarsSpent, duration, score } from "./format.js";
import { lanesCard } from "./lanes.js";
import {
  action,
  card,
  clamped,
  decisionLink,
  entryLink,
  link,
  markInWords,
  note,
  pill,
  problem,
  runLink,
  spaced,
  tile,
  when,
} from "./parts.js";
import { waitingCards } from "./waiting.js";
import { waterfall } from "./waterfall.js";

export function runHeading(view, level = "h1") {
  const { run } = view;
  const hasChildren = view.trace.events.some((event) => !event.inherited && event.children.length > 0);
  const includes = [
    hasChildren && `Tokens and cost include child runs. Its own cost is ${dollars(run.own_cost_usd)}.`,
    run.fork_of && "Inherited steps are not counted.",
    run.estimated_cost_usd > 0 && `${dollars(run.estimated_cost_usd)} of the cost is estimated.`,
  ].filter(Boolean);
  return [
    h(
      `${level}.task`,
      { "data-key": `${view.trace.side ?? ""}${run.id} title` },
      clamped(run.task ?? "(text removed)", 240),
    ),
    h(
      "p.byline",
      pill(run.state),
      runLink(run.id),
      link("runs", { agent: run.agent }, run.agent),
      run.user && link("runs", { user: run.user }, `for ${run.user}`),
      run.model && h("span", `${run.provider} / ${run.model}`),
      when(run.started_at),
      run.parent_run && h("span", "child of ", runLink(run.parent_run)),
      run.fork_of && h("span", "fork of ", runLink(run.fork_of), ` at step ${run.fork_at}`),
      view.forks.length > 0 && h("span", "forked as ", spaced(view.forks.map(runLink))),
      view.decision_id && h("span", "decision ", decisionLink(view.decision_id)),
    ),
    arrivalOf(view),
    markInWords(view.marks[run.entry]),
    h(
      "div.tiles",
      tile("Time", duration(run.duration_ms) || "–"),
      tile("Tokens in", count(run.input_tokens)),
      tile("Tokens out", count(run.output_tokens)),
      tile("Cost", dollarsSpent(run)),
      tile(run.quality_source === "baseline" ? "Baseline" : "Quality", score(run.quality) || "–"),
    ),
    includes.length > 0 && note(includes.join(" ")),
  ];
}

function arrivalOf({ arrival, run }) {
  if (!arrival) return null;
  const how = { shared: "Shared", merged: "Merged" }[arrival.how] ?? "Shared or merged";
  return h(
    "p.arrival",
    `${how} from another file on `,
    when(arrival.at),
    ". It began in the file with the id ",
    h("code", arrival.file),
    " on ",
    when(run.started_at),
    ", in the entry with the hash ",
    h("code", { title: arrival.hash }, arrival.hash.slice(0, 12)),
    ".",
    arrival.went_on_at !== null && ` It went on in this file from step ${arrival.went_on_at}.`,
  );
}

function checksOf(id) {
  const shown = h("p.checks", "Checking its entries and its replay…");
  const replayed = (run) => [
    pill(run.result, `replay: ${run.result}`),
    run.run_id !== id && [" of child ", runLink(run.run_id)],
    run.diverged_at !== null && ` at step ${run.diverged_at}`,
    run.reason && ` (${run.reason})`,
  ];
  const show = ({ entries, altered, replays, command }) => {
    const notable = replays?.filter((run) => run.run_id === id || run.result !== "identical");
    const unreplayed = ["Not replayed here, since that would execute its agent's code: ", h("code", command)];
    const verified = altered
      ? [pill("broken", "altered"), " at ", entryLink(altered)]
      : pill("valid", `its ${count(entries)} entries verify`);
    fill(shown, verified, " ", notable ? spaced(notable.map(replayed)) : unreplayed);
  };
  api("checks", { id }).then(show, (error) => fill(shown, problem(error)));
  return shown;
}

export const runScreen = {
  tab: "Runs",
  async body(query, page) {
    const view = await api("run", query, page.signal);
    const { run } = view;
    const hasCommands =
      view.trace.is_program || view.pending.length > 0 || ["paused", "interrupted"].includes(run.state);
    const commands = hasCommands && !DATA.shared ? await api("next_steps", { id: run.id }, page.signal) : null;
    page.entitle(run.task ?? run.id);
    if (["running", "interrupted", "paused"].includes(run.state) && !DATA.shared) {
      page.updateWhen(async () => (await api("progress", { id: run.id })) !== view.progress);
    }
    const isWaterfall = query.as === "waterfall";
    const way = (text, as) => {
      const current = isWaterfall === Boolean(as) && "true";
      return h(
        "a.button",
        { href: href("run", { id: run.id, as }), "aria-current": current, "aria-label": text },
        text,
      );
    };
    const given = (s) =>
      h(
        "p",
        { "data-key": `score ${s.seq}` },
        h("strong", score(s.facts.score)),
        ` from ${s.name}, `,
        when(s.recorded_at),
        " ",
        entryLink(s.seq),
        " ",
        clamped(s.body?.comment ?? ""),
      );
    const symptom = (s) => h("p", h("strong", `${s.title} (step ${s.step}). `), `${s.cause} ${s.advice}`);
    return [
      runHeading(view),
      !DATA.shared && run.state !== "running" && checksOf(run.id),
      waitingCards(view, commands),
      outcomeCard(view),
      changesCard(view.changes),
      view.scores.length > 0 && card("Scores, the latest last", view.scores.map(given)),
      view.symptoms.length > 0 && card("Likely causes", view.symptoms.map(symptom)),
      lanesCard(view.trace, commands),
      h(
        "div.toolbar",
        way("Conversation", ""),
        way("Waterfall", "waterfall"),
        run.fork_of && action("Compare with its origin", "compare", { left: run.fork_of, right: run.id }),
        action("Compare with another", "compare", { left: run.id }),
      ),
      card(null, isWaterfall ? waterfall(view) : conversation(view.trace)),
    ];
  },
};
