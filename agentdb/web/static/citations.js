// A citation, which opens the text that its run was shown.

import { DATA } from "./api.js";
import { h } from "./dom.js";
import { link, markInWords, markOf, note, numberedLine, pill, runLink } from "./parts.js";
import { followed } from "./place.js";

const LINES_AROUND = 3;

/**
 * @param {any} source a citation, as the server has checked it
 * @param {any} trace the run's `passages` and `marks`
 */
export function citation(source, text, trace) {
  if (!source) return h("code", text);
  if (!source.verified) return h("span.cite", { "data-status": "error" }, text, " ", pill("error", "never read"));
  const mark = trace.marks[source.entry];
  const onclick = () => showCited(source, trace, opener);
  const opener = h("button", { type: "button", "aria-haspopup": "dialog", onclick }, text);
  return h(
    "span.cite",
    { "data-status": mark?.how ?? (source.cited ? "ok" : "read") },
    opener,
    mark && [" ", markOf(mark)],
  );
}

export const citationOf = (source, trace) => citation(source, citationText(source), trace);

function citationText({ source, start_line: first, end_line: last, place }) {
  return `[${source}:${first}${last === first ? "" : `-${last}`}${place ? `, ${place}` : ""}]`;
}

/** It stands outside the screen, so it stays open while a running run's page grows. */
function showCited(source, trace, opener) {
  const given = new Set();
  const sections = (source.passages ?? []).map((position) =>
    citedPassage(source, trace.passages[position], given, trace),
  );
  const dialog = /** @type {HTMLDialogElement} */ (
    h(
      "dialog.cited",
      { "aria-label": citationText(source), closedby: "any" },
      h(
        "div.title",
        h("code", citationText(source)),
        h("button", { type: "button", onclick: () => dialog.close() }, "Close"),
      ),
      markInWords(trace.marks[source.entry]),
      source.is_before_a_gap &&
        h("p.notice", "A later step's text has been removed. These lines may have read otherwise there."),
      sections.length
        ? sections
        : note("This file does not hold the text that was shown: it was removed, or not shared."),
    )
  );
  const openerNow = followed(opener);
  dialog.addEventListener("close", () => {
    dialog.remove();
    openerNow()?.focus({ preventScroll: true });
  });
  window.addEventListener("hashchange", () => dialog.close(), { once: true });
  document.body.append(dialog);
  dialog.showModal();
}

/** @param {Set<number>} given the cited lines that later steps have shown */
function citedPassage(source, passage, given, trace) {
  const { start_line: first, end_line: last } = source;
  const isCited = (number) => number >= first && number <= last;
  const lines = passage.text
    .split("\n")
    .map((text, n) => ({ text, number: passage.start_line + n }))
    .filter(({ number }) => number >= first - LINES_AROUND && number <= last + LINES_AROUND);
  const cited = lines.map(({ number }) => number).filter(isCited);
  const isOutdated = cited.every((number) => given.has(number));
  for (const number of cited) given.add(number);
  const line = ({ text, number }) => numberedLine(number, text, isCited(number));
  const whole = { seq: passage.origin, from: first, to: last };
  return h(
    "section",
    h(
      "p.note",
      isOutdated ? "Before that, it read otherwise " : "As it was shown ",
      passage.run_id ? `at step ${passage.step}` : "in an earlier turn",
      passage.run_id && passage.run_id !== trace.run_id && [" of run ", runLink(passage.run_id)],
      passage.heading && ` · ${passage.heading}`,
    ),
    h("div.lines", lines.map(line)),
    passage.origin && !DATA.shared && note(link("entry", whole, "The whole source, and the runs that read it")),
  );
}
