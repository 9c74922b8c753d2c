// How a run ended, and what its answer rests on.

import { citationOf } from "./citations.js";
import { h } from "./dom.js";
import { count, counted } from "./format.js";
import { markdown } from "./markdown.js";
import { block, card, clamped, folded, markInWords, note, pill, spaced } from "./parts.js";

export function outcomeCard(view) {
  const { run, finding, trace } = view;
  const { sources } = trace;
  if (run.error !== null) return card("Error", clamped(run.error, 2000));
  if (run.answer === null) return view.ending_mark && card("Answer", markInWords(view.ending_mark));
  const invented = sources.filter((source) => !source.verified);
  const read = sources.filter((source) => !source.cited);
  const chips = (some) => spaced(some.map((source) => citationOf(source, trace)));
  const claim = ({ text, sources: cited }) => {
    const known = cited.map(
      (c) =>
        sources.find((s) => s.source === c.source && s.start_line === c.start_line && s.end_line === c.end_line) ?? c,
    );
    return h("li", text, " ", cited.length ? chips(known) : pill("uncited"));
  };
  const backed =
    finding &&
    `Finding: ${counted(finding.claims.length, "claim")}, ${Math.round(100 * finding.confidence)}% with citations that the run read`;
  return card(
    view.is_typed ? "Typed output" : "Answer",
    invented.length > 0 &&
      h(
        "p.problem",
        `${count(invented.length)} of ${counted(sources.length, "citation")} ${invented.length === 1 ? "names" : "name"} lines that the run never read: `,
        chips(invented),
      ),
    view.is_typed ? block("", indented(run.answer)) : markdown(view.answer, trace, sources),
    !view.is_typed && folded(`written${trace.side ?? ""}`, "As it was written", () => block("", run.answer)),
    read.length > 0 && note("It cites nothing. The run read ", chips(read)),
    !view.is_typed &&
      !trace.is_program &&
      finding?.claims.length > 0 &&
      folded(`finding${trace.side ?? ""}`, backed, () => h("ul", finding.claims.map(claim))),
  );
}

/** JSON with a line for each field. Parsing it would round its large numbers. */
function indented(json) {
  let depth = 0;
  const line = () => `\n${"  ".repeat(Math.max(depth, 0))}`;
  return json.replace(/"(?:[^"\\]|\\.)*"|[{[]\s*[}\]]|\s+|[{}[\],:]/g, (token) => {
    if ("{[".includes(token)) depth++;
    if ("}]".includes(token)) depth--;
    if ("{[,".includes(token)) return token + line();
    if ("}]".includes(token)) return line() + token;
    return token === ":" ? ": " : token.trim();
  });
}
