// The files that a run changed, each with its diff.

import { h } from "./dom.js";
import { count, counted } from "./format.js";
import { card, folded, pill, problem } from "./parts.js";

const DIFF_TAGS = { "+": "ins", "-": "del", "@": "small" };
const DIFF_LINES_AT_FIRST = 500;

/** `start` is the line's first characters, which say what kind it is. */
export const diffLine = (start, ...parts) => h(DIFF_TAGS[start[0]] ?? "span", parts);

export function changesCard({ files, problem: message }) {
  if (message) return card("Changed files", problem({ message }));
  return files.length > 0 && card(counted(files.length, "changed file"), files.map(changedFile));
}

function changedFile({ path, status, diff }) {
  const lines = diff.split("\n").slice(0, -1);
  // Before the first hunk, --- and +++ name the file. After it, they are lines of the file.
  const firstHunk = lines.findIndex((line) => line.startsWith("@@"));
  const hunks = firstHunk < 0 ? [] : lines.slice(firstHunk);
  const headers = lines.slice(0, lines.length - hunks.length).map((line) => h("small", line));
  const tally = (sign) => `${sign}${count(hunks.filter((line) => line[0] === sign).length)}`;
  const summary = h(
    "span.label",
    pill(status),
    h("code.changed-path", path),
    hunks.length > 0 && [h("span.added", tally("+")), h("span.removed", tally("-"))],
  );
  const key = `change ${path}`;
  const shown = (some) => some.map((line) => diffLine(line, line));
  const rest = hunks.slice(DIFF_LINES_AT_FIRST);
  const content = () => [
    h("pre.diff", lines.length ? [headers, shown(hunks.slice(0, DIFF_LINES_AT_FIRST))] : "It is empty."),
    rest.length > 0 && folded(`rest of ${key}`, counted(rest.length, "more line"), () => h("pre.diff", shown(rest))),
  ];
  return folded(key, summary, content, { class: "aside changed-file" });
}
