// Two runs: first where they part, then their steps in line with each other.

import { outcomeCard } from "./answer.js";
import { api } from "./api.js";
import { diffLine } from "./changes.js";
import { h } from "./dom.js";
import { filterForm, textField } from "./filters.js";
import { card, folded, note, runLink } from "./parts.js";
import { runHeading } from "./run.js";
import { eventKey, insideOf } from "./steps.js";
import { stepLabel } from "./waterfall.js";

function alignedSteps(sides, at) {
  const steps = sides.map((side) => new Map(side.trace.events.map((event) => [event.step, event])));
  const numbers = [...new Set(steps.flatMap((some) => [...some.keys()]))].filter((step) => step !== null);
  const cell = (number, side, n) => {
    const event = steps[n].get(number);
    if (!event) return note("no such step");
    const summary = h("span.label", stepLabel(event, side.trace));
    return folded(eventKey(event, side.trace), summary, () => insideOf(event, side.trace), {
      class: "aside",
      "data-kind": event.kind,
    });
  };
  const pair = (number) =>
    h(
      "div.pair",
      { "data-marked": number === at },
      h("span.ordinal", number),
      sides.map((side, n) => cell(number, side, n)),
    );
  return numbers.sort((a, b) => a - b).map(pair);
}

export const compareScreen = {
  tab: "Runs",
  title: "Compare",
  controls: (query) =>
    filterForm(
      "compare",
      [textField("This run", "left", query), textField("With this one", "right", query)],
      "Compare",
    ),
  async body(query, page) {
    if (!(query.left && query.right)) return note("Give two ids, or tick two runs in the list.");
    const { sides, diverged_at: at, lines, is_removed: isRemoved } = await api("compare", query, page.signal);
    for (const [n, side] of sides.entries()) side.trace.side = `side ${n} `; // both may be the same run
    const [left, right] = sides.map((side) => runLink(side.run.id));
    const diff = h(
      "pre.diff",
      lines.map((line) =>
        diffLine(
          line[0][0],
          line.map(([text, isChanged]) => (isChanged ? h("b", text) : text)),
        ),
      ),
    );
    if (isRemoved) {
      return [
        h("p.notice", `The text of step ${at} has been removed, so the runs cannot be compared from there on.`),
        card("Steps", alignedSteps(sides, null)),
      ];
    }
    return [
      at === null
        ? card(null, "The runs took the same steps, and ended alike.")
        : card(
            `The runs part at step ${at}`,
            note("Lines with - are of ", left, ", and those with + of ", right),
            diff,
          ),
      card("Steps", alignedSteps(sides, at)),
      h(
        "div.sides",
        sides.map((side) => h("div.side", runHeading(side, "h2"), outcomeCard(side))),
      ),
    ];
  },
};
